"""Turns the methods and sweeps that a user asks for into the rows of an evaluation."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from gpuiris.core.checks import require_choice, require_number
from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.evaluation.custom import CustomMethod, CustomSystem, Faiss
from gpuiris.evaluation.systems import MethodSystem, System
from gpuiris.evaluation.thesis_systems import BothEyesExhaustive, ForestDecision, ForestSystem
from gpuiris.methods import METHODS, USUAL_METHODS
from gpuiris.search.settings import Settings, parse_options
from gpuiris.search.setup import Setup

MAX_ENTRIES = 500
FAISS = "faiss"
# The settings that only an evaluation has, each 0 or 1.
MODES = {"bloom": ("rescore", "accept", "drop", "both_eyes"), "exhaustive": ("both_eyes",)}
DESCRIPTIONS = {
    "exhaustive": "Scores every enrolled template exactly.",
    "cascade": "Screens every template cheaply, and scores the few that pass exactly.",
    "sieve": "Is the cascade here. It sorts into buckets only in searches of very many probes.",
    "bloom": "Descends trees of Bloom filters, and scores the leaves that it reaches.",
    "beacon": "Scores the templates that share several short runs of bits with the probe.",
    "wavelet": "Descends a tree of wavelet features, and scores the nearest leaves.",
    "kmeans": "Scores the templates in the clusters nearest to the probe.",
    "bwt": "Scores the templates in which one bit pattern is dense in the same bands.",
    FAISS: "FAISS's flat binary index, without masks. Its nearest templates are scored exactly.",
}

MethodChoice = str | CustomMethod


@dataclass(frozen=True)
class MethodEntry:
    """One method with one choice of settings, or a researcher's `custom` one."""

    method: str
    options: Mapping[str, float] = field(default_factory=dict)
    custom: CustomMethod | None = None

    @property
    def label(self) -> str:
        settings = ",".join(f"{name}={value:g}" for name, value in self.options.items())
        return f"{self.method}:{settings}" if settings else self.method

    @property
    def is_custom(self) -> bool:
        return self.method not in METHODS

    @property
    def both_eyes(self) -> bool:
        return bool(self.options.get("both_eyes"))

    @property
    def decision(self) -> ForestDecision:
        accept, drop = bool(self.options.get("accept")), bool(self.options.get("drop"))
        return ForestDecision(
            bool(self.options.get("rescore", 1)) and not (accept or drop), accept, drop
        )

    @property
    def thesis_mode(self) -> bool:
        """Whether it decides on something other than one eye's exact score."""
        return self.both_eyes or not self.decision.rescore

    @property
    def description(self) -> str:
        if self.custom is not None:
            docstring = inspect.cleandoc(type(self.custom).__doc__ or "")
            return (
                docstring.partition("\n")[0]
                or "Your own method. Its candidates are scored exactly."
            )
        text = DESCRIPTIONS.get(self.method, "")
        if not self.decision.rescore:
            text = "Descends trees of Bloom filters, and decides on their similarity alone."
        return f"{text} It fuses both eyes." if self.both_eyes else text

    @property
    def method_options(self) -> dict[str, float]:
        """The settings that `identify` would take too."""
        modes = MODES.get(self.method, ())
        return {name: value for name, value in self.options.items() if name not in modes}

    def system(self, setup: Setup) -> System:
        if self.is_custom:
            method = Faiss(setup.goal.scoring.shifts) if self.custom is None else self.custom
            return CustomSystem(setup, self.label, method)
        if not self.thesis_mode:
            return MethodSystem(setup, self.method, self.method_options)
        if self.method == "bloom":
            return ForestSystem(setup, self.method_options, self.decision)
        return BothEyesExhaustive(setup)


def chosen_methods(
    method: MethodChoice | Sequence[MethodChoice] | None,
    methods: MethodChoice | Sequence[MethodChoice] | None,
) -> list[MethodChoice]:
    """The keywords `method` and `methods` mean the same: one method, or several."""
    if method is not None and methods is not None:
        raise InputError("Give method or methods, not both. Either takes a list.")
    given = methods if method is None else method
    if given is None:
        return list(USUAL_METHODS)
    if isinstance(given, str | CustomMethod) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _checked(entry: MethodEntry) -> MethodEntry:
    if entry.method == FAISS:
        if entry.options:
            raise InputError("The method faiss has no settings.")
        require("faiss", "bench")
        return entry
    Settings.from_keywords(method=entry.method, options=entry.method_options)
    for name in entry.options.keys() - entry.method_options.keys():
        require_number(name, entry.options[name], 0, 1, whole=True)
    return entry


def _custom_entry(method: object, earlier: Sequence[MethodEntry]) -> MethodEntry:
    """Under its own name, with a number added if another row has or could have that name."""
    if isinstance(method, type):
        raise InputError(f"Give an object as the method, not its class: {method.__name__}().")
    if not isinstance(method, CustomMethod):
        raise InputError(
            "A method is a name, or an object with build(codes, masks) and "
            f"candidates(codes, masks), not {method!r}."
        )
    taken = {*METHODS, FAISS, *(entry.label for entry in earlier)}
    name = label = str(getattr(method, "name", None) or type(method).__name__)
    number = 1
    while label in taken:
        number += 1
        label = f"{name} {number}"
    return MethodEntry(label, custom=method)


def _setting_names(method: str) -> set[str]:
    return {*MODES.get(method, ()), *(METHODS[method].options if method in METHODS else ())}


def parse_entries(
    methods: Iterable[MethodChoice], sweep: Mapping[str, Sequence[float]]
) -> list[MethodEntry]:
    """The baselines come first. A sweep applies to each method that leaves that setting open."""
    entries: list[MethodEntry] = []
    unused = set(sweep)
    for method in methods:
        if not isinstance(method, str):
            entries.append(_custom_entry(method, entries))
            continue
        name, _, settings = method.partition(":")
        require_choice("method", name, [*METHODS, FAISS])
        fixed = parse_options(filter(None, settings.split(",")))
        swept = {key: sweep[key] for key in sweep if key in _setting_names(name) - set(fixed)}
        unused -= set(swept)
        if len(entries) + math.prod(map(len, swept.values())) > MAX_ENTRIES:
            raise InputError(f"That is over {MAX_ENTRIES} settings to try. Sweep fewer values.")
        for values in product(*swept.values()):
            entries.append(
                _checked(MethodEntry(name, fixed | dict(zip(swept, values, strict=True))))
            )
    if unused:
        raise InputError(f"No method given has the setting {unused.pop()!r} left open to sweep.")
    baselines = [MethodEntry("exhaustive")]
    if any(entry.both_eyes for entry in entries):
        baselines.append(MethodEntry("exhaustive", {"both_eyes": 1}))
    others = [entry for entry in entries if entry.method != "exhaustive"]
    return list({entry.label: entry for entry in baselines + others}.values())
