"""The Bloom forest: filters, root pre-selection, descent and the leaves' scores, all queued."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block, Part
from gpuiris.backends.cuda.card import Card
from gpuiris.backends.cuda.device import WARP, Device, OnDevice
from gpuiris.backends.cuda.memory import Claim, DeviceTemplates, template_bytes
from gpuiris.backends.cuda.probes import DeviceProbes, MinKeys
from gpuiris.backends.cuda.routes import POPC, ROOTS, score_roots, tensor_filters
from gpuiris.backends.cuda.steps import Results, Step
from gpuiris.backends.protocol import Descent, FilterShape, ForestSearch, Found, Queued
from gpuiris.core.templates import Array, chunks


def make_filters(
    device: Device, templates: DeviceTemplates, shape: FilterShape, shifts: Array
) -> OnDevice:
    count, (node_rows, filters) = len(templates.codes), shape.node_shape
    nodes = device.zeros((count, len(shifts), node_rows, filters), np.uint32)
    device.launch(
        "forest.bloom_transform",
        count * len(shifts) * filters,
        *(templates.codes, templates.masks, count, template_bytes(shape.geometry) // 2),
        *(shape.geometry.columns, device.constant(shape.bands, np.int32), len(shape.bands)),
        *(shape.height, shape.width, int(shape.extremes)),
        *(device.constant(shifts, np.int32), len(shifts), node_rows - 1, filters, nodes),
    )
    return nodes


def roots_route(card: Card, node_rows: int, most_bits: int) -> str:
    return card.routes.route(ROOTS) if tensor_filters(node_rows, most_bits) else POPC


def select_roots(
    device: Device, route: str, probes: OnDevice, roots: OnDevice, weights: OnDevice, count: int
) -> OnDevice:
    """`Backend.select_roots`, among all of `roots`."""
    (probe_count, shifts), trees = probes.shape[:2], len(roots)
    scores = device.empty((probe_count * shifts, trees), np.int32)
    score_roots(device, route, probes, roots, scores)
    selected = device.empty((3, probe_count, count), np.int32)
    results = (device.empty((probe_count, trees), np.int32), selected[0], selected[1], selected[2])
    sizes = (probe_count, shifts, trees, count)
    device.launch("forest.select_roots", WARP * probe_count, scores, weights, *sizes, *results)
    return selected


def descend(
    device: Device, probes: OnDevice, nodes: OnDevice, selected: OnDevice, rule: Descent
) -> OnDevice:
    """`Backend.descend`."""
    (_, shifts, node_rows, filters), descents = probes.shape, selected.size // 3
    ends = device.empty((4, *selected.shape[1:]), np.int32)
    trees = (nodes, nodes.shape[1] // 2 + 1, node_rows - 1, filters)
    starts = (selected, selected.shape[2], descents)
    device.launch(
        "forest.descend", WARP * descents, probes, shifts, *trees, *starts, *map(int, rule), ends
    )
    return ends


class _ForestArrays(NamedTuple):
    roots: OnDevice
    nodes: OnDevice
    weights: OnDevice


class ForestsSearch:
    """Each part of a block has its own forest, so a step covers the first rows of one part."""

    def __init__(self, probes: DeviceProbes, blocks: Sequence[Block], search: ForestSearch) -> None:
        self.probes, self.blocks, self.search = probes, blocks, search
        self.card, self.device, self.request = probes.card, probes.card.device, probes.request
        templates = probes.templates
        if search.templates is not self.request.probes:
            templates = DeviceTemplates.upload(self.device, [search.templates])
        self.filters = make_filters(self.device, templates, search.shape, search.shifts)
        self.route = roots_route(self.card, search.shape.node_shape[0], search.shape.width)
        self.keys = MinKeys(probes)
        # Each probe's scored leaves and comparisons, in `work[0]`. A step that is run again after
        # an overflow counts in `work[1]`, which is never read, so that nothing is counted twice.
        self.work = self.device.zeros((2, len(self.request.probes), 2), np.int32)

    def _forest(self, block: Block, part: Part) -> _ForestArrays:
        def load() -> _ForestArrays:
            index = block.index_of(part)
            return _ForestArrays(
                *(self.device.upload(index.read(name)) for name in _ForestArrays._fields)
            )

        size = 8 * max(len(part), self.search.leaves) * math.prod(self.search.shape.node_shape)
        return self.card.memory.obtain(Claim.INDEX, block.only(part), size, load)

    def _steps(self) -> Iterator[Step]:
        shifts = len(self.search.shifts)
        for block in self.blocks:
            for part in block.parts:
                start = part.first - block.first
                for probes, rows in self.request.runs(part.first, len(part)):
                    trees = -(-rows // self.search.leaves)
                    probe_bytes = 4 * ((shifts + 1) * trees + 7 * self.search.descended(trees))
                    for chunk in chunks(
                        probes.stop, max(1, self.card.pass_bytes // probe_bytes), probes.start
                    ):
                        yield Step(block, chunk, slice(start, start + rows))

    def _launch(self, step: Step, results: Results, again: bool) -> None:
        block, search, device = step.block, self.search, self.device
        part = next(part for part in block.parts if part.first == block.first + step.rows.start)
        forest = self._forest(block, part)
        rows = self.card.memory.templates(block, self.probes.geometry)
        trees = -(-step.row_count // search.leaves)
        count, filters = search.descended(trees), self.filters[step.probes]
        descents = step.probe_count * count
        with device.queued(self, forest, rows):
            if search.compares_roots(trees):
                selected = select_roots(
                    device, self.route, filters, forest.roots[:trees], forest.weights, count
                )
            else:
                selected = device.empty((3, step.probe_count, trees), np.int32)
                device.launch("forest.select_all_trees", descents, descents, trees, selected)
            ends = descend(device, filters, forest.nodes, selected, search.rule)
            device.launch(
                "scores.score_leaves",
                WARP * descents,
                *self.probes.scorer(rows, block.first, self.keys),
                *(*results, selected, ends, descents, count, search.leaves),
                *(step.probes.start, step.rows.start, step.row_count, self.work[int(again)]),
            )
            self.keys.raise_for(step)

    def queue(self) -> Queued:
        steps = list(self._steps())
        compared = np.zeros(len(self.request.probes), np.int64)
        for step in steps:
            trees = -(-step.row_count // self.search.leaves)
            compared[step.probes] += (
                len(self.search.shifts) * trees * self.search.compares_roots(trees)
            )
        hits = self.probes.queue_hits(steps, self._launch, self.keys, whole_rows=True)
        with self.device.queued(self):
            work = self.device.start_download(self.work[0])
        end = self.device.queue_end

        def collect() -> Found:
            self.device.wait(end)
            return Found(hits(), work[:, 0].astype(np.int64), compared + work[:, 1])

        return collect
