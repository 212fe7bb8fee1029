"""The `cuda` backend: launches of the kernels. Only selected pairs leave the device."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuiris.backends.cuda.launch import ROW_ALIGNMENT, Device, OnDevice, padded_rows
from gpuiris.backends.cuda.pairs import Selection, mark
from gpuiris.backends.protocol import Descent, FilterShape, Patterns
from gpuiris.core.scores import Hits, Scoring, key_fractions
from gpuiris.core.templates import Array, Templates, chunks

WARP = 32
FULL = 0  # in place of a group size: count valid bits too, and use no bound


def _groups(scoring: Scoring, group: int) -> Array:
    """(count, 2): each group's first and last shift. `FULL` gives the shifts in their order."""
    if group == FULL:
        return np.stack([scoring.shifts] * 2, axis=1)
    firsts = np.arange(-scoring.max_shift, scoring.max_shift + 1, group)
    return np.stack([firsts, np.minimum(firsts + group - 1, scoring.max_shift)], axis=1)


class CudaBackend:
    name = "cuda"

    # Limits on one launch, which bound the working memory.
    pass_pairs = 1 << 30
    pass_bytes = 3 << 27
    list_pairs = 1 << 22

    sampled_from = 1 << 22  # pairs; a smaller scan does not repay choosing a bound

    def __init__(self, device: Device) -> None:
        self.device = device
        counting = "1-bit tensor cores" if device.tile.tensor else "__popc"
        self.description = f"{device.name}, sm_{device.architecture}, {counting}"
        self._patterns: dict[Any, tuple[OnDevice, OnDevice]] = {}
        self._bounds: weakref.WeakKeyDictionary[Templates, dict[Any, int]]
        self._bounds = weakref.WeakKeyDictionary()

    def _templates(self, templates: Templates, rows: slice = slice(None)) -> list[OnDevice]:
        return [self.device.resident(a, pad=True)[rows] for a in (templates.codes, templates.masks)]

    def _turn(self, probes: Templates, groups: Array) -> tuple[OnDevice, OnDevice]:
        device = self.device
        codes, masks = (device.upload(padded_rows(a)) for a in (probes.codes, probes.masks))
        shape = (len(codes) * len(groups), codes.shape[1])
        out = device.empty(shape, np.uint8), device.empty(shape, np.uint8)
        sizes = (len(codes), probes.geometry.rows, probes.columns, shape[1] // 4)
        ranges = device.upload(groups, np.int32), len(groups)
        device.launch("pairs.turn", shape[0] * shape[1], codes, masks, *sizes, *ranges, *out)
        return out

    def _turned(
        self, probes: Templates, chunk: slice, scoring: Scoring, group: int
    ) -> tuple[OnDevice, OnDevice]:
        """Patterns (probes * groups, bytes). The latest are kept, since the same probes come
        again with each segment."""
        key, kept = (weakref.ref(probes), chunk.start, chunk.stop, scoring, group), self._patterns
        for gone in [old for old in kept if old[0]() is None]:
            del kept[gone]
        patterns = kept.pop(key, None) or self._turn(probes[chunk], _groups(scoring, group))
        kept[key] = patterns
        while len(kept) > 1 and sum(codes.nbytes for codes, _ in kept.values()) > self.pass_bytes:
            del kept[next(iter(kept))]
        return patterns

    def _scorer(
        self,
        probes: Templates,
        chunk: slice,
        theirs: list[OnDevice],
        scoring: Scoring,
        min_keys: Array,
    ) -> Selection:
        upload, shifts = self.device.upload, scoring.shifts
        own, words = self._turned(probes, chunk, scoring, FULL), theirs[0].shape[1] // 4
        rule = upload(shifts, np.int32), len(shifts), scoring.normalised
        arguments = (*own, *theirs, words, *rule, upload(min_keys[chunk], np.int64))
        return Selection(self.device, "pairs.score_pairs", WARP, 5, arguments, self.list_pairs)

    def _passes(self, probes: int, rows: int, scoring: Scoring) -> list[slice]:
        turned_bytes = 2 * len(scoring.shifts) * (scoring.geometry.code_bytes + ROW_ALIGNMENT)
        return chunks(probes, max(1, min(self.pass_pairs // rows, self.pass_bytes // turned_bytes)))

    def _survivors(
        self,
        probes: Templates,
        chunk: slice,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        min_keys: Array,
        group: int,
    ) -> OnDevice:
        """The pairs that may reach their min key, by the bound on `group` shifts at once."""
        device, owners = self.device, chunk.stop - chunk.start
        own, theirs = self._turned(probes, chunk, scoring, group), self._templates(gallery, rows)
        fractions = device.upload(key_fractions(min_keys[chunk]), np.float32)
        test = (len(own[0]) // owners, fractions, scoring.normalised)
        if group == FULL:
            return mark(device, "full", own, theirs, owners, *test)
        valid = device.upload(probes.valid_bits[chunk]), device.resident(gallery.valid_bits)[rows]
        return mark(device, "bound", own, theirs, owners, *test, *valid)

    def _best_group(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> int:
        """The cheapest bound on a sample: a larger group counts less but leaves more to score."""
        count, shifts = rows.stop - rows.start, len(scoring.shifts)
        if len(probes) * count < self.sampled_from:
            return FULL
        # One sample serves a batch for all segments, or until its min_keys have risen.
        known, key = self._bounds.setdefault(probes, {}), (scoring, f"{np.median(min_keys):.1e}")
        if key in known:
            return known[key]
        chunk = self._passes(min(len(probes), 64), 1024, scoring)[0]
        sample = slice(rows.start, rows.start + min(count, 1024))
        # Costs of one shift of one pair, from instruction counts: bound, full, and listed.
        bound, full, listed = (2, 3, 100) if self.device.tile.tensor else (1, 2, 3)
        costs = {FULL: float(full * shifts)}
        for group in (1, 2, 3, 4):
            marks = self._survivors(probes, chunk, gallery, sample, scoring, min_keys, group).get()
            share = np.bitwise_count(marks).sum() / (chunk.stop * (sample.stop - sample.start))
            costs[group] = bound * -(-shifts // group) + share * listed * shifts
        known[key] = min(costs, key=costs.__getitem__)
        return known[key]

    def scan(
        self,
        probes: Templates,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        min_keys: Array,
        group: int | None = None,
    ) -> Hits:
        if not len(probes) or rows.start == rows.stop:
            return Hits.join([])
        if group is None:
            group = self._best_group(probes, gallery, rows, scoring, min_keys)
        found = []
        for chunk in self._passes(len(probes), rows.stop - rows.start, scoring):
            marks = self._survivors(probes, chunk, gallery, rows, scoring, min_keys, group)
            scorer = self._scorer(probes, chunk, self._templates(gallery, rows), scoring, min_keys)
            found.append(Hits.of(*scorer.of_marks(marks)).offset(chunk.start, rows.start))
        return Hits.join(found)

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        if not pairs.size:
            return Hits.join([])
        # Where the pairs name only a small part of either side, only that part is sent.
        (own_places, places), own, rows = pairs, None, None
        if 4 * pairs.shape[1] < len(probes):
            own, own_places = np.unique(own_places, return_inverse=True)
            probes, min_keys = probes[own], min_keys[own]
        if 4 * pairs.shape[1] < len(gallery) and not self.device.holds(gallery.codes):
            rows, places = np.unique(places, return_inverse=True)
            gallery = gallery[rows]
        theirs, found = self._templates(gallery), []
        for chunk in self._passes(len(probes), 1, scoring):
            within = (own_places >= chunk.start) & (own_places < chunk.stop)
            if within.any():
                listed = np.stack([own_places[within] - chunk.start, places[within]], axis=1)
                kept = self._scorer(probes, chunk, theirs, scoring, min_keys).of_pairs(listed)
                found.append(Hits.of(*kept).offset(chunk.start, 0))
        return Hits.join(found).renumbered(own, rows)

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        found, rows, device = [np.empty((3, 0), np.int32)], len(levels), self.device
        if not rows or not cuts.size:
            return found[0]
        batch = (patterns.codes, patterns.first, patterns.second, cuts)
        codes, first, second, limits = (device.resident(array, always=True) for array in batch)
        theirs, own_levels, words = device.resident(grid), device.upload(levels), grid.shape[1] // 4
        for chunk in chunks(len(codes), max(1, self.pass_pairs // rows)):
            own, test = (codes[chunk], first[chunk]), (limits[0][chunk], own_levels)
            marks = mark(device, "screen", own, [theirs[:rows]], len(own[0]), *test)
            arguments = (codes[chunk], second[chunk], theirs, words, limits[1][chunk], own_levels)
            stage = Selection(device, "pairs.second_stage", 4, 3, arguments, self.list_pairs)
            found.append(stage.of_marks(marks))
            found[-1][0] += chunk.start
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
        for chunk in self._node_passes(nodes, 0):
            codes, masks = upload(templates.codes[chunk]), upload(templates.masks[chunk])
            out = self.device.zeros(nodes[chunk].shape, np.uint32)
            sizes = (len(codes), shape.geometry.code_bytes, templates.columns)
            threads = len(codes) * len(shifts) * filters
            self.device.launch(
                "forest.bloom_transform", threads, codes, masks, *sizes, *layout, out
            )
            nodes[chunk] = out.get()
        return nodes

    def _node_passes(self, nodes: Array, trees: int) -> Iterator[slice]:
        each = 4 * nodes.shape[1] * max(trees, nodes.shape[2] * nodes.shape[3])
        yield from chunks(len(nodes), max(1, self.pass_bytes // each))

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        trees, weighed = len(weights), self.device.upload(weights, np.int32)
        selected = np.empty((3, len(probes), count), np.int32)
        launch, empty = self.device.launch, self.device.empty
        _, shifts, rows, filters = probes.shape
        for chunk in self._node_passes(probes, trees):
            size = chunk.stop - chunk.start
            scores, out = empty((size, shifts, trees), np.int32), empty((3, size, count), np.int32)
            own = self.device.resident(probes, always=True)[chunk]
            theirs = self.device.resident(roots)
            threads = -(-size * shifts // 4) * -(-trees // 4) * WARP
            arguments = (own, size * shifts, theirs, trees, rows - 1, filters, scores)
            launch("forest.score_roots", threads, *arguments)
            results = (empty((size, trees), np.int32), out[0], out[1], out[2])
            sizes = (size, shifts, trees, count)
            launch("forest.select_roots", size * WARP, scores, weighed, *sizes, *results)
            selected[:, chunk] = out.get()
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        (_, shifts, rows, filters), count = probes.shape, selected[0].size
        ends = self.device.empty((4, *selected.shape[1:]), np.int32)
        own = self.device.resident(probes, always=True), shifts
        trees = (self.device.resident(nodes), nodes.shape[1] // 2 + 1, rows - 1, filters)
        starts = (self.device.upload(selected, np.int32), selected.shape[2], count)
        self.device.launch("forest.descend", count * WARP, *own, *trees, *starts, *rule, ends)
        return np.asarray(ends.get())
