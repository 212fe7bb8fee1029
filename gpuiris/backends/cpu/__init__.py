"""The `cpu` backend: Numba kernels on vector registers, spread over threads."""

import math
import threading
from collections.abc import Callable

import numpy as np

from gpuiris.backends.cpu import bound, exact, forest, sifting, slicing
from gpuiris.backends.cpu.batch import CpuBatch
from gpuiris.backends.cpu.roots import (
    MOST_BITS,
    TILE,
    score_each,
    score_tiles,
    tile_shape,
    transpose_tile,
)
from gpuiris.backends.cpu.sketching import Sketcher
from gpuiris.backends.cpu.spectra import fill_spectra
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, aligned, frozen
from gpuiris.backends.protocol import (
    FULL_WEIGHT,
    Capacity,
    Descent,
    FilterShape,
    Request,
)
from gpuiris.backends.sketches import Sketches, SketchShape
from gpuiris.backends.spectra import DIMENSIONS, Basis
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring, key_fractions
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel, thread_chunks, usable_cores

# With fewer probes or rows than these, scoring every pair costs less than slicing a tile.
MIN_SLICED_PROBES, MIN_SLICED_ROWS = 3, 100
MIN_TILED_NODES = 128  # fewer do not repay laying out the roots
MAX_TILE_POSITIONS = 1 << 18
TERM_BYTES = 1 << 27


def _hits_in_parallel(work: Callable[[slice], Hits], parts: list[slice]) -> Hits:
    tally = HitTally()
    return Hits.join(parallel(lambda part: tally.counted(work(part)), parts))


def _flat(packed: Array) -> Array:
    flat: Array = frozen(packed).reshape(len(packed), packed.shape[1] * packed.shape[2])
    return flat


