"""The sieve on the CPU: how a round is spread over the threads."""

import threading
from collections.abc import Callable, Sequence

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cpu import buckets
from gpuiris.backends.cpu.shorts import SHORTS
from gpuiris.backends.cpu.spectra import LINE_BYTES, rank
from gpuiris.backends.cpu.vectors import aligned, frozen
from gpuiris.backends.spectra import (
    DIMENSIONS,
    IDLE,
    OVERFULL,
    RANKS,
    SEARCHING,
    Candidates,
    ProbeSpectra,
    Scramble,
    Sifting,
    stored_spectra,
)
from gpuiris.core.templates import Array
from gpuiris.core.threads import parallel, thread_chunks

MAX_LEAD = 1 << 31  # beyond every row of a block


class _Side:
    """The probes' or the rows' spectra, and the memory that each round fills again."""

    def __init__(self, records: int, versions: int, sifting: Sifting) -> None:
        tiles = -(-records // SHORTS)
        assert tiles * SHORTS * versions <= buckets.MAX_LINES
        self._sifting, self._versions = sifting, versions
        self._spectra = aligned((tiles * SHORTS, DIMENSIONS), np.int8)
        self._lines = aligned((tiles * SHORTS, versions, LINE_BYTES // 8), np.int64)
        self._firsts = aligned((tiles, versions, RANKS, SHORTS), np.uint16)
        self._entries = np.empty(max(1, records * versions * len(sifting.widths)), np.uint32)
        self.states = np.full(records, SEARCHING, np.uint8)

    def load(self, pieces: Sequence[Array]) -> None:
        stops = np.cumsum([len(piece) for piece in pieces])
        targets = np.split(self._spectra, stops)[:-1]
        parallel(lambda pair: np.copyto(*pair), list(zip(targets, pieces, strict=True)))
        self._count = int(stops[-1])

    def grouped(self, scramble: Scramble) -> buckets.Side:
        size, widths = self._sifting.size, np.array(self._sifting.widths)
        runs = thread_chunks(-(-self._count // SHORTS), 16)
        places = np.zeros((len(runs), 2 * size), np.int64)

        def records(job: int) -> slice:
            return slice(runs[job].start * SHORTS, runs[job].stop * SHORTS)

        def fill(job: int, entries: Array = self._entries) -> None:
            states = self.states[: self._count][records(job)]
            first_line = records(job).start * self._versions
            firsts = self._firsts[runs[job]]
            buckets.fill_groups(firsts, states, first_line, widths, places[job], entries)

        def rank_and_count(job: int) -> None:
            spectra, lines = self._spectra[records(job)], self._lines[records(job)]
            rank(spectra, *scramble, size, lines, self._firsts[runs[job]])
            fill(job, self._entries[:0])

        parallel(rank_and_count, range(len(runs)))
        starts = np.concatenate([[0], places.sum(axis=0).cumsum()])
        places[:] = starts[:-1] + places.cumsum(axis=0) - places
        parallel(fill, range(len(runs)))
        return self._spectra, self._lines, self._entries, starts


def _search(
    probes: buckets.Side,
    rows: buckets.Side,
    lead: int,
    sifting: Sifting,
    held: buckets.Held,
    scratch: threading.local,
) -> None:
    rule = (sifting.most_differing, sifting.least_correlation, frozen(sifting.turns))
    sizes = np.diff([probes[-1], rows[-1]])
    # The fullest groups go first, so that the threads finish together.
    groups = np.argsort(-sizes.prod(axis=0))[: np.count_nonzero(sizes.all(axis=0))]

    def work(run: slice) -> None:
        largest = int(sizes[:, groups[run]].max())
        if getattr(scratch, "entries", 0) < largest:
            scratch.entries = largest + largest // 2
            scratch.arrays = buckets.new_scratch(scratch.entries)
        buckets.search_groups(groups[run], probes, rows, lead, rule, held, scratch.arrays)

    parallel(work, thread_chunks(len(groups), most=max(1, (1 << 18) // int(sizes.max() + 1))))


def sift(
    probes: ProbeSpectra, blocks: Sequence[Block], sifting: Sifting, advance: Callable[[int], None]
) -> Candidates:
    slots, scratch = np.zeros((len(probes), sifting.slots), np.int32), threading.local()
    held_from = blocks[0].first - 1
    met = [probes.rows_met(block.first, len(block)) for block in blocks]
    probe_side = _Side(len(probes), sifting.probe_versions, sifting)
    probe_side.load(probes.pieces)
    probe_side.states[~probes.searching] = IDLE
    row_side = _Side(max(met), sifting.row_versions, sifting)
    for block, rows in zip(blocks, met, strict=True):
        if not rows:
            continue
        row_side.load(stored_spectra(block, rows))
        lead = min(probes.first_stop - block.first, MAX_LEAD)
        held = (slots, probe_side.states, block.first - held_from)
        for round_number in sifting.rounds:
            for_probes, for_rows = sifting.scrambles(round_number)
            sides = probe_side.grouped(for_probes), row_side.grouped(for_rows)
            _search(*sides, lead, sifting, held, scratch)
            advance(rows)
    return Candidates.of_slots(slots, probe_side.states == OVERFULL, held_from)
