"""Tells a match on iris texture from a match on an artefact, one pair at a time.

Two codes of one eye agree all over the iris. Two that share an eyelid, a reflection or a printed
lens agree where it lies and nowhere else. Blurred or striped codes have so few independent bits
that they agree by chance.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.core.threads import parallel
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.search.redundancy import redundancy, typical_redundancy

# Gives the templates that have these numbers.
Fetch: TypeAlias = Callable[[Array], Templates]

SECTORS = 16
MASK_SAMPLE = 64
ORDINARY_REDUNDANCY = 1.5  # times the gallery's median; the threshold allows for this much
EXTREME_REDUNDANCY = 3.0  # beyond this a code is no fair example of an impostor

# The tests look at the rows, or the sectors, that agree least: at these shares of the valid bits.
LARGE_PART, MEDIUM_PART, SMALL_PART = 0.625, 0.4, 0.2
# A close match is patchy too if a medium part has less than this share of the whole's agreement.
CLOSE_AGREEMENT, DEAD_SHARE = 0.4, 0.12


class Grade(IntEnum):
    """How convincing a matching pair is. A *needed* agreement is that of a pair at the threshold.

    REPETITIVE: it would not match if its codes' redundancy were allowed for.
    PATCHY: nothing agrees outside its best part.
    PLAIN: it passes those two tests.
    FIRM: its worst medium part has half the needed agreement.
    STRONG: even its worst small part has the needed agreement.
    """

    REPETITIVE = 0
    PATCHY = 1
    PLAIN = 2
    FIRM = 3
    STRONG = 4


def _worst_agreement(differing: Array, valid: Array) -> Array:
    """(3, pairs): the agreement in the worst large, medium and small part, from (pairs, cells)."""
    agreement = 1 - 2 * differing / np.maximum(valid, 1)
    order = np.argsort(agreement, axis=1)
    agreement, valid = (np.take_along_axis(array, order, axis=1) for array in (agreement, valid))
    before = valid.cumsum(axis=1) - valid
    wanted = np.multiply.outer(
        (LARGE_PART, MEDIUM_PART, SMALL_PART), np.maximum(valid.sum(axis=1), 1)
    )
    taken = np.clip(wanted[..., None] - before, 0, valid)
    worst: Array = (taken * agreement).sum(axis=2) / wanted
    return worst


def _spread(probes: Templates, others: Templates, shifts: Array) -> Array:
    """As `_worst_agreement`, by rows or by sectors, whichever is worse."""
    differing, valid = np.empty((2, *probes.codes.shape), np.uint8)
    for shift in np.unique(shifts):
        rows = np.flatnonzero(shifts == shift)
        rotated = probes[rows].rotated(shift)
        valid[rows] = rotated.masks & others.masks[rows]
        differing[rows] = rotated.codes ^ others.codes[rows]
    differing &= valid
    count, _, row_bytes = valid.shape
    starts = np.unique(np.arange(SECTORS) * row_bytes // SECTORS)

    def by_row(bits: Array) -> Array:
        return count_bits(bits.reshape(-1, row_bytes)).reshape(count, -1)

    def by_sector(bits: Array) -> Array:
        return np.add.reduceat(np.bitwise_count(bits).sum(axis=1, dtype=np.int32), starts, axis=1)

    worst: Array = np.minimum(
        _worst_agreement(by_row(differing), by_row(valid)),
        _worst_agreement(by_sector(differing), by_sector(valid)),
    )
    return worst


def without_flat_patches(fetch: Fetch) -> Fetch:
    """Gives the templates with their flat patches masked: three rows of three bytes in which no bit
    changes along a row, as under a reflection or an eyelid that the mask has missed."""

    def neighbours(array: ArrayLike, axis: int) -> Array:
        return np.array([np.roll(array, step, axis) for step in (-1, 0, 1)])

    def fetch_masked(numbers: Array) -> Templates:
        templates = fetch(numbers)
        along_row = neighbours(templates.codes, 2)
        in_flat_run = (along_row == 0).all(axis=0) | (along_row == 255).all(axis=0)
        centres = neighbours(in_flat_run, 1).all(axis=0)
        flat = neighbours(neighbours(centres, 1).any(axis=0), 2).any(axis=0)
        return Templates(templates.codes, templates.masks * ~flat, templates.columns)

    return fetch_masked


def _masks_are_usual(gallery: Gallery) -> bool:
    """Whether most of the gallery's records have a mask that hides something."""

    def most_are_masked() -> bool:
        sample = gallery.sample(MASK_SAMPLE)
        return 2 * int((sample.valid_bits < sample.geometry.bits).sum()) > len(sample)

    return gallery.derived("masks are usual", most_are_masked)


