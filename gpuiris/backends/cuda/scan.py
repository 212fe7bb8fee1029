"""Exhaustive search: a product lists the pairs that may reach their min key, and those are scored.

The product is `exact`, at every shift; or `bound`, on groups of neighbouring shifts, where a sample
shows that to prune well enough.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cuda.device import THREADS, WARP, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS, Claim, DeviceTemplates, row_words
from gpuiris.backends.cuda.probes import DeviceProbes, MinKeys
from gpuiris.backends.cuda.routes import BOUND, EXACT, POPC, SLICE_BITS
from gpuiris.backends.cuda.steps import Results, Step
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import chunks

EVERY_SHIFT = 0  # in place of a group's size: the `exact` product
GROUPS = (1, 2, 3, 4)
MAX_EXACT_BITS = (1 << 16) - 1
UNLISTED_PAIRS = 1 << 14  # a scan of up to this many pairs scores them all, with no product
SAMPLED_FROM = 1 << 26  # pairs; a smaller scan does not repay choosing a bound
SAMPLE_PROBES, SAMPLE_ROWS = 512, 4096
# Scoring a survivor at one shift takes about as long as multiplying this many planes of one pair.
SURVIVOR_PLANES, POPC_SURVIVOR_PLANES = 400, 10
BLOCKS_PER_PART = 8  # that score the survivors of one block of the product


class Scan:
    def __init__(self, probes: DeviceProbes, blocks: Sequence[Block]) -> None:
        self.probes, self.blocks, self.card, self.request = (
            probes,
            blocks,
            probes.card,
            probes.request,
        )
        self.device, self.geometry = self.card.device, probes.geometry
        self.words = self.geometry.rows * row_words(self.geometry)
        self.plane_chunks = -(-32 * self.words // SLICE_BITS) * (SLICE_BITS // 128)
        self.row_bytes = 3 * 16 * self.plane_chunks
        self.keys = MinKeys(probes)
        # The first rows give each probe a K-th best. Until then, every pair would be listed.
        self.seed_rows = -(-(self.request.top or 0) // TILE_ROWS) * TILE_ROWS

    def queue(self, group: int | None = None) -> Callable[[], Hits]:
        """`group` forces a product, even on a small scan: `bound` on groups of so many shifts, or
        `exact` for `EVERY_SHIFT`."""
        pairs = len(self.request.probes) * sum(map(len, self.blocks))
        wants_all = (
            not self.request.top and self.request.min_keys.max(initial=NO_MIN_KEY) == NO_MIN_KEY
        )
        unlisted = group is None and (pairs <= UNLISTED_PAIRS or wants_all)
        chosen = self._best_group(pairs) if group is None else group

        def launch(step: Step, results: Results, again: bool) -> None:
            rows = self.card.memory.templates(step.block, self.geometry)
            scorer = (*self.probes.scorer(rows, step.block.first, self.keys), *results)
            if unlisted or (step.block is self.blocks[0] and step.rows.stop <= self.seed_rows):
                ranges = (step.probes.start, step.probe_count, step.rows.start, step.row_count)
                with self.device.queued(self, rows):
                    threads = WARP * step.probe_count * step.row_count
                    self.device.launch("scores.score_all", threads, *scorer, *ranges)
                    self.keys.raise_for(step)
                return
            survivors, planes = self.card.survivors, self._resident_planes(step.block, rows)
            self.card.routes.product(BOUND if chosen else EXACT)  # checked before it is queued
            with self.device.queued(self, rows, planes):
                self._list_survivors(step, rows, planes, chosen)
                ranges = (step.probes.start, max(chosen, 1), step.rows.start, step.row_count)
                threads = BLOCKS_PER_PART * survivors.parts * THREADS
                self.device.launch("scores.score_survivors", threads, *scorer, *survivors, *ranges)
                self.keys.raise_for(step)

        return self.probes.queue_hits(list(self._steps(chosen)), launch, self.keys)

    def _query_count(self, group: int) -> int:
        return 2 * self.request.scoring.max_shift // max(group, 1) + 1

    def _steps(self, group: int) -> Iterator[Step]:
        stops, pass_bytes = self.request.stops, self.card.pass_bytes
        probe_count = max(1, pass_bytes // (self._query_count(group) * self.row_bytes))
        row_count = max(1, pass_bytes // (self.row_bytes * TILE_ROWS)) * TILE_ROWS
        searched = 0
        for block in self.blocks:
            start = 0
            while start < len(block):
                # For the top K, each stretch is a few times as long as all before it.
                length = (
                    max(self.seed_rows, 3 * searched // TILE_ROWS * TILE_ROWS)
                    if self.seed_rows
                    else row_count
                )
                stop = min(len(block), start + min(length, row_count))
                first_probe = int(np.searchsorted(stops, block.first + start, "right"))
                for probes in chunks(len(stops), probe_count, first_probe):
                    last = min(stop, int(stops[probes.stop - 1]) - block.first)
                    yield Step(block, probes, slice(start, last))
                searched += stop - start
                start = stop

    def _make_planes(self, rows: DeviceTemplates) -> OnDevice:
        count = len(rows.codes)
        shape = (-(-count // TILE_ROWS), 3 * self.plane_chunks, TILE_ROWS, 16)
        planes = self.device.empty(shape, np.uint8)
        sizes = (count, self.words, self.plane_chunks)
        self.device.launch(
            "scores.make_planes", planes.size // 48, rows.codes, rows.masks, *sizes, planes
        )
        return planes

    def _resident_planes(self, block: Block, rows: DeviceTemplates) -> OnDevice | None:
        memory, size = self.card.memory, len(block) * self.row_bytes
        if not memory.would_hold(Claim.PLANES, block, size):
            return None
        return memory.obtain(Claim.PLANES, block, size, lambda: self._make_planes(rows))

    def _list_survivors(
        self, step: Step, rows: DeviceTemplates, planes: OnDevice | None, group: int
    ) -> None:
        device, product = self.device, self.card.routes.product(BOUND if group else EXACT)
        stretch = rows.rows(step.rows.start, step.rows.stop)
        row_tiles = self._make_planes(stretch) if planes is None else planes[step.tiles]
        tiles = -(-step.probe_count * self._query_count(group) // product.lines)
        queries = (
            device.empty((tiles, product.planes * self.plane_chunks, product.lines, 16), np.uint8),
            device.empty(tiles * product.lines, np.float32),
            device.empty(tiles * product.lines, np.int32),
        )
        device.launch(
            "scores.make_queries",
            tiles * self.plane_chunks * product.lines,
            *self.probes.extended,
            self.keys.values,
            self.probes.templates.valid_bits,
            *(step.probes.start, step.probe_count, max(group, 1)),
            *(product.lines, product.planes, self.plane_chunks),
            *queries,
        )
        normalised = self.request.scoring.normalised
        product.scan(
            device, queries, row_tiles, stretch.valid_bits, normalised, self.card.survivors
        )

    def _best_group(self, pairs: int) -> int:
        """The size of group that is cheapest on a sample. Larger groups need fewer products, but
        leave more pairs to score."""
        request = self.request
        plain = EVERY_SHIFT if self.geometry.bits <= MAX_EXACT_BITS else 1
        if request.top or pairs < SAMPLED_FROM or not self.blocks[0].lasting:
            return plain
        # The bound does not prune for heavy masks, so those get a choice of their own.
        heavy = bool(np.median(request.probes.valid_bits) < self.geometry.bits / 2)
        key = (self.blocks[0].search, request.scoring, int(request.min_keys.min()), heavy)
        if key not in self.card.bounds:
            self.card.bounds[key] = self._sampled_group(plain)
        return self.card.bounds[key]

    def _sampled_group(self, plain: int) -> int:
        block, survivors = self.blocks[0], self.card.survivors
        most = max(1, self.card.pass_bytes // (self._query_count(1) * self.row_bytes))
        probes = slice(0, min(len(self.request.probes), SAMPLE_PROBES, most))
        step = Step(block, probes, slice(0, min(len(block), SAMPLE_ROWS)))
        rows, counts = self.card.memory.templates(block, self.geometry), {}
        popc = self.card.routes.route(BOUND) == POPC
        with self.device.queued(self, rows):
            for group in GROUPS:
                self._list_survivors(step, rows, None, group)
                counts[group] = self.device.start_download(survivors.counts)
        self.device.wait(self.device.queue_end)
        costs = {EVERY_SHIFT: 3.0 * self._query_count(1)} if plain == EVERY_SHIFT else {}
        for group, listed in counts.items():
            per_pair = listed.sum(dtype=np.int64) / (step.probe_count * step.row_count)
            trying = per_pair * (group + 1) * (POPC_SURVIVOR_PLANES if popc else SURVIVOR_PLANES)
            costs[group] = 2 * self._query_count(group) + trying
        return min(costs, key=costs.__getitem__)
