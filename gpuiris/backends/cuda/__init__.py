"""The `cuda` backend: launches of the kernels. Only selected pairs leave the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuiris.backends.cuda.launch import (
    FILTER_SHARED_BYTES,
    FILTER_TILE,
    THREADS,
    Device,
    OnDevice,
)
from gpuiris.backends.protocol import Descent, FilterShape, Patterns
from gpuiris.scores import Hits, Scoring, lowered
from gpuiris.templates import Array, Templates, spans

WARP = 32
FULL = 0  # in place of a group size: count valid bits too, and use no bound


class CudaBackend:
    name = "cuda"

    # Limits on one launch, which bound the working memory.
    pass_pairs = 1 << 27
    pass_bytes = 1 << 29
    list_pairs = 1 << 22
    first_capacity = 1 << 18

    sampled_from = 1 << 22  # pairs; a smaller scan does not repay choosing a bound

    def __init__(self, device: Device) -> None:
        self.device, self._cupy = device, device.cupy
        counting = "1-bit tensor cores" if device.tensor else "__popc"
        self.description = f"{device.name}, sm_{device.architecture}, {counting}"

    def _templates(self, templates: Templates) -> tuple[OnDevice, OnDevice]:
        resident = self.device.resident
        return resident(templates.codes, pad=True), resident(templates.masks, pad=True)

    def _turned(self, probes: Templates, some: slice, groups: Array) -> tuple[OnDevice, OnDevice]:
        """Patterns (probes * groups, bytes), for `groups` (count, 2) of first and last shifts."""
        codes, masks = (bits[some] for bits in self._templates(probes))
        shape = (len(codes) * len(groups), codes.shape[1])
        out = self._cupy.empty(shape, np.uint8), self._cupy.empty(shape, np.uint8)
        sizes = (len(codes), probes.geometry.rows, probes.columns, shape[1] // 4)
        ranges = self.device.upload(groups, np.int32), len(groups)
        self.device.launch("pairs.turn", shape[0] * shape[1], codes, masks, *sizes, *ranges, *out)
        return out

    def _filter(self, kernel: str, own: Any, theirs: Any, owners: int, *test: Any) -> OnDevice:
        """The pairs (count, 2) of an owner of patterns and a row that pass `filter_<kernel>`."""
        patterns, (rows, size) = len(own[0]), theirs[0].shape
        marks = self._cupy.zeros((owners, -(-rows // 32)), np.uint32)
        threads = -(-patterns // FILTER_TILE) * -(-rows // FILTER_TILE) * THREADS
        arguments = (*own, patterns, *theirs, rows, size // 4, marks, *test)
        launch = self.device.launch
        launch(f"filter.filter_{kernel}", threads, *arguments, shared_bytes=FILTER_SHARED_BYTES)
        capacity = self.first_capacity
        while True:
            pairs, count = self._cupy.empty((capacity, 2), np.int32), self._cupy.zeros(1, np.int32)
            launch("pairs.list_marks", marks.size, marks, *marks.shape, pairs, capacity, count)
            found = int(count.get()[0])
            if found <= capacity:
                return pairs[:found]
            capacity = found

    def _selected(
        self, kernel: str, lanes: int, width: int, pairs: OnDevice, *arguments: Any
    ) -> Array:
        """The (width, count) results that a kernel keeps of `pairs`, `lanes` threads to each."""
        parts = [np.empty((0, width), np.int32)]
        for some in spans(len(pairs), self.list_pairs):
            size = some.stop - some.start
            out, count = self._cupy.empty((size, width), np.int32), self._cupy.zeros(1, np.int32)
            self.device.launch(kernel, size * lanes, *arguments, pairs[some], size, out, count)
            parts.append(out[: int(count.get()[0])].get())
        return np.concatenate(parts).T

    def _scored(
        self,
        probes: Templates,
        some: slice,
        theirs: Any,
        pairs: OnDevice,
        scoring: Scoring,
        bars: Array,
    ) -> Hits:
        if not len(pairs):
            return Hits.join([])
        shifts, upload = scoring.shifts, self.device.upload
        turned = self._turned(probes, some, np.stack([shifts, shifts], axis=1))
        rule = (
            upload(shifts, np.int32),
            len(shifts),
            scoring.normalised,
            upload(bars[some], np.int64),
        )
        arguments = (*turned, *theirs, theirs[0].shape[1] // 4, *rule)
        return Hits.of(*self._selected("pairs.score_pairs", WARP, 5, pairs, *arguments))

    def _passes(self, probes: int, rows: int, scoring: Scoring) -> list[slice]:
        turned_bytes = 2 * len(scoring.shifts) * (scoring.geometry.code_bytes + 32)
        return spans(probes, max(1, min(self.pass_pairs // rows, self.pass_bytes // turned_bytes)))

    def _survivors(
        self,
        probes: Templates,
        some: slice,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        bars: Array,
        group: int,
    ) -> OnDevice:
        """The pairs that may reach their bar, by the bound on `group` shifts at a time."""
        firsts = np.arange(-scoring.reach, scoring.reach + 1, max(group, 1))
        lasts = np.minimum(firsts + max(group, 1) - 1, scoring.reach)
        own = self._turned(probes, some, np.stack([firsts, lasts], axis=1))
        theirs = [bits[rows] for bits in self._templates(gallery)]
        test = [
            len(firsts),
            self.device.upload(lowered(bars[some]), np.float32),
            scoring.normalised,
        ]
        if group != FULL:
            test.append(self.device.resident(probes.valid_bits)[some])
            test.append(self.device.resident(gallery.valid_bits)[rows])
        kernel = "full" if group == FULL else "bound"
        return self._filter(kernel, own, theirs, some.stop - some.start, *test)

    def _best_group(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, bars: Array
    ) -> int:
        """The cheapest bound on a sample: a larger group counts less but leaves more to score."""
        count, shifts = rows.stop - rows.start, len(scoring.shifts)
        if len(probes) * count < self.sampled_from:
            return FULL
        some = self._passes(min(len(probes), 64), 1024, scoring)[0]
        sample = slice(rows.start, rows.start + min(count, 1024))
        # Costs of one shift of one pair, from instruction counts: bound, full, and listed.
        bound, full, listed = (2, 3, 100) if self.device.tensor else (1, 2, 3)
        costs = {FULL: float(full * shifts)}
        for group in (1, 2, 3, 4):
            left = len(self._survivors(probes, some, gallery, sample, scoring, bars, group))
            share = left / (some.stop * (sample.stop - sample.start))
            costs[group] = bound * -(-shifts // group) + share * listed * shifts
        return min(costs, key=costs.__getitem__)

    def scan(
        self,
        probes: Templates,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        bars: Array,
        group: int | None = None,
    ) -> Hits:
        if not len(probes) or rows.start == rows.stop:
            return Hits.join([])
        if group is None:
            group = self._best_group(probes, gallery, rows, scoring, bars)
        theirs = [bits[rows] for bits in self._templates(gallery)]
        found = []
        for some in self._passes(len(probes), rows.stop - rows.start, scoring):
            pairs = self._survivors(probes, some, gallery, rows, scoring, bars, group)
            hits = self._scored(probes, some, theirs, pairs, scoring, bars)
            found.append(hits.moved(some.start, rows.start))
        return Hits.join(found)

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, bars: Array
    ) -> Hits:
        if not pairs.size:
            return Hits.join([])
        # Send only the templates that the pairs name, unless that is much of the gallery.
        own, own_places = np.unique(pairs[0], return_inverse=True)
        probes, bars, rows, places = probes[own], bars[own], np.arange(len(gallery)), pairs[1]
        if not self.device.holds(gallery.codes) and 4 * pairs.shape[1] < len(gallery):
            rows, places = np.unique(pairs[1], return_inverse=True)
            gallery = gallery[rows]
        theirs, found = self._templates(gallery), []
        for some in self._passes(len(own), 1, scoring):
            within = (own_places >= some.start) & (own_places < some.stop)
            listed = np.stack([own_places[within] - some.start, places[within]], axis=1)
            hits = self._scored(
                probes, some, theirs, self.device.upload(listed, np.int32), scoring, bars
            )
            found.append(hits.renumbered(own[some], rows))
        return Hits.join(found)

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        found, rows = [np.empty((3, 0), np.int32)], len(levels)
        if not rows or not cuts.size:
            return found[0]
        codes, first, second, theirs = map(self.device.resident, (*vars(patterns).values(), grid))
        levels, cuts = self.device.upload(levels), self.device.upload(cuts, np.int32)
        for some in spans(len(codes), max(1, self.pass_pairs // rows)):
            own, test = (codes[some], first[some]), (cuts[0][some], levels)
            pairs = self._filter("screen", own, [theirs[:rows]], some.stop - some.start, *test)
            arguments = (
                codes[some],
                second[some],
                theirs,
                grid.shape[1] // 4,
                cuts[1][some],
                levels,
            )
            found.append(self._selected("pairs.second_stage", 4, 3, pairs, *arguments))
            found[-1][0] += some.start
        return np.concatenate(found, axis=1)

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        nodes = np.empty((len(templates), len(shifts), *shape.node_shape), np.uint32)
        upload, (rows, filters) = self.device.upload, shape.node_shape
        blocks = (
            upload(shape.bands, np.int32),
            len(shape.bands),
            shape.height,
            shape.width,
            shape.extremes,
        )
        layout = (*blocks, upload(shifts, np.int32), len(shifts), rows - 1, filters)
        for some in self._node_passes(nodes, 0):
            codes, masks = upload(templates.codes[some]), upload(templates.masks[some])
            out = self._cupy.zeros(nodes[some].shape, np.uint32)
            sizes = (len(codes), shape.geometry.code_bytes, templates.columns)
            threads = len(codes) * len(shifts) * filters
            self.device.launch(
                "forest.bloom_transform", threads, codes, masks, *sizes, *layout, out
            )
            nodes[some] = out.get()
        return nodes

    def _node_passes(self, nodes: Array, trees: int) -> Iterator[slice]:
        each = 4 * nodes.shape[1] * max(trees, nodes.shape[2] * nodes.shape[3])
        yield from spans(len(nodes), max(1, self.pass_bytes // each))

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        trees, weighed = len(weights), self.device.upload(weights, np.int32)
        selected = np.empty((3, len(probes), count), np.int32)
        launch, empty = self.device.launch, self._cupy.empty
        _, shifts, rows, filters = probes.shape
        for some in self._node_passes(probes, trees):
            size = some.stop - some.start
            scores, out = empty((size, shifts, trees), np.int32), empty((3, size, count), np.int32)
            own, theirs = self.device.resident(probes)[some], self.device.resident(roots)
            threads = -(-size * shifts // 4) * -(-trees // 4) * WARP
            arguments = (own, size * shifts, theirs, trees, rows - 1, filters, scores)
            launch("forest.score_roots", threads, *arguments)
            results = (empty((size, trees), np.int32), out[0], out[1], out[2])
            sizes = (size, shifts, trees, count)
            launch("forest.select_roots", size * WARP, scores, weighed, *sizes, *results)
            selected[:, some] = out.get()
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        (_, shifts, rows, filters), count = probes.shape, selected[0].size
        ends = self._cupy.empty((4, *selected.shape[1:]), np.int32)
        own = self.device.resident(probes), shifts
        trees = (self.device.resident(nodes), nodes.shape[1] // 2 + 1, rows - 1, filters)
        starts = (self.device.upload(selected, np.int32), selected.shape[2], count)
        self.device.launch("forest.descend", count * WARP, *own, *trees, *starts, *rule, ends)
        return np.asarray(ends.get())
