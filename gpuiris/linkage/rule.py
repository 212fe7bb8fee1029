"""What makes two subjects duplicates, given their matching pairs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import Mark

EYE_RULES = ("together", "either", "both")
DEFAULT_EYES = "together"


@dataclass(frozen=True)
class Rule:
    """`eyes`, `same_side` and `evasion` are those options, or None where they were left out.

    `marks` are the run's own. Those that the gallery keeps count as well.
    """

    eyes: str | None = None
    same_side: bool | None = None
    marks: tuple[Mark, ...] = ()
    evasion: bool | None = None

    def __post_init__(self) -> None:
        if self.eyes is not None:
            require_choice("eyes", self.eyes, EYE_RULES)

    def after(self, earlier: Rule) -> Rule:
        """With an earlier run's choices for what was left out, and the marks of both."""
        return replace(
            self,
            eyes=self.eyes or earlier.eyes,
            same_side=earlier.same_side if self.same_side is None else self.same_side,
            marks=earlier.marks + self.marks,
            evasion=self.evasion or earlier.evasion,
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"marks": [mark.to_json() for mark in self.marks]}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Rule:
        return cls(**{**stored, "marks": tuple(map(Mark.from_json, stored["marks"]))})


def require_sides(gallery: Gallery) -> None:
    if not any(segment.labels().eyes.any() for segment in gallery.segments()):
        raise InputError("--eyes both needs records with their `eyes`, and the gallery has none.")


DEFAULT_RULE = Rule(DEFAULT_EYES, same_side=False, evasion=False)
