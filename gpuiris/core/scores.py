"""Scores, and the integer keys that decide and rank in their place.

At one shift, n bits are valid in both templates and d of those differ. Their *agreement* is
m = n - 2d: the bits that agree, less those that differ. The normalised score falls as m|m|/n
rises, and the raw score falls as m/n rises.

A pair's *rank key* is that fraction times 2^40, rounded down. Two different fractions with
n <= 2^20 are at least 2^-40 apart, so rank keys order and tie exactly as the scores do, with no
floating-point rounding. A *min key* is the least rank key that a pair needs to be reported.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np

from gpuiris.core.templates import Array, Geometry, Rows, index_in_run

RANK_KEY_BITS = 40
NO_MIN_KEY = -(1 << 61)


def key_fractions(min_keys: Array) -> Array:
    """Min keys as plain fractions, rounded down so that a test in float32 drops no match."""
    fractions: Array = np.ldexp(min_keys - 1 - np.abs(min_keys) * 1e-5, -RANK_KEY_BITS)
    return fractions


@dataclass(frozen=True)
class Scoring:
    """How a pair of templates is compared."""

    geometry: Geometry
    max_shift: int = 16
    normalised: bool = True

    def __post_init__(self) -> None:
        # Shifts past half a rotation repeat smaller ones.
        object.__setattr__(self, "max_shift", min(self.max_shift, self.geometry.columns // 2))

    @property
    def shifts(self) -> Array:
        """0, -1, +1, -2, ...: the order in which the first best shift wins."""
        steps = np.arange(2 * self.max_shift + 1, dtype=np.int32)
        return (steps + 1) // 2 * (1 - 2 * (steps % 2))

    def rank_key(self, differing: Array, valid: Array) -> Array:
        """Higher is better. Below `NO_MIN_KEY` where nothing overlaps."""
        n = np.maximum(valid, 1).astype(np.int64)
        m = n - 2 * differing.astype(np.int64)
        whole, rest = np.divmod(m * np.abs(m) if self.normalised else m, n)
        return np.where(
            valid > 0, (whole << RANK_KEY_BITS) + (rest << RANK_KEY_BITS) // n, NO_MIN_KEY - 1
        )

    def score(self, differing: Array, valid: Array) -> Array:
        distance: Array = differing / valid
        if not self.normalised:
            return distance
        score: Array = 0.5 - (0.5 - distance) * np.sqrt(valid / self.geometry.bits)
        return score

    @lru_cache(maxsize=64)  # noqa: B019 - a Scoring is a few numbers
    def min_key(self, threshold: float) -> int:
        """The least rank key of a pair whose score is at most `threshold`, read as a decimal."""
        margin = 1 - 2 * Fraction(str(float(threshold)))
        exact = margin * abs(margin) * self.geometry.bits if self.normalised else margin
        min_key = math.floor(exact * (1 << RANK_KEY_BITS))
        # At most one attainable fraction rounds down to exactly this key. If that fraction is
        # itself below the threshold's, the key must rise by one to shut it out.
        n = np.arange(1, self.geometry.bits + 1)
        weight = np.sqrt(self.geometry.bits / n) if self.normalised else 1
        d = np.clip(np.rint(n * (1 - float(margin) * weight) / 2), 0, n).astype(np.int64)
        for row in np.flatnonzero(self.rank_key(d, n) == min_key)[:1]:
            m = int(n[row] - 2 * d[row])
            if Fraction(m * abs(m) if self.normalised else m, int(n[row])) < exact:
                min_key += 1
        return min_key


@dataclass(frozen=True)
class Hits:
    """Scored pairs at their best shift: parallel arrays, int64 for the first two, else int32."""

    probe: Array
    gallery: Array
    differing: Array
    valid: Array
    shift: Array

    @classmethod
    def of(cls, probe: Array, gallery: Array, *counts: Array) -> Hits:
        """From arrays of any integer type."""
        rows = (np.asarray(column, np.int64) for column in (probe, gallery))
        return cls(*rows, *(np.asarray(column, np.int32) for column in counts))

    @classmethod
    def join(cls, parts: Sequence[Hits]) -> Hits:
        parts = [part for part in parts if len(part)] or [cls.of(*np.empty((5, 0), np.int32))]
        columns = zip(*(part.columns() for part in parts), strict=True)
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, columns))

    def columns(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self.probe)

    def __getitem__(self, rows: Rows) -> Hits:
        return Hits(*(column[rows] for column in self.columns()))

    def offset(self, probes: int, gallery: int) -> Hits:
        """With these offsets added to the probe and gallery rows."""
        return replace(self, probe=self.probe + probes, gallery=self.gallery + gallery)

    def renumbered(self, probes: Array | None = None, gallery: Array | None = None) -> Hits:
        """With the rows looked up in these tables."""
        probe = self.probe if probes is None else probes[self.probe]
        return replace(
            self, probe=probe, gallery=self.gallery if gallery is None else gallery[self.gallery]
        )

    def swapped(self) -> Hits:
        """With probe and gallery exchanged. Where s and -s tie, the shift is not the first best."""
        return replace(self, probe=self.gallery, gallery=self.probe, shift=-self.shift)

    def rank_key(self, scoring: Scoring) -> Array:
        return scoring.rank_key(self.differing, self.valid)

    def described(self, scoring: Scoring) -> dict[str, Array]:
        """The columns that every table of pairs has."""
        return {
            "score": scoring.score(self.differing, self.valid),
            "distance": self.differing / self.valid,
            "shift": self.shift,
            "valid_bits": self.valid,
        }

    def by_pair(self) -> Hits:
        """In order of probe, then gallery record."""
        width = int(self.gallery.max(initial=0)) + 1
        first = self.probe.min() if len(self) else 0
        return self[np.argsort((self.probe - first) * width + self.gallery, kind="stable")]

    def by_later_record(self) -> Hits:
        """In a de-duplication's order: by the later record, `gallery`, and then the earlier."""
        return self.swapped().by_pair().swapped()

    def distinct(self) -> Hits:
        """Each pair once, in order."""
        hits = self.by_pair()
        return hits[
            (np.diff(hits.probe, prepend=-1) != 0) | (np.diff(hits.gallery, prepend=-1) != 0)
        ]

    def ranked(self, scoring: Scoring, top: int | None = None) -> Hits:
        """In order of probe, score and enrolment; with `top`, only each probe's best."""
        hits = self[np.lexsort((self.gallery, -self.rank_key(scoring), self.probe))]
        return hits if top is None else hits[hits.ranks() <= top]

    def ranks(self) -> Array:
        """Each row's rank among its probe's rows, from 1. Rows must be in order of probe."""
        return index_in_run(self.probe) + 1
