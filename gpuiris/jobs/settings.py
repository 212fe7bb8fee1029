"""The settings that all searches share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuiris.backends import BACKENDS
from gpuiris.checks import require_choice, require_number
from gpuiris.errors import InputError
from gpuiris.methods import METHODS
from gpuiris.scores import Scoring
from gpuiris.templates import Geometry

DEFAULT_FPIR = 1e-4
SCORES = ("normalised", "raw")
MAX_SHIFT = 1024
MAX_WORKERS = 1024


def assignments(texts: Iterable[str]) -> dict[str, str]:
    pairs = [text.partition("=") for text in texts]
    for name, sign, _ in pairs:
        if not sign:
            raise InputError(f"{name!r} must be written NAME=VALUE.")
    return {name.strip(): value for name, _, value in pairs}


def parse_number(text: str) -> float:
    try:
        return int(text) if text.strip().isdecimal() else float(text)
    except ValueError:
        raise InputError(f"A method's setting must be a number, not {text!r}.") from None


def parse_options(texts: Iterable[str]) -> dict[str, float]:
    return {name: parse_number(value) for name, value in assignments(texts).items()}


@dataclass(frozen=True)
class Settings:
    """Each field is the command-line option of that name; `options` is `--set`."""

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
        known = METHODS[self.method].options
        for name, value in self.method_options.items():
            if name not in known:
                raise InputError(
                    f"The method {self.method} has no setting {name!r}; it has: "
                    f"{', '.join(known) or 'none'}. Drop it, or choose another --method."
                )
            require_number(name, value, *known[name], whole=isinstance(known[name][0], int))

    def scoring(self, geometry: Geometry) -> Scoring:
        return Scoring(geometry, int(self.max_shift), self.score == "normalised")

    def deciding(self) -> dict[str, Any]:
        """The settings that can change a result, as plain values."""
        names = ("method", "max_shift", "score", "threshold", "fpir", "recall")
        plain = {name: np.asarray(getattr(self, name)).item() for name in names}
        return plain | {"options": {name: np.asarray(x).item() for name, x in self.options.items()}}

    @property
    def method_options(self) -> dict[str, float]:
        return dict(self.options) | ({} if self.recall is None else {"recall": self.recall})
