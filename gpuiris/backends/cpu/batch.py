"""A batch on the CPU: how the screen is spread over the threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from gpuiris.backends.blocks import Block, Index, Part
from gpuiris.backends.cpu import exact, slicing
from gpuiris.backends.cpu import screen as kernels
from gpuiris.backends.cpu.sketching import Sketcher
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, aligned, frozen
from gpuiris.backends.host import HostBatch
from gpuiris.backends.protocol import Found, Queued
from gpuiris.backends.sketches import Screen, Stage
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.core.threads import parallel, usable_cores

GROUP_BITS = 1 << 19  # of narrow queries in one group, whose terms take about a byte for each
SLICED_TOGETHER = 16  # tiles
HELD_PAIRS = 1 << 12  # a job that finds more scores them itself, so that they do not pile up
JOBS_PER_THREAD = 16  # at least, so that the threads finish together


@dataclass(frozen=True)
class _Group:
    """A few probes' queries, whose terms stay in the L2 cache while the tiles pass."""

    probes: slice
    narrow: Array
    narrow_cuts: Array
    wide: Array
    wide_cuts: Array


@dataclass(frozen=True)
class _SlicedPart:
    part: Part
    index: Index
    rows: int
    tiles: Array
    wide: Array
    bias: Array


@lru_cache(maxsize=8)
def _sketcher(stage: Stage) -> Sketcher:
    return Sketcher.of(stage.shape, stage.shifts, query=True)


class CpuBatch(HostBatch):
    def screen(self, blocks: Sequence[Block], screen: Screen) -> Queued:
        groups, tally, found = self._groups(screen), HitTally(), []
        scored = np.zeros(len(self.request.probes), np.int64)
        screen_job = partial(self._screen_job, frozen(screen.groups, np.int64), tally)
        for block in blocks:
            parts = self._sliced(block, screen)
            # Each job takes a group of probes through a run of one part's tiles.
            tiles = sum(len(part.tiles) for part in parts)
            run = max(8, tiles * len(groups) // (JOBS_PER_THREAD * usable_cores()))
            jobs = [
                (group, part, tile_run)
                for part in parts
                for tile_run in chunks(len(part.tiles), run)
                for group in groups
            ]
            held = [np.empty((2, 0), np.int64)]
            for (group, _, _), result in zip(jobs, parallel(screen_job, jobs), strict=True):
                if isinstance(result, Found):
                    found.append(result.hits)
                    scored[group.probes] += result.scored
                elif result.size:
                    held.append(result)
            pairs = np.concatenate(held, axis=1)
            scored += np.bincount(pairs[0], minlength=len(scored))
            found.append(tally.counted(self.score([block], pairs)))
        return lambda: Found(Hits.join(found), scored)

    def _groups(self, screen: Screen) -> list[_Group]:
        probes = self.request.probes
        sketch_narrow, sketch_wide = _sketcher(screen.narrow), _sketcher(screen.wide)
        size = max(4, GROUP_BITS // (len(screen.narrow.shifts) * screen.narrow.shape.bits))
        valid_bits = probes.valid_bits

        def prepare(chunk: slice) -> list[_Group]:
            (narrow, lagged), wide = (
                sketch_narrow(probes[chunk], screen.lag),
                sketch_wide(probes[chunk])[0],
            )
            narrow_cuts = screen.narrow_cuts(narrow, valid_bits[chunk], lagged)
            wide_cuts = screen.wide.cuts(wide, valid_bits[chunk])
            arrays = (narrow.bits.view(np.int64), narrow_cuts, wide.bits, wide_cuts)
            return [
                _Group(
                    slice(chunk.start + group.start, chunk.start + group.stop),
                    *(array[group] for array in arrays),
                )
                for group in chunks(len(lagged), size)
            ]

        prepared = parallel(prepare, chunks(len(probes), size * -(-64 // size)))
        return [group for groups in prepared for group in groups]

    def _sliced(self, block: Block, screen: Screen) -> list[_SlicedPart]:
        bits, parts = screen.narrow.shape.bits, []
        for part in block.parts:
            if rows := int(self.request.rows_met(part.first, len(part)).max(initial=0)):
                tiles = aligned((-(-rows // LANES), bits + kernels.SPARE_PLANES, WORDS), np.int64)
                index = block.index_of(part)
                wide, bias = frozen(index.read("wide", slice(0))), frozen(index.read("bias"))
                parts.append(_SlicedPart(part, index, rows, tiles, wide, bias))
        plane_offsets = frozen(np.arange(bits) * BYTES)

        def slice_run(job: tuple[_SlicedPart, slice]) -> None:
            part, run = job
            rows = slice(run.start * LANES, min(run.stop * LANES, part.rows))
            part.index.read("wide", rows)  # reading verifies the checksums, here on all the threads
            sketches = frozen(part.index.read("narrow", rows)[rows])
            kernels.slice_sketches(sketches, plane_offsets, part.tiles[run], slicing.new_squares())

        parallel(
            slice_run, [(p, run) for p in parts for run in chunks(len(p.tiles), SLICED_TOGETHER)]
        )
        return parts

    def _screen_job(
        self, shift_groups: Array, tally: HitTally, job: tuple[_Group, _SlicedPart, slice]
    ) -> Array | Found:
        """The probes and record numbers that pass; or, if they are many, their hits."""
        (group, sliced, run), request = job, self.request
        rows = slice(run.start * LANES, min(run.stop * LANES, sliced.rows))
        first = sliced.part.first + rows.start
        pairs = kernels.screen_tiles(
            *(group.narrow, group.narrow_cuts, group.wide, group.wide_cuts, shift_groups),
            *(sliced.tiles[run], sliced.wide[rows], sliced.bias[rows]),
            np.minimum(request.stops[group.probes] - first, rows.stop - rows.start),
        )
        if pairs.shape[1] <= HELD_PAIRS:
            return pairs + np.array([[group.probes.start], [first]]) if pairs.size else pairs
        scored = np.bincount(pairs[0], minlength=len(group.wide))
        pairs += np.array([[group.probes.start], [rows.start]], np.int32)
        gallery = sliced.part.templates(pairs[1])
        hits = exact.score_listed(request.probes, gallery, pairs, request.scoring, request.min_keys)
        return Found(tally.counted(hits).offset(0, sliced.part.first), scored)
