"""Turns the methods and sweeps that a user asks for into the rows of an evaluation."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.evaluation.systems import MethodSystem, System
from gpuiris.evaluation.thesis_systems import BothEyesExhaustive, Decision, ForestSystem
from gpuiris.methods import METHODS
from gpuiris.search.settings import Settings, parse_options
from gpuiris.search.setup import Setup

MAX_ENTRIES = 500
# The settings that only an evaluation has, each 0 or 1.
MODES = {"bloom": ("rescore", "accept", "drop", "both_eyes"), "exhaustive": ("both_eyes",)}


@dataclass(frozen=True)
class Entry:
    """One method with one choice of settings."""

    method: str
    options: Mapping[str, float]

    @property
    def label(self) -> str:
        settings = ",".join(f"{name}={value:g}" for name, value in self.options.items())
        return f"{self.method}:{settings}" if settings else self.method

    @property
    def both_eyes(self) -> bool:
        return bool(self.options.get("both_eyes"))

    @property
    def method_options(self) -> dict[str, float]:
        """The settings that `identify` would take too."""
        modes = MODES.get(self.method, ())
        return {name: value for name, value in self.options.items() if name not in modes}

    def check(self) -> None:
        Settings.from_keywords(method=self.method, options=self.method_options)
        for name in self.options.keys() - self.method_options.keys():
            require_number(name, self.options[name], 0, 1, whole=True)

    def system(self, setup: Setup) -> System:
        accept, drop = bool(self.options.get("accept")), bool(self.options.get("drop"))
        rescore = bool(self.options.get("rescore", 1)) and not (accept or drop)
        if self.method == "bloom" and (self.both_eyes or not rescore):
            return ForestSystem(setup, self.method_options, Decision(rescore, accept, drop))
        if self.both_eyes:
            return BothEyesExhaustive(setup)
        return MethodSystem(setup, self.method, self.method_options)


def _setting_names(method: str) -> set[str]:
    return {*MODES.get(method, ()), *(METHODS[method].options if method in METHODS else ())}


def parse_entries(methods: Iterable[str], sweep: Mapping[str, Sequence[float]]) -> list[Entry]:
    """The baselines come first. A sweep applies to each method that leaves that setting open."""
    entries: list[Entry] = []
    unused = set(sweep)
    for text in methods:
        name, _, settings = text.partition(":")
        fixed = parse_options(filter(None, settings.split(",")))
        swept = {key: sweep[key] for key in sweep if key in _setting_names(name) - set(fixed)}
        unused -= set(swept)
        if len(entries) + math.prod(map(len, swept.values())) > MAX_ENTRIES:
            raise InputError(f"That is over {MAX_ENTRIES} settings to try. Sweep fewer values.")
        for values in product(*swept.values()):
            entries.append(Entry(name, fixed | dict(zip(swept, values, strict=True))))
    if unused:
        raise InputError(f"No method given has the setting {unused.pop()!r} left open to sweep.")
    for entry in entries:
        entry.check()
    baselines = [Entry("exhaustive", {})]
    if any(entry.both_eyes for entry in entries):
        baselines.append(Entry("exhaustive", {"both_eyes": 1}))
    others = [entry for entry in entries if entry.method != "exhaustive"]
    return list({entry.label: entry for entry in baselines + others}.values())
