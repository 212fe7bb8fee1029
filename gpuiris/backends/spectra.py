"""Spectra, and the integer rule by which the sieve makes a pair a candidate.

A *spectrum* is a template's strongest complex components, scaled to one length. Each component is
of one angular frequency, so rotating the template only turns it. A *version* of a spectrum is
turned to one of a few shifts.

In each *round*, every version is scrambled by the same signs, permutation and Hadamard transform.
That gives it `SIGN_BITS` signs, and two lists of coordinates, each of which is ranked by
magnitude. A *direction* is a coordinate with its sign, and a *bucket* is one direction from each
list. The version enters the buckets of its strongest few.

A pair is a candidate if, in any round, a version of each shares a bucket, few enough of their
signs differ, and the two spectra correlate well enough at that shift.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from gpuiris.backends.blocks import Block
from gpuiris.core.templates import Array, Geometry, index_in_run
from gpuiris.core.threads import parallel

# These are as in kernels/buckets.cu.
DIMENSIONS = 512  # of a spectrum: the real and imaginary part of each component in turn
COMPONENTS = DIMENSIONS // 2
LENGTH = 362  # of a spectrum, so that its int8 values have a deviation of 16
PEAK_LIMIT = 4  # on a component's magnitude, as a multiple of the spectrum's mean magnitude
SIGN_BITS = 448
RANKS = 7  # of each list, that can lead to a bucket
DIRECTION_BITS = 9  # a direction is 2 * coordinate, plus one if the value is negative
MAGNITUDE_SHIFT, MAX_MAGNITUDE = 5, 127  # magnitudes are ranked this coarsely
TURN_SHIFT = 6

WAVE_SCALE, TURN_SCALE = 31, 127  # the integers that stand for a cosine of one
FULL_CORRELATION = TURN_SCALE * LENGTH * LENGTH
MAX_BITS = 1 << 16  # in a template; with more, a component could overflow int32
EMPTY_SLOT = 0
IDLE, SEARCHING, OVERFULL = 0, 1, 2  # a probe's state


@dataclass(frozen=True, eq=False)
class Basis:
    """Component k has `frequencies[k]` periods round the eye. `mixes` is int8 (COMPONENTS, rows,
    2): the complex weight of each row in it.

    With a code written as +1, -1, and 0 where masked, a component is the sum of every bit times
    its row's weight and its column's wave. The sums are exact. Two scalings follow,
    each in float64 and rounded to integers.

    First, a component whose magnitude is over `PEAK_LIMIT` times their mean is scaled down to that.
    Both are rounded down. An unmasked reflection would otherwise swamp the rest with a few peaks.
    Then the whole is multiplied by LENGTH / sqrt(the sum of its squares), and clipped to int8.
    """

    geometry: Geometry
    frequencies: Array
    mixes: Array

    @cached_property
    def wave_of(self) -> Array:
        """Each component's index among the `waves`."""
        return np.unique(self.frequencies, return_inverse=True)[1].astype(np.int32)

    @cached_property
    def waves(self) -> Array:
        """int8 (columns, distinct frequencies, 2)."""
        columns = np.arange(self.geometry.columns)
        return _rounded(WAVE_SCALE * self._phases(columns, np.unique(self.frequencies)))

    def _phases(self, shifts: Array, frequencies: Array) -> Array:
        turned = np.outer(shifts, frequencies) / self.geometry.columns % 1
        return np.asarray(np.exp(-2j * np.pi * turned))

    def phases(self, shifts: Array) -> Array:
        """complex (shifts, COMPONENTS): what each shift multiplies each component by."""
        return self._phases(shifts, self.frequencies)

    def turns(self, shifts: Array) -> Array:
        """The phases as int8 (shifts, COMPONENTS, 2)."""
        return _rounded(TURN_SCALE * self.phases(shifts))


def _rounded(values: Array) -> Array:
    # The offset keeps every value off a tie, which two libraries might round differently.
    parts: Array = np.rint(np.stack([values.real, values.imag], axis=-1) + 1e-6).astype(np.int8)
    return parts


class Scramble(NamedTuple):
    """One round's tables for one side's versions.

    With a component's parts (re, im), value i of a spectrum goes to coordinate `order[i]` as
    (re * a + im * b + 32) >> TURN_SHIFT, where (a, b) is int16 `weights[version, i]`.
    """

    weights: Array
    order: Array


