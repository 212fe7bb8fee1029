"""The sieve on a card. See kernels/buckets.cu.

The host waits twice in a round: for the buckets' sizes, and to learn whether a list overflowed.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cuda.card import LEAST_SURVIVORS, Card
from gpuiris.backends.cuda.device import THREADS, WARP, Device, Long, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS, Claim, DeviceTemplates
from gpuiris.backends.cuda.routes import RUN_STEPS, SCREEN, Survivors
from gpuiris.backends.cuda.screen import BLOCKS_PER_PART
from gpuiris.backends.sketches import STEP_BITS
from gpuiris.backends.spectra import (
    COMPONENTS,
    DIMENSIONS,
    OVERFULL,
    Basis,
    Candidates,
    ProbeSpectra,
    Scramble,
    Sifting,
    stored_spectra,
)
from gpuiris.core.templates import Array, chunks

LINE_BYTES = 64
STEP_PASSES = 3  # each side of a step takes this many times the memory of another search's step

assert THREADS == COMPONENTS and 8 * LINE_BYTES == RUN_STEPS * STEP_BITS


def make_spectra(device: Device, templates: DeviceTemplates, basis: Basis) -> OnDevice:
    count, rows, row_bytes = templates.codes.shape
    spectra = device.empty((count, DIMENSIONS), np.int8)
    device.launch(
        "buckets.spectra",
        count * COMPONENTS,
        *(templates.codes, templates.masks, rows, row_bytes, basis.geometry.columns),
        *(device.constant(basis.waves, np.int8), basis.waves[0].size),
        *(device.constant(basis.wave_of, np.int32), device.constant(basis.mixes, np.int8), spectra),
    )
    return spectra


class _DeviceLines:
    """The probes' or the rows' lines, and their buckets in the latest round."""

    def __init__(self, device: Device, spectra: OnDevice, versions: int, sifting: Sifting) -> None:
        self._device, self._sifting, self._lines = device, sifting, len(spectra) * versions
        assert self._lines * sifting.copies < 1 << 31
        self.spectra, self.versions = spectra, versions
        self.signs = device.empty((self._lines, LINE_BYTES), np.uint8)
        self.members = device.empty(self._lines * sifting.copies, np.int32)
        self._directions = device.empty((self._lines, 16), np.int16)

    def _enter(self, states: OnDevice | None, writing: bool, places: OnDevice) -> None:
        device, sifting = self._device, self._sifting
        device.launch(
            "buckets.enter",
            self._lines * sifting.copies,
            *(self._directions, self._lines, self.versions),
            *(device.constant(sifting.ranks.T, np.uint32), sifting.copies, sifting.size),
            *(states is not None, places if states is None else states),
            *(writing, places, self.members),
        )

    def count(self, scramble: Scramble, states: OnDevice | None, counts: OnDevice) -> None:
        """Rank the lines, and add their entries to the buckets' `counts`."""
        device = self._device
        tables = device.upload(scramble.weights), device.upload(scramble.order.argsort(), np.int32)
        device.launch(
            "buckets.rank",
            WARP * self._lines,
            *(self.spectra, self._lines, self.versions, *tables, self._sifting.size),
            *(self.signs, self._directions),
        )
        self._enter(states, False, counts)

    def fill(self, starts: Array, states: OnDevice | None) -> None:
        self.starts = self._device.upload(starts)
        self._enter(states, True, self._device.upload(starts))

    @property
    def arguments(self) -> tuple[OnDevice, OnDevice, OnDevice, int]:
        return self.spectra, self.signs, self.members, self.versions


class _EntryRuns(NamedTuple):
    """One step: a run of the probes' entries, and a run of the rows'."""

    queries: range
    rows: range

    def halves(self) -> list["_EntryRuns"]:
        queries, rows = self
        if len(queries) >= len(rows):
            middle = len(queries) // 2
            return [_EntryRuns(half, rows) for half in (queries[:middle], queries[middle:])]
        return [
            _EntryRuns(queries, half) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])
        ]


def _steps(starts: Array, most: int) -> Iterator[_EntryRuns]:
    """With at most so many entries on either side. `starts` is the probes' and the rows'."""
    for queries in chunks(int(starts[0, -1]), most):
        ends = np.array([queries.start, queries.stop - 1], starts.dtype)
        first, last = np.searchsorted(starts[0], ends, "right") - 1
        for rows in chunks(int(starts[1, last + 1]), most, int(starts[1, first])):
            yield _EntryRuns(range(queries.start, queries.stop), range(rows.start, rows.stop))


