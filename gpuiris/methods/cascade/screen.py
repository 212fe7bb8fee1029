"""The screen: a grid of the gallery's columns, the probes' patterns on it, and their cut-offs.

The grid keeps evenly spaced columns. Shifts are taken in groups, with one pattern for each.
Both stages compare some of the probe's bits at the group's middle shift. Stage one takes, from
each *cell* of neighbouring grid columns in one row, the valid bit that holds longest as the probe
turns. Groups come in couples, and a bit that holds through both is preferred: it is counted once
for the two. Stage two takes every bit that holds through all the group's shifts.

A byte of the grid holds eight rows of one column, so turning a probe only moves bytes.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from gpuiris.backends.protocol import GRID_ALIGNMENT, LEVELS, Patterns
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Geometry, Templates, chunks, count_bits
from gpuiris.core.threads import parallel
from gpuiris.methods.base import Goal
from gpuiris.methods.planted import least_agreement

# Cut-offs nearer than this to impostors, in standard deviations, pass too many to be of use.
LEAST_DISTANCES = (1.0, 1.8)
# Further out than this they save no time, and would only trust the model of mates more.
MOST_DISTANCE = 4.2

OVERLAP_SAMPLE = 256
RARE_LEVELS = 3  # these hold the heaviest hundredth of the masks
TURNED_OVERLAP = 0.97  # allows for a shift


def _stacked(packed: Array) -> Array:
    """Codes or masks with a byte for each column of a band of eight rows, and then a zero.

    The bytes run by the column's bit in a packed byte, then by band, then by that byte.
    """
    count, rows, row_bytes = packed.shape
    layers = np.zeros((8, count, -(-rows // 8), row_bytes), np.uint8)
    for digit in range(min(8, rows)):
        layer = packed[:, digit::8]
        layers[digit, :, : layer.shape[1]] = layer
    # The eight layers' bytes in one place are a matrix of bits, which three exchanges transpose.
    for step, pattern in ((1, 0x55), (2, 0x33), (4, 0x0F)):
        low, high = layers.reshape(4 // step, 2, -1).swapaxes(0, 1)
        moved = (low >> step ^ high) & pattern
        high ^= moved
        low ^= moved * (1 << step)  # NumPy multiplies bytes faster than it shifts them left
    zero = np.zeros((count, 1), np.uint8)
    return np.concatenate([*layers.reshape(8, count, -1), zero], axis=1)


def _stacks(templates: Templates) -> list[Array]:
    return [_stacked(bits) for bits in (templates.codes, templates.masks)]


@dataclass(frozen=True)
class Layout:
    """A row has `cells` cells of `members` grid columns. The shifts form `groups` groups."""

    cells: int
    members: int
    groups: int

    def bits(self, geometry: Geometry) -> int:
        return geometry.rows * self.cells * self.members

    def size(self, geometry: Geometry) -> int:
        used = -(-geometry.rows // 8) * self.cells * self.members
        return -(-used // GRID_ALIGNMENT) * GRID_ALIGNMENT

    def centres(self, scoring: Scoring) -> Array:
        """Each group's middle shift. The outer two come first. They lie at the limits, because a
        mate that is turned too far matches there, and agrees far less a few shifts further in."""
        evenly = np.linspace(-scoring.max_shift, scoring.max_shift, self.groups)
        return np.roll(evenly.round().astype(int), 1)

    def shifts(self, scoring: Scoring) -> Array:
        """(groups, shifts in each), some of them repeated."""
        length = max(1, -(-2 * scoring.max_shift // max(1, self.groups - 1)))
        around = self.centres(scoring)[:, None] + np.arange(length) - length // 2
        return np.clip(around, -scoring.max_shift, scoring.max_shift)

    def _places(self, geometry: Geometry, shifts: Array) -> Array:
        """For each shift, where the grid's bytes lie in a stack, by member, band and cell."""
        total, bands = self.cells * self.members, -(-geometry.rows // 8)
        columns = (np.arange(total) * geometry.columns // total).reshape(self.cells, -1).T
        turned = (columns[:, None, :] - shifts[:, None, None, None]) % geometry.columns
        places = np.full((len(shifts), self.size(geometry)), 8 * bands * geometry.row_bytes)
        starts = ((7 - turned % 8) * bands + np.arange(bands)[:, None]) * geometry.row_bytes
        places[:, : bands * total] = (starts + turned // 8).reshape(len(shifts), -1)
        return places

    def grid(self, templates: Templates) -> dict[str, Array]:
        """`codes`, with masked bits filled at random; and `valid_bits` to go by."""
        geometry = templates.geometry
        places = self._places(geometry, np.zeros(1, int))[0]
        codes, masks = np.empty((2, len(templates), len(places)), np.uint8)

        def sample(chunk: slice) -> None:
            code, mask = (stack.take(places, axis=1) for stack in _stacks(templates[chunk]))
            noise = np.random.default_rng(chunk.start).integers(0, 256, code.shape, np.uint8)
            codes[chunk], masks[chunk] = code & mask | noise & ~mask, mask

        parallel(sample, chunks(len(templates), geometry.chunk_rows))
        # A mask that happens to hide the grid's columns counts as heavy.
        seen = count_bits(masks) * (1.05 * geometry.bits / self.bits(geometry))
        valid_bits = np.minimum(templates.valid_bits, seen).astype(np.int32)
        return {"codes": codes, "valid_bits": valid_bits}

    def _choose(self, steady: list[Array], geometry: Geometry) -> Array:
        """One bit of each cell, from the last of the nested sets `steady` that has one there."""
        width = -(-geometry.rows // 8) * self.cells
        chosen = np.zeros_like(steady[0])
        vacant = np.full_like(chosen[..., :width], 0xFF)
        # Neighbouring rows say much the same, so each starts looking at another member.
        starts = np.arange(8) * 3 % 8 * self.members // 8
        begun = np.packbits(starts <= np.arange(self.members)[:, None], axis=1, bitorder="little")
        members = chunks(width * self.members, width)
        for held in reversed(steady):
            for member, rows in [
                *zip(members, begun, strict=True),
                *zip(members[:-1], ~begun[:-1], strict=True),
            ]:
                taken = held[..., member] & vacant & rows
                chosen[..., member] |= taken
                vacant ^= taken
        return chosen

    def lay(self, probes: Templates, scoring: Scoring, group: Array | None = None) -> "Laid":
        """The probes' patterns, by probe and then group; or each probe's one in `group`."""
        geometry, length = scoring.geometry, self.shifts(scoring).shape[1]
        # The first `length` of these offsets are the group's own shifts.
        offsets, size = Scoring(geometry, max(1, length // 2)).shifts, self.size(geometry)
        around = offsets[:, None] + self.centres(scoring)
        places = self._places(geometry, around.ravel()).reshape(*around.shape, size)
        every, each = np.arange(self.groups), self.groups if group is None else 1
        arrays = np.empty((3, len(probes), each, size), np.uint8)
        lost, shared = np.zeros((2, len(probes), each), np.int32)

        def counts(bits: Array) -> Array:
            return count_bits(bits[:, :each].reshape(-1, bits.shape[-1])).reshape(-1, each)

        def lay_some(job: tuple[Array, Array]) -> None:
            chunk, groups = job
            stacks = _stacks(probes[chunk])
            mates = np.minimum(np.arange(len(groups)) ^ 1, len(groups) - 1)
            turned = [
                [stack.take(at[groups], axis=1, mode="clip") for stack in stacks] for at in places
            ]
            middle = turned[0][0]
            agreeing = [mask & ~(code ^ middle) for code, mask in turned]
            steady = list(accumulate(agreeing, np.bitwise_and))
            lasting = steady[length - 1 if length > 1 else -1]
            common = lasting & lasting[:, mates] & ~(middle ^ middle[:, mates])
            # The outer groups keep their own bits, which hold as long outward as inward.
            common[:, groups < 2] = 0
            first = self._choose([*steady, common], geometry)
            shared[chunk] = counts(first & common)
            for array, bits in zip(arrays, (middle, first, steady[length - 1]), strict=True):
                array[chunk] = bits[:, :each]
            for (_, mask), agrees in zip(turned[1:length], agreeing[1:], strict=False):
                # A chosen bit that differs at this shift costs two, and a masked one costs one.
                both = np.concatenate([first & ~agrees, first & mask & ~agrees], axis=-1)
                lost[chunk] = np.maximum(lost[chunk], counts(both))

        if group is None:
            kinds = [(np.arange(len(probes)), every)]
        else:  # each is laid beside its mate, which is then dropped
            kinds = [(np.flatnonzero(group == g), np.minimum([g, g ^ 1], every[-1])) for g in every]
        jobs = []
        for rows, groups in kinds:
            most = max(1, (1 << 22) // max(places[:, groups].size, geometry.bits))
            jobs += [(rows[chunk], groups) for chunk in chunks(len(rows), most)]
        parallel(lay_some, jobs)
        patterns = Patterns(*arrays.reshape(3, -1, size))
        compared = np.array([count_bits(patterns.first), count_bits(patterns.second)])
        agreement = np.array([compared[0] - lost.ravel(), compared[1]])
        return Laid(
            patterns, compared, agreement, np.repeat(probes.valid_bits, each), shared.ravel()
        )


@dataclass(frozen=True)
class Laid:
    """Patterns, with (2, Q) for the stages: how many bits each compares, and their agreement
    (same less different) with the probe itself at the group's worst shift.

    What a stage *sees* of a pair is its agreement over the root of the bits compared. In that
    unit, sampling noise is about one whatever the masks.
    """

    patterns: Patterns
    compared: Array
    agreement: Array
    valid_bits: Array
    shared: Array  # of stage one's bits, with the other pattern of the couple

    def seen(self, differing: Array) -> Array:
        seen: Array = (self.compared - 2 * differing) / np.sqrt(np.maximum(self.compared, 1))
        return seen

    def expected(self, lead: Array) -> Array:
        """(2, Q, any): what each stage sees on average of pairs with m = `lead` (Q, any)."""
        scale = np.maximum(self.valid_bits, 1) * np.sqrt(np.maximum(self.compared, 1))
        expected: Array = (self.agreement / scale)[..., None] * lead
        return expected

    def needs(
        self, goal: Goal, floors: Array, overlap: Array, margins: Array, spreads: Array
    ) -> Array:
        """(2, Q, levels): what each stage asks of templates with at least `floors` valid bits.

        `overlap` is each pattern's `least_overlap`.
        """
        scoring, valid = goal.scoring, self.valid_bits[:, None]
        bits = scoring.geometry.bits
        # The least that such masks can share; and, in levels that a sample shows, do share.
        usual = overlap[:, None] * valid * floors / bits * (np.arange(LEVELS) >= RARE_LEVELS)
        shared = np.maximum(valid + floors - bits, usual)
        if scoring.normalised:  # with fewer bits, a pair cannot match at all
            shared = np.maximum(shared, (1 - 2 * goal.threshold) ** 2 * bits)
        expected = self.expected(least_agreement(scoring, goal.threshold, shared))
        needs: Array = np.minimum(expected.T - margins, MOST_DISTANCE * spreads).T
        return needs


def least_overlap(probes: Templates, sample: Templates) -> Array:
    """How much each probe's mask shares with the least favourable of a gallery sample, as a
    multiple of what unrelated masks of those sizes would. Only heavy masks can fall far short."""
    heavy = sample[np.argsort(sample.valid_bits, kind="stable")[: len(sample) // 4 + 1]]
    bits, size = probes.geometry.bits, probes.geometry.code_bytes

    def least(chunk: slice) -> Array:
        shared = count_bits((probes.masks[chunk, None] & heavy.masks).reshape(-1, size))
        unrelated = np.maximum(probes.valid_bits[chunk, None], 1) / bits * heavy.valid_bits
        ratios: Array = (shared.reshape(unrelated.shape) / unrelated).min(axis=1, initial=1)
        return ratios

    if not len(heavy):
        return np.zeros(len(probes))
    parts = chunks(len(probes), max(1, (1 << 20) // (size * len(heavy))))
    overlap: Array = TURNED_OVERLAP * np.concatenate([np.empty(0), *parallel(least, parts)])
    return overlap


def screenable(needs: Array, spreads: Array, groups: int) -> Array:
    """(probes, levels): whether the screen is of use, for all of a probe's patterns."""
    useful = (needs >= (spreads * LEAST_DISTANCES)[:, None, None]).all(axis=0)
    return np.asarray(useful.reshape(-1, groups, LEVELS).all(axis=1))