@lru_cache(maxsize=1024)
def _signs_and_order(round_number: int) -> tuple[Array, Array]:
    # A hash, unlike NumPy's generators, gives the same numbers in every release.
    seeds = range(round_number * DIMENSIONS, (round_number + 1) * DIMENSIONS)
    hashes = np.array([xxhash.xxh3_64_intdigest(b"sieve", seed) for seed in seeds], np.uint64)
    return 1 - 2 * (hashes & 1).astype(np.int16), np.argsort(hashes).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Sifting:
    """The rule, for so many `rounds`.

    Each list has `size` coordinates. A version enters the buckets that pair its i-th strongest
    direction of the first list with its `widths[i]` strongest of the second.

    The shifts that are tried are spread evenly from -`max_shift` to `max_shift`. A probe's
    versions take them in long steps and a row's in short ones, so that 4 and 3 versions try 12.

    A probe can hold `slots` candidates, a power of two. One that has more is *overfull*.
    """

    basis: Basis
    max_shift: int
    probe_versions: int
    row_versions: int
    size: int
    widths: tuple[int, ...]
    rounds: range
    most_differing: int
    least_correlation: int
    slots: int

    @property
    def buckets(self) -> int:
        return 4 * self.size * self.size

    @property
    def copies(self) -> int:
        return sum(self.widths)

    @property
    def ranks(self) -> Array:
        """(2, copies): each of a version's buckets, by its directions' ranks in the two lists."""
        firsts = np.repeat(np.arange(len(self.widths)), self.widths)
        return np.array([firsts, index_in_run(firsts)])

    @property
    def shifts(self) -> Array:
        """(probe versions, row versions): the probe's shift that each two versions stand for."""
        count = self.probe_versions * self.row_versions
        return tried_shifts(self.max_shift, count).reshape(self.probe_versions, -1)

    @cached_property
    def turns(self) -> Array:
        """int8 (probe versions * row versions, COMPONENTS, 2). The *correlation* of two spectra is
        the real part of the sum of probe * turn * conjugate(row)."""
        return self.basis.turns(self.shifts.ravel())

    @cached_property
    def _weights(self) -> list[Array]:
        middles = self.shifts.mean(axis=1)
        weights = []
        for shifts in (middles, middles[0] - self.shifts[0]):
            cos, sin = np.moveaxis(self.basis.turns(shifts).astype(np.int16), -1, 0)
            weights.append(np.stack([cos, -sin, sin, cos], axis=-1).reshape(-1, DIMENSIONS, 2))
        return weights

    def scrambles(self, round_number: int) -> list[Scramble]:
        """The probes' and the rows'."""
        signs, order = _signs_and_order(round_number)
        return [Scramble(weights * signs[:, None], order) for weights in self._weights]


def tried_shifts(max_shift: int, count: int) -> Array:
    """The outer two lie at the limits, where a mate that is rotated too far matches."""
    return np.linspace(-max_shift, max_shift, count) if count > 1 else np.zeros(1)


@dataclass(frozen=True, eq=False)
class ProbeSpectra:
    """The `pieces` are int8 (count, DIMENSIONS), one after another. Only the probes that are
    `searching` take part. Probe i meets the records numbered below `first_stop` + i."""

    pieces: Sequence[Array]
    searching: Array
    first_stop: int

    def __len__(self) -> int:
        return len(self.searching)

    def rows_met(self, first: int, rows: int) -> int:
        """How many of `rows` records, numbered from `first`, the last probe meets."""
        return max(0, min(rows, self.first_stop + len(self) - 1 - first))


def stored_spectra(block: Block, rows: int) -> list[Array]:
    """Those of the block's first `rows` records, in pieces. Its index holds them as `spectra`."""
    stop = block.first + rows
    wanted = [
        (block.index_of(part), slice(min(len(part), stop - part.first)))
        for part in block.parts
        if part.first < stop
    ]
    # Reading checks the stored checksums, which the threads can share.
    return parallel(lambda job: job[0].read("spectra", job[1])[job[1]], wanted)


class Candidates(NamedTuple):
    """int64 `pairs` (2, count) of probes and record numbers, each once and in order of probe; and
    the `overfull` probes in order, which have none among them."""

    pairs: Array
    overfull: Array

    @classmethod
    def of_slots(cls, slots: Array, overfull: Array, held_from: int) -> "Candidates":
        """From (probes, slots) of records' numbers less `held_from`, and a flag for each probe."""
        places = np.flatnonzero(slots != EMPTY_SLOT)
        places = places[~overfull[places // slots.shape[1]]]
        numbers = slots.ravel()[places] + np.int64(held_from)
        return cls(np.array([places // slots.shape[1], numbers]), np.flatnonzero(overfull))
