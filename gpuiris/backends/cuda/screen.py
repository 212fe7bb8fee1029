"""The screen: the product lists survivors, stage two confirms a few, and those are scored."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block, Index, Part
from gpuiris.backends.cuda.device import THREADS, WARP, Device, Long, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS, Claim, DeviceTemplates, template_bytes
from gpuiris.backends.cuda.probes import DeviceProbes
from gpuiris.backends.cuda.routes import SCREEN
from gpuiris.backends.cuda.steps import QueuedSteps, Results, Step
from gpuiris.backends.protocol import Found, Queued
from gpuiris.backends.sketches import STEP_BITS, WIDE_STEP_BITS, Screen, SketchShape, Stage
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.core.threads import parallel

CANDIDATE_WIDTH = 3
BLOCKS_PER_PART = 8  # that confirm the survivors of one block of the product


def make_sketches(
    device: Device,
    templates: DeviceTemplates,
    shape: SketchShape,
    shifts: Array,
    query: bool,
    spare_lines: int = 0,
) -> tuple[OnDevice, OnDevice, OnDevice]:
    """The fields of `Sketches`, with one line for each template and shift."""
    count, row_bytes = len(templates.codes), templates.codes.shape[2]
    lines, (rows, columns) = count * len(shifts), shape.positions
    bits = device.empty((lines + spare_lines, shape.bits // 8), np.uint8)
    ones, seen = device.empty(lines, np.int32), device.empty(lines, np.int32)
    device.launch(
        "sketch.sketch",
        lines,
        *(templates.codes, templates.masks, count, template_bytes(shape.geometry) // 2),
        *(shape.geometry.columns, device.constant(shifts, np.int32), len(shifts)),
        device.constant(np.stack([rows * row_bytes, columns], axis=1), np.uint32),
        *(shape.sampled // 32, shape.bits // 32, device.constant(shape.patterns(query), np.uint8)),
        *(bits, ones, seen),
    )
    return bits, ones, seen


class _BlockSketches(NamedTuple):
    narrow_tiles: OnDevice
    wide: OnDevice
    bias: OnDevice


class ScreenSearch:
    def __init__(self, probes: DeviceProbes, blocks: Sequence[Block], screen: Screen) -> None:
        self.probes, self.blocks, self.screen = probes, blocks, screen
        self.card, self.device, self.request = probes.card, probes.card.device, probes.request
        self.product = self.card.routes.product(SCREEN, screen.narrow.shape.bits // STEP_BITS)
        count, templates = len(self.request.probes), probes.templates
        lagged = self.device.empty(count, np.int32)
        arguments = (*probes.extended, templates.codes, templates.masks, count, screen.lag, lagged)
        self.device.launch("scores.lagged_agreement", WARP * count, *arguments)
        self.narrow = self._queries(
            screen.narrow, lagged, screen.usual_correlation, screen.least_valid_bits
        )
        self.wide = self._queries(screen.wide, lagged, 0, 0)
        self.groups = self.device.constant(screen.groups, np.int32)

    def _queries(
        self, stage: Stage, lagged: OnDevice, usual_correlation: int, least_valid_bits: int
    ) -> tuple[OnDevice, OnDevice]:
        """The queries and their cuts, followed by one spare tile. A step may start at any probe,
        and the product reads whole tiles, so it can read that far past the last query."""
        device, templates, shape = self.device, self.probes.templates, stage.shape
        bits, ones, seen = make_sketches(
            device, templates, shape, stage.shifts, True, self.product.lines
        )
        cuts = device.empty(len(bits), np.int32)
        device.launch(
            "sketch.make_cuts",
            len(cuts),
            *(ones, seen, templates.valid_bits, lagged, len(lagged), len(stage.shifts), len(cuts)),
            *(shape.geometry.bits, shape.sampled, device.constant(stage.table, np.int32)),
            *(usual_correlation, least_valid_bits, cuts),
        )
        return bits, cuts

    def _sketches(self, block: Block) -> _BlockSketches:
        device, narrow_bytes = self.device, self.screen.narrow.shape.bits // 8

        def read(job: tuple[Part, Index]) -> list[Array]:
            part, index = job
            return [index.read(name)[: len(part)] for name in ("narrow", "wide", "bias")]

        def load() -> _BlockSketches:
            # Reading checks the stored checksums, which the threads can share.
            arrays = parallel(read, [(part, block.index_of(part)) for part in block.parts])
            narrow, wide, bias = map(device.upload_joined, zip(*arrays, strict=True))
            shape = (-(-len(block) // TILE_ROWS), narrow_bytes // 16, TILE_ROWS, 16)
            tiles = device.empty(shape, np.uint8)
            device.launch("sketch.tile_rows", tiles.size // 16, narrow, len(block), shape[1], tiles)
            return _BlockSketches(tiles, wide, bias)

        size = len(block) * (narrow_bytes + self.screen.wide.shape.bits // 8 + 4)
        return self.card.memory.obtain(Claim.INDEX, block, size, load)

    def _steps(self) -> Iterator[Step]:
        """A step gives each of the card's processors one tile of queries."""
        stops, queries = self.request.stops, len(self.screen.narrow.shifts)
        probe_count = max(1, self.device.processors * self.product.lines // queries)
        for block in self.blocks:
            first_probe = int(np.searchsorted(stops, block.first, "right"))
            for probes in chunks(len(stops), probe_count, first_probe):
                yield Step(
                    block,
                    probes,
                    slice(0, min(len(block), int(stops[probes.stop - 1]) - block.first)),
                )

    def _launch(self, step: Step, results: Results, again: bool) -> None:
        sketches, survivors, screen = self._sketches(step.block), self.card.survivors, self.screen
        queries = len(screen.narrow.shifts)
        narrow, cuts = (array[step.probes.start * queries :] for array in self.narrow)
        with self.device.queued(self, sketches):
            tiles = sketches.narrow_tiles[step.tiles]
            self.product.screen(
                self.device, narrow, cuts, step.probe_count * queries, tiles, survivors
            )
            self.device.launch(
                "sketch.confirm",
                BLOCKS_PER_PART * survivors.parts * THREADS,
                *survivors,
                *(step.probes.start, step.probe_count, step.rows.start, step.row_count),
                *(self.groups, queries, int(np.diff(screen.groups).max())),
                *(
                    *self.wide,
                    screen.wide.shape.bits // WIDE_STEP_BITS,
                    sketches.wide,
                    sketches.bias,
                ),
                *(self.probes.stops, Long(step.block.first), *results),
            )

    def queue(self) -> Queued:
        steps, count = list(self._steps()), len(self.request.probes)
        pairs = sum(step.probe_count * step.row_count for step in steps)
        most = pairs * len(self.screen.narrow.shifts)
        capacity = max(1, min(most, self.card.entry_capacity(CANDIDATE_WIDTH)))
        expected = 1024 + (200 if self.request.top else 8) * count
        queued = QueuedSteps(self.device, steps, self._launch, CANDIDATE_WIDTH, capacity, expected)
        scored, width = np.zeros(count, np.int64), self.blocks[-1].stop

        def score(candidates: Array) -> Hits:
            # A pair is listed once for each group of shifts in which it passed.
            keys = np.sort(candidates[0] * width + candidates[1])
            pairs = np.array(np.divmod(keys[np.diff(keys, prepend=-1) > 0], width))
            scored[:] += np.bincount(pairs[0], minlength=count)
            return self.probes.score(self.blocks, pairs)

        return lambda: Found(HitTally().joined(map(score, queued.collect())), scored)
