"""A task of the sieve: a long range of probes is sifted, and then finished batch by batch.

No result depends on how the probes are cut into ranges, or the rows into blocks. It does depend
on which segments a task has, since a probe's slots are counted in each task. So those are the
same on every runner.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.protocol import NO_STOP, Backend, Capacity
from gpuiris.backends.spectra import DIMENSIONS, SIGN_BITS, Candidates, ProbeSpectra
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery import Gallery
from gpuiris.gallery.stored_file import BUDGET
from gpuiris.methods.base import Goal, Method
from gpuiris.methods.sieve import Sieve, costs
from gpuiris.methods.sieve.basis import SpectrumIndex
from gpuiris.search.tasks import (
    Outcome,
    ProbeRange,
    Search,
    batch_size,
    prepared_bytes,
    queue_batch,
    search_segments,
)

PROBES_SHARE = 1 / 2  # of the memory. The rest is for a block of rows.
VERSION_BYTES = 96  # beside four for each of its buckets
DEVICE_RANGE_PROBES = 1 << 22  # a card finishes these in less time than a processor RANGE_PROBES
MAX_ENTRIES = 1 << 30  # of one side in one round, so that every backend can number them


def _fitting(method: Sieve, versions: int, slots: int, share: float, capacity: Capacity) -> int:
    """How many records with so many `versions` and `slots` fit this `share` of the memory."""
    each = DIMENSIONS + 4 * slots + versions * (VERSION_BYTES + 4 * method.copies)
    fitting = int(share * (capacity.sifting_bytes or BUDGET.max_bytes)) // each
    return min(fitting, MAX_ENTRIES // (versions * (method.copies + 2)))


def range_probes(method: Method, capacity: Capacity) -> int:
    """The most probes that are sifted together. More are quicker, and are saved less often."""
    assert isinstance(method, Sieve)
    most = DEVICE_RANGE_PROBES if capacity.resident_bytes else costs.RANGE_PROBES
    return min(most, _fitting(method, method.probe_versions, method.slots, PROBES_SHARE, capacity))


def _finished_together(gallery: Gallery, capacity: Capacity) -> int:
    """How many probes have their candidates scored in one pass over the templates. Passes must be
    few, since each one reads most of a gallery that does not fit in memory."""
    return max(1, (capacity.batch_bytes or BUDGET.max_bytes) // prepared_bytes(gallery))


@dataclass(frozen=True)
class _SiftedTask:
    gallery: Gallery
    backend: Backend
    goal: Goal
    method: Sieve
    probe_range: ProbeRange
    segments: Sequence[int]

    def _blocks(self) -> list[Block]:
        """With their spectra, and as large as the memory allows."""
        gallery, backend, method = self.gallery, self.backend, self.method
        rows = _fitting(method, method.row_versions, 0, 1 - PROBES_SHARE, backend.capacity)
        # Every task of a search must cut alike, or a device could not keep the blocks.
        first, size = self.segments[0], max(1, rows // gallery.manifest.segment_rows)
        stop = min(first + costs.TASK_SEGMENTS, len(gallery.manifest.segments))
        index, parts = SpectrumIndex.of(gallery), list(map(gallery.segment, range(first, stop)))
        blocks = [index.block(gallery, backend, parts[run]) for run in chunks(len(parts), size)]
        # Under the cascade's name for the search, neither's blocks count as stale to the other.
        search = method.block(gallery, backend, parts[:1]).search
        return [replace(block, search=search) for block in blocks]

    def _probe_spectra(self) -> list[Array]:
        index = SpectrumIndex.of(self.gallery)
        if self.probe_range.probes is not None:
            return [self.backend.spectra(self.probe_range.probes, index.basis)]
        return [
            index.index(segment, self.backend).read("spectra", rows)[rows]
            for segment, rows in self.probe_range.stored_rows(self.gallery)
        ]

    def _sift(self, searching: Array, advance: Callable[[int], None]) -> Candidates:
        gallery, probe_range = self.gallery, self.probe_range
        first_stop = probe_range.start if probe_range.probes is None else NO_STOP
        probes = ProbeSpectra(self._probe_spectra(), searching, first_stop)
        pairs_per_row = probe_range.pairs(gallery) / min(gallery.end, first_stop + len(probes))
        sifting, share = self.method.sifting(gallery, self.goal), pairs_per_row / self.method.rounds
        blocks = self._blocks()
        return self.backend.sift(probes, blocks, sifting, lambda rows: advance(int(rows * share)))

    def _sifted_work(self, sifted: Array) -> Counter[str]:
        """The task's pairs, and the products that its `sifted` probes take on average."""
        first, last = map(self.gallery.segment, (self.segments[0], self.segments[-1]))
        enrolled = self.probe_range.probes is None
        stops = self.probe_range.numbers if enrolled else np.full(len(sifted), NO_STOP)
        met = stops.clip(first.first, last.first + len(last)) - first.first
        products = int((met[sifted] * self.method.products_per_pair).astype(np.int64).sum())
        bits = SIGN_BITS * products
        return Counter(pairs=int(met.sum()), bucket_products=products, bit_comparisons=bits)

    def _search(self, rows: Array, queue: Search) -> Outcome:
        """With the probes of these `rows` in the range."""
        task = (self.gallery, self.backend, self.goal, self.method)
        return queue_batch(*task, self.probe_range.only(rows), self.segments, queue)()

    def _scored(self, pairs: Array, finishing: Array) -> Iterator[Outcome]:
        """Score the candidates of the probes that are `finishing`."""
        size = _finished_together(self.gallery, self.backend.capacity)
        for rows in (finishing[chunk] for chunk in chunks(len(finishing), size)):
            probe, number = pairs[:, slice(*np.searchsorted(pairs[0], [rows[0], rows[-1] + 1]))]
            listed = np.searchsorted(rows, probe), number
            yield self._search(rows, partial(self.method.queue_candidates, *listed))

    def _by_cascade(self, rows: Array) -> Iterator[Outcome]:
        for chunk in chunks(len(rows), batch_size(self.gallery)):
            yield self._search(rows[chunk], self.method.queue)

    def run(self, advance: Callable[[int], None]) -> Outcome:
        valid_bits = self.probe_range.valid_bits(self.gallery)
        left = self.method.unsifted(valid_bits, self.gallery.geometry)
        searching = (valid_bits > 0) & ~left
        pairs, overfull = self._sift(searching, advance)
        searching[overfull], left[overfull] = False, True
        work = self._sifted_work(searching)
        work["overfull_probes"] = len(overfull)

        with_candidates = pairs[0, np.diff(pairs[0], prepend=-1) > 0]
        finishing = np.flatnonzero(searching) if self.method.scans_heavy_rows else with_candidates
        tally, found = HitTally(), []
        for outcome in chain(self._scored(pairs, finishing), self._by_cascade(left.nonzero()[0])):
            found.append(tally.counted(outcome.hits))
            work.update(outcome.work)
        return Outcome(Hits.join(found), work)


def search_task(
    gallery: Gallery,
    backend: Backend,
    goal: Goal,
    method: Method,
    probe_range: ProbeRange,
    segments: Sequence[int],
    advance: Callable[[int], None] = lambda pairs: None,
) -> Outcome:
    """As `search_segments`, for any method. A sieve tells `advance` of its rounds, as pairs."""
    if isinstance(method, Sieve) and method.sifts:
        return _SiftedTask(gallery, backend, goal, method, probe_range, segments).run(advance)
    return search_segments(gallery, backend, goal, method, probe_range, segments)