class Sift:
    """One call of `Backend.sift`. It runs on the current stream, with lists of its own."""

    def __init__(self, card: Card, probes: ProbeSpectra, sifting: Sifting) -> None:
        self._card, self._probes, self._sifting = card, probes, sifting
        self._device = device = card.device
        plain = card.routes.product(SCREEN, RUN_STEPS)
        self._product = plain.with_runs()
        spectra = device.upload_joined(probes.pieces)
        self._ours = _DeviceLines(device, spectra, sifting.probe_versions, sifting)
        self._states = device.upload(probes.searching, np.int32)
        self._slots = device.zeros((len(probes), sifting.slots), np.int32)
        self._turns = device.upload(sifting.turns)
        capacity = max(LEAST_SURVIVORS, card.list_bytes // (4 * device.processors))
        self._survivors = Survivors.allocate(device, device.processors, capacity)
        self._step_entries = max(TILE_ROWS, STEP_PASSES * card.pass_bytes // LINE_BYTES)

    def _launch(
        self, theirs: _DeviceLines, step: _EntryRuns, place: tuple[int, int], overflowed: OnDevice
    ) -> None:
        """`place` is the first row that probe 0 does not meet, and what row 0 is held as."""
        device, ours, sifting, (queries, rows) = self._device, self._ours, self._sifting, step
        lines = self._product.lines
        query_tiles, row_tiles = -(-len(queries) // lines), -(-len(rows) // TILE_ROWS)
        gathered = device.empty((query_tiles * lines, LINE_BYTES), np.uint8)
        cuts, runs = (
            device.empty(len(gathered), np.int32),
            device.empty((query_tiles, 2), np.uint32),
        )
        tiles = device.empty((row_tiles, LINE_BYTES // 16, TILE_ROWS, 16), np.uint8)
        device.launch(
            "buckets.gather_queries",
            len(gathered),
            *(ours.signs, ours.members[queries.start :], len(queries), len(gathered)),
            *(ours.versions, self._states, sifting.most_differing, gathered, cuts),
        )
        members = theirs.members[rows.start :]
        device.launch(
            "buckets.gather_rows", row_tiles * TILE_ROWS, theirs.signs, members, len(rows), tiles
        )
        entries = (
            *(ours.starts, theirs.starts, sifting.buckets),
            *(queries.start, len(queries), rows.start, len(rows)),
        )
        device.launch("buckets.find_runs", query_tiles, *entries, lines, runs)
        self._product.screen_runs(device, gathered, cuts, tiles, runs, self._survivors)
        device.launch(
            "buckets.hold",
            BLOCKS_PER_PART * self._survivors.parts * THREADS,
            *(*self._survivors, *entries, *ours.arguments, *theirs.arguments, Long(place[0])),
            *(sifting.most_differing, self._turns, sifting.least_correlation, place[1]),
            *(self._slots, sifting.slots, self._states, overflowed),
        )

    def _round(self, theirs: _DeviceLines, number: int, place: tuple[int, int]) -> None:
        device, ours, (for_probes, for_rows) = (
            self._device,
            self._ours,
            self._sifting.scrambles(number),
        )
        counts = device.zeros((2, self._sifting.buckets + 1), np.int32)
        ours.count(for_probes, self._states, counts[0][1:])
        theirs.count(for_rows, None, counts[1][1:])
        starts = device.download(counts).cumsum(axis=1, dtype=np.int32)
        ours.fill(starts[0], self._states)
        theirs.fill(starts[1], None)
        # A step whose list overflowed is run again in halves. A pair that is held twice is one.
        steps = list(_steps(starts, self._step_entries))
        while steps:
            flags = device.zeros(len(steps), np.int32)
            for index, step in enumerate(steps):
                self._launch(theirs, step, place, flags[index:])
            overflowed = np.flatnonzero(device.download(flags))
            steps = [half for index in overflowed for half in steps[index].halves()]

    def _resident_spectra(self, block: Block) -> OnDevice:
        def load() -> OnDevice:
            return self._device.upload_joined(stored_spectra(block, len(block)))

        return self._card.memory.obtain(Claim.INDEX, block, len(block) * DIMENSIONS, load)

    def run(self, blocks: Sequence[Block], advance: Callable[[int], None]) -> Candidates:
        sifting, held_from = self._sifting, blocks[0].first - 1
        for block in blocks:
            if rows := self._probes.rows_met(block.first, len(block)):
                spectra = self._resident_spectra(block)[:rows]
                theirs = _DeviceLines(self._device, spectra, sifting.row_versions, sifting)
                place = (self._probes.first_stop - block.first, block.first - held_from)
                for number in sifting.rounds:
                    self._round(theirs, number, place)
                    advance(rows)
                del theirs, spectra  # before the next block's are allocated
        slots, states = map(self._device.download, (self._slots, self._states))
        return Candidates.of_slots(slots, states == OVERFULL, held_from)