class CpuBackend:
    name = "cpu"
    sift = staticmethod(sifting.sift)

    def __init__(self) -> None:
        self.description = f"Numba, {usable_cores()} threads, {8 * BYTES}-bit vectors"
        self.details = self.description
        self.capacity = Capacity(bits_per_second=3e12 * usable_cores())
        self._scratch = threading.local()

    def _reused(self, name: str, shape: tuple[int, ...]) -> Array:
        """This thread's uint32 scratch. Fresh memory would cost more to clear than to fill."""
        size = math.prod(shape)
        if len(getattr(self._scratch, name, ())) <= size:
            setattr(self._scratch, name, np.empty(size + size // 8 + 1, np.uint32))
        words: Array = getattr(self._scratch, name)[:size].reshape(shape)
        return words

    def _tile_jobs(self, probes: int, rows: int, most: int) -> list[tuple[slice, slice]]:
        """Slices of probes and runs of at most `most` tiles, enough to occupy every thread."""
        runs = thread_chunks(-(-rows // LANES), most=most)
        parts = -(-2 * usable_cores() // max(1, len(runs))) if usable_cores() > 1 else 1
        return [
            (chunk, run) for chunk in chunks(probes, max(32, -(-probes // parts))) for run in runs
        ]

    def prepare(self, request: Request) -> CpuBatch:
        return CpuBatch(self, request)

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        def work(chunk: slice) -> Hits:
            return exact.score_listed(probes, gallery, pairs[:, chunk], scoring, min_keys)

        return _hits_in_parallel(work, thread_chunks(pairs.shape[1], 256, 1 << 16))

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> Hits:
        count = rows.stop - rows.start
        if count == 0:
            return Hits.join([])
        layout, found = bound.TileLayout.of(scoring), []
        size = max(1, TERM_BYTES // (24 * scoring.geometry.bits))
        sliced = layout.positions <= MAX_TILE_POSITIONS
        few_rows = MIN_SLICED_PROBES <= count <= min(size, len(probes) // 2)
        if (
            sliced
            and few_rows
            and len(probes) >= MIN_SLICED_ROWS
            and min_keys.min() == min_keys.max() > NO_MIN_KEY
        ):
            # With one min key, probes and rows can swap. Slicing the larger set is cheaper.
            few, everyone = gallery[rows], slice(0, len(probes))
            candidates = self._bound(few, probes, everyone, scoring, min_keys[:count], layout)
            pairs = slicing.candidate_pairs(candidates)[::-1]
            pairs = pairs[:, np.argsort(pairs[0], kind="stable")]
            return self.score_pairs(probes, few, pairs, scoring, min_keys).offset(0, rows.start)
        tally = HitTally()
        for batch in chunks(len(probes), size):
            chunk, chunk_min_keys = probes[batch], min_keys[batch]
            enough = len(chunk) >= MIN_SLICED_PROBES and count >= MIN_SLICED_ROWS
            if sliced and enough and chunk_min_keys.max() > NO_MIN_KEY:
                candidates = self._bound(chunk, gallery, rows, scoring, chunk_min_keys, layout)
                hits = self._score_candidates(
                    chunk, gallery[rows], candidates, scoring, chunk_min_keys
                )
            else:
                hits = self._score_all(chunk, gallery[rows], scoring, chunk_min_keys)
            found.append(tally.counted(hits).offset(batch.start, rows.start))
        return Hits.join(found)

    def _score_all(
        self, probes: Templates, gallery: Templates, scoring: Scoring, min_keys: Array
    ) -> Hits:
        def work(chunk: slice) -> Hits:
            listed = np.array(np.divmod(np.arange(chunk.start, chunk.stop), len(gallery)))
            return exact.score_listed(probes, gallery, listed, scoring, min_keys)

        return _hits_in_parallel(work, thread_chunks(len(probes) * len(gallery), 256, 1 << 16))

    def _score_candidates(
        self,
        probes: Templates,
        gallery: Templates,
        candidates: Array,
        scoring: Scoring,
        min_keys: Array,
    ) -> Hits:
        def work(chunk: slice) -> Hits:
            listed = slicing.candidate_pairs(candidates[chunk])
            listed[0] += chunk.start
            return exact.score_listed(probes, gallery, listed, scoring, min_keys)

        return _hits_in_parallel(work, thread_chunks(len(probes), most=32))

    def _bound(
        self,
        probes: Templates,
        gallery: Templates,
        rows: slice,
        scoring: Scoring,
        min_keys: Array,
        layout: bound.TileLayout,
    ) -> Array:
        geometry, shifts = scoring.geometry, scoring.shifts
        terms = self._reused("bound", (len(probes), 3, 2 * geometry.bits + slicing.BLOCK))
        ends = np.zeros((len(probes), 3, -(-geometry.rows // layout.band_rows) + 1), np.int64)
        steady_masks = np.empty((len(probes), -(-geometry.code_bytes // BYTES) * BYTES), np.uint8)

        def list_terms(chunk: slice) -> None:
            bound.list_terms(
                frozen(probes.codes[chunk]),
                frozen(probes.masks[chunk]),
                geometry.columns,
                shifts,
                layout.band_rows,
                terms[chunk],
                ends[chunk],
                steady_masks[chunk],
                exact.new_scratch(geometry.code_bytes, len(shifts)),
            )

        parallel(list_terms, thread_chunks(len(probes), 8))
        fractions = key_fractions(min_keys)
        codes, masks = _flat(gallery.codes[rows]), _flat(gallery.masks[rows])
        probe_valid, valid = frozen(probes.valid_bits), frozen(gallery.valid_bits[rows])
        candidates = np.zeros((len(probes), -(-len(codes) // 64)), np.int64)

        def bound_tiles(job: tuple[slice, slice]) -> None:
            chunk, run = job
            planes, squares = slicing.new_planes(2 * layout.positions), slicing.new_squares()
            numbers = slicing.new_planes((bound.GROUP * len(shifts) + 3) * bound.NUMBER_PLANES)
            for tile in range(run.start, run.stop):
                lanes = slice(tile * LANES, (tile + 1) * LANES)
                bound.bound_tile(
                    terms[chunk],
                    ends[chunk],
                    steady_masks[chunk],
                    probe_valid[chunk],
                    fractions[chunk],
                    codes[lanes],
                    masks[lanes],
                    valid[lanes],
                    layout.plane_offsets,
                    (geometry.rows, geometry.columns, scoring.max_shift),
                    scoring.normalised,
                    planes,
                    numbers,
                    squares,
                    candidates[chunk],
                    tile * WORDS,
                )

        parallel(bound_tiles, self._tile_jobs(len(probes), len(codes), 8))
        return candidates

    def sketch(
        self, templates: Templates, shape: SketchShape, shifts: Array, query: bool
    ) -> Sketches:
        sketcher = Sketcher.of(shape, shifts, query)
        sketches = sketcher.empty(len(templates))

        def work(chunk: slice) -> None:
            for whole, part in zip(sketches, sketcher(templates[chunk])[0], strict=True):
                whole[chunk] = part

        parallel(work, thread_chunks(len(templates), 64, 4096))
        return sketches

    def spectra(self, templates: Templates, basis: Basis) -> Array:
        spectra = np.empty((len(templates), DIMENSIONS), np.int8)
        parallel(
            lambda chunk: fill_spectra(templates[chunk], basis, spectra[chunk]),
            thread_chunks(len(templates), 64, 4096),
        )
        return spectra

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        nodes: Array = aligned((len(templates), len(shifts), *shape.node_shape), np.uint32)
        settings = (
            np.array(shape.bands),
            shape.height,
            shape.width,
            shape.extremes,
            frozen(shifts, np.int64),
        )

        def work(chunk: slice) -> None:
            bits = frozen(templates.codes[chunk]), frozen(templates.masks[chunk])
            forest.transform(*bits, templates.columns, *settings, nodes[chunk])

        parallel(work, thread_chunks(len(templates), 16))
        return nodes

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        trees, shifts = len(weights), probes.shape[1]
        selected, runs = np.empty((3, len(probes), count), np.int32), chunks(trees, TILE)
        tiled = probes.shape[0] * shifts >= MIN_TILED_NODES and probes[:, :, -1].max() <= MOST_BITS
        searched_roots = frozen(roots[:trees])
        if tiled:
            tiles = aligned((len(runs), *tile_shape(roots)), np.uint8)
            parallel(
                lambda at: transpose_tile(searched_roots[runs[at]], tiles[at]), range(len(runs))
            )

        def work(chunk: slice) -> None:
            nodes = frozen(probes[chunk]).reshape(-1, *roots.shape[1:])
            scores = aligned((len(runs), len(nodes), TILE), np.int32)
            score_tiles(nodes, tiles, scores) if tiled else score_each(
                nodes, searched_roots, scores
            )
            scores = scores.reshape(len(runs), -1, shifts, TILE)
            best = scores.max(axis=2).swapaxes(0, 1).reshape(scores.shape[1], -1)[:, :trees]
            keys = np.arange(trees) - (best * weights.astype(np.int64) // FULL_WEIGHT << 32)
            keys.partition(count - 1)
            chosen = np.sort(keys[:, :count] & 0xFFFFFFFF)
            by_shift = scores[chosen // TILE, np.arange(len(best))[:, None], :, chosen % TILE]
            selected[:, chunk] = chosen, by_shift.argmax(axis=2), by_shift.max(axis=2)

        parallel(work, thread_chunks(len(probes), most=64))
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        starts, numbers = frozen(selected, np.int32).reshape(3, -1), tuple(map(int, rule))
        ends = np.empty((4, starts.shape[1]), np.int32)

        def work(trees: slice) -> None:
            forest.descend(
                frozen(probes), frozen(nodes), starts, (trees.start, trees.stop), numbers, ends
            )

        if ends.size:
            parallel(work, thread_chunks(len(nodes), 256 * len(nodes) // starts.shape[1] + 1))
        return ends.reshape(4, *selected.shape[1:])
