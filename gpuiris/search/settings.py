"""The settings that all searches share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from gpuiris.backends import BACKENDS
from gpuiris.core.checks import require_choice, require_number
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry
from gpuiris.methods import METHODS

DEFAULT_FPIR = 1e-4
SCORES = ("normalised", "raw")
MAX_SHIFT = 1024
MAX_WORKERS = 1024


def assignments(texts: Iterable[str]) -> dict[str, str]:
    """Parse texts of the form NAME=VALUE. A name may be repeated only with the same value."""
    values: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{text!r} must be written NAME=VALUE.")
        name = name.strip()
        if values.setdefault(name, value) != value:
            raise InputError(
                f"{name} is given more than once, as {values[name]!r} and as {value!r}. Keep one."
            )
    return values


def parse_number(text: str) -> float:
    try:
        return int(text) if text.strip().isdecimal() else float(text)
    except ValueError:
        raise InputError(f"A method's setting must be a number, not {text!r}.") from None


def parse_options(texts: Iterable[str]) -> dict[str, float]:
    return {name: parse_number(value) for name, value in assignments(texts).items()}


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings` as a verb receives them, with None for one that was left out."""

    method: str | None
    backend: str | None
    max_shift: int | None
    score: str | None
    threshold: float | None
    fpir: float | None
    recall: float | None
    options: Mapping[str, float] | None
    audit: int | None
    workers: int | None
    scheduler: str | None


@dataclass(frozen=True)
class Settings:
    """Each field is the command-line option of that name; `options` is `--set`.

    `given` names the fields that the user chose. A run that resumes or builds on another takes
    the other fields from that run, not from the defaults.
    """

    method: str = "exhaustive"
    backend: str = "auto"
    max_shift: int = 16
    score: str = "normalised"
    threshold: float | None = None
    fpir: float | None = None
    recall: float | None = None
    options: Mapping[str, float] = field(default_factory=dict)
    audit: int = 0
    workers: int | None = None
    scheduler: str | None = None
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def from_keywords(cls, **keywords: Unpack[SettingsKeywords]) -> Self:
        chosen: dict[str, Any] = {
            name: value for name, value in keywords.items() if value is not None
        }
        return cls(**chosen, given=frozenset(chosen))

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("backend", self.backend, ["auto", *BACKENDS])
        require_choice("score", self.score, SCORES)
        require_number("max_shift", self.max_shift, 0, MAX_SHIFT, whole=True)
        require_number("audit", self.audit, 0, math.inf, whole=True)
        for one, other in (("threshold", "fpir"), ("workers", "scheduler")):
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise InputError(f"Give --{one} or --{other}, not both.")
        if self.threshold is not None:
            require_number("threshold", self.threshold, 0, 1)
        if self.fpir is not None:
            require_number("fpir", self.fpir, 1e-15, 1)
        if self.workers is not None:
            require_number("workers", self.workers, 1, MAX_WORKERS, whole=True)
        # Where the method is left out it may yet be inherited, so its options are checked later.
        if "method" in self.given or self.method != Settings.method:
            self.check_method_options()

    def check_method_options(self) -> None:
        limits = METHODS[self.method].options
        for name, value in self.method_options.items():
            if name not in limits:
                raise InputError(
                    f"The method {self.method} has no setting {name!r}; it has: "
                    f"{', '.join(limits) or 'none'}. Drop it, or choose another --method."
                )
            least, most = limits[name]
            require_number(name, value, least, most, whole=isinstance(least, int))

    @property
    def method_options(self) -> dict[str, float]:
        return dict(self.options) | ({} if self.recall is None else {"recall": self.recall})

    @property
    def clustered(self) -> bool:
        return bool(self.workers or self.scheduler)

    def scoring(self, geometry: Geometry) -> Scoring:
        return Scoring(geometry, int(self.max_shift), self.score == "normalised")

    def deciding(self) -> dict[str, Any]:
        """The settings that can change a result, as values that JSON can hold."""
        names = ("method", "max_shift", "score", "threshold", "fpir", "recall")
        plain = {name: np.asarray(getattr(self, name)).item() for name in names}
        options = {name: np.asarray(value).item() for name, value in self.options.items()}
        return plain | {"options": options}

    def first_conflict(self, earlier: Mapping[str, Any]) -> str | None:
        """The first setting that was given and differs from an earlier run's."""
        given = (name for name in earlier if name in self.given)
        return next((name for name in given if getattr(self, name) != earlier[name]), None)

    def inheriting(self, earlier: Mapping[str, Any]) -> Self:
        """With an earlier run's values for the settings that were not given."""
        return replace(self, **{name: earlier[name] for name in earlier.keys() - self.given})