@dataclass(frozen=True)
class Grader:
    """Grades pairs that match at the `goal`'s threshold, by what is typical of `gallery`."""

    gallery: Gallery
    goal: Goal

    @cached_property
    def typical(self) -> float:
        return typical_redundancy(self.gallery)

    def is_extreme(self, templates: Templates) -> Array:
        extreme: Array = redundancy(templates) > EXTREME_REDUNDANCY * self.typical
        return extreme

    def _redundancies(self, numbers: Array, fetch: Fetch) -> Array:
        distinct, indexes = np.unique(numbers, return_inverse=True)
        parts = chunks(len(distinct), 4 * self.goal.scoring.geometry.chunk_rows)
        values = np.concatenate(parallel(lambda part: redundancy(fetch(distinct[part])), parts))
        return values[indexes]

    def _redundancies_of_pairs(
        self, one: Array, other: Array, probes: Fetch, others: Fetch
    ) -> list[Array]:
        if probes == others:  # a record at both ends is measured once
            return np.split(self._redundancies(np.append(one, other), probes), 2)
        return [self._redundancies(one, probes), self._redundancies(other, others)]

    def excess_redundancy(self, one: Array, other: Array, probes: Fetch, others: Fetch) -> Array:
        """Of each pair of records, over what the threshold allows for. An impostor's agreement
        spreads with the root of this."""
        ends = self._redundancies_of_pairs(one, other, probes, others)
        excess: Array = np.sqrt(ends[0] * ends[1]) / (ORDINARY_REDUNDANCY * self.typical)
        return excess

    def grades(
        self, hits: Hits, probes: Fetch, others: Fetch, probe_redundancy: Array | None = None
    ) -> Array:
        """A `Grade` for each pair, as uint8. `probe_redundancy` is each pair's, if it is known."""
        grades = np.full(len(hits), Grade.STRONG, np.uint8)
        if not len(hits):
            return grades
        needed = 1 - 2 * self.goal.threshold
        if probe_redundancy is None:
            ends = self._redundancies_of_pairs(hits.probe, hits.gallery, probes, others)
        else:
            ends = [probe_redundancy, self._redundancies(hits.gallery, others)]
        # An impostor's agreement spreads with the root of the redundancy.
        excess = np.sqrt(ends[0] * ends[1]) / (ORDINARY_REDUNDANCY * self.typical)
        unusual = np.minimum(*ends) > ORDINARY_REDUNDANCY * self.typical
        # Two records that both lack the usual mask are compared on their eyelids too.
        both_unmasked = hits.valid == self.goal.scoring.geometry.bits
        if both_unmasked.any() and _masks_are_usual(self.gallery):
            unusual |= both_unmasked
        scored = 1 - 2 * self.goal.scoring.score(hits.differing, hits.valid)
        repetitive = (excess > 1) & (scored < needed * np.sqrt(excess))
        grades[repetitive] = Grade.REPETITIVE

        # A near copy is strong wherever its few differences lie.
        agreement = 1 - 2 * hits.differing / hits.valid
        unsettled = np.flatnonzero(~repetitive & (agreement < 1 - SMALL_PART * (1 - needed)))
        unsettled = unsettled[np.argsort(hits.shift[unsettled], kind="stable")]

        def grade(part: slice) -> None:
            rows = unsettled[part]
            pairs, whole = hits[rows], agreement[rows]
            large, medium, small = _spread(probes(pairs.probe), others(pairs.gallery), pairs.shift)
            patchy = (large < 0) | ((whole > CLOSE_AGREEMENT) & (medium < DEAD_SHARE * whole))
            # Two unusual codes may share a flat region, so the rest of the iris must agree.
            patchy |= unusual[rows] & (medium < needed / 2)
            grades[rows] = np.select(
                [patchy, small >= needed, medium >= needed / 2],
                [Grade.PATCHY, Grade.STRONG, Grade.FIRM],
                Grade.PLAIN,
            )

        parallel(grade, chunks(len(unsettled), 2 * self.goal.scoring.geometry.chunk_rows))
        return grades
