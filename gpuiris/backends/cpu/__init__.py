"""The `cpu` backend: Numba kernels on vector registers, spread over threads."""

import math
import threading
import weakref
from collections.abc import Callable

import numpy as np

from gpuiris.backends.cpu import bound, exact, forest, screen, slicing
from gpuiris.backends.cpu.roots import (
    MOST_BITS,
    TILE,
    score_each,
    score_tiles,
    tile_shape,
    transpose_tile,
)
from gpuiris.backends.cpu.vectors import BYTES, LANES, WORDS, aligned, frozen, gather
from gpuiris.backends.protocol import (
    FULL_WEIGHT,
    LEVELS,
    MAX_CHOSEN_BITS,
    Descent,
    FilterShape,
    Patterns,
)
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import NO_MIN_KEY, Hits, Scoring, key_fractions
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel, thread_chunks, usable_cores

# With fewer probes or rows than these, scoring every pair costs less than slicing a tile.
MIN_SLICED_PROBES, MIN_SLICED_ROWS = 8, 100
MIN_TILED_NODES = 128  # fewer do not repay laying out the roots
MAX_TILE_POSITIONS = 1 << 18
TERM_BYTES = 1 << 27
RUN_BYTES = 1 << 21  # of grid codes that one call of the screen slices


def _hits_in_parallel(work: Callable[[slice], Hits], parts: list[slice]) -> Hits:
    tally = HitTally()
    return Hits.join(parallel(lambda part: tally.counted(work(part)), parts))


def _flat(packed: Array) -> Array:
    flat: Array = frozen(packed).reshape(len(packed), packed.shape[1] * packed.shape[2])
    return flat


class CpuBackend:
    name = "cpu"

    def __init__(self) -> None:
        self.description = f"Numba, {usable_cores()} threads, {8 * BYTES}-bit vectors"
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

    def _score(
        self,
        probes: Templates,
        gallery: Templates,
        listed: Array,
        scoring: Scoring,
        min_keys: Array,
    ) -> Hits:
        out = np.empty((5, listed.shape[1]), np.int32)
        kept = exact.score_pairs(
            *map(frozen, (probes.codes, probes.masks, gallery.codes, gallery.masks)),
            frozen(listed, np.int32),
            probes.columns,
            scoring.shifts,
            scoring.normalised,
            frozen(min_keys, np.int64),
            exact.new_scratch(scoring.geometry.code_bytes, len(scoring.shifts)),
            out,
        )
        return Hits.of(*out[:, :kept].copy())

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        def work(chunk: slice) -> Hits:
            return self._score(probes, gallery, pairs[:, chunk], scoring, min_keys)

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
            # With one min key the bound is symmetric, and cheapest with the larger set sliced.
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
            return self._score(probes, gallery, listed, scoring, min_keys)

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
            return self._score(probes, gallery, listed, scoring, min_keys)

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

    def _screen_terms(self, patterns: Patterns) -> tuple[Array, Array]:
        """The terms and their lists' starts, kept while the same patterns come again."""
        latest = getattr(self._scratch, "latest", None)
        if latest and latest[0]() is patterns:
            return latest[1], latest[2]
        words = [frozen(array).view(np.int64) for array in (patterns.codes, patterns.first)]
        couples = -(-len(patterns.codes) // 2)
        starts = np.zeros(3 * couples + 1, np.int64)

        def lists(chunk: slice) -> tuple[Array, ...]:
            own = (array[2 * chunk.start : 2 * chunk.stop] for array in words)
            return *own, starts[3 * chunk.start : 3 * chunk.stop + 1]

        parts = [lists(chunk) for chunk in thread_chunks(couples, 32)]
        parallel(lambda part: screen.count_terms(*part[:2], part[2][1:]), parts)
        self._scratch.latest = None
        terms = self._reused("screen", (starts.cumsum(out=starts)[-1],))
        parallel(lambda part: screen.list_terms(*part, terms), parts)
        self._scratch.latest = weakref.ref(patterns), terms, starts
        return terms, starts

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        size, (terms, starts) = grid.shape[1], self._screen_terms(patterns)
        own = (patterns.codes, patterns.second, np.minimum(cuts[0], MAX_CHOSEN_BITS), cuts[1])
        order, places = np.argsort(levels, kind="stable"), frozen(np.arange(8 * size) * BYTES)

        def work(job: tuple[slice, slice]) -> Array:
            couples, run = job
            chunk = slice(2 * couples.start, 2 * couples.stop)
            taken = order[run.start * LANES : run.stop * LANES]
            found = screen.screen_run(
                terms,
                starts[3 * couples.start : 3 * couples.stop + 1],
                *(frozen(array[chunk]) for array in own),
                frozen(gather(grid, taken)),
                levels[taken],
                places,
                slicing.new_planes((run.stop - run.start) * (8 * size + 2 + LEVELS)),
                slicing.new_planes(3 * slicing.COUNT_PLANES),
                slicing.new_squares(),
            )
            found[:, 0] += chunk.start
            found[:, 1] = taken[found[:, 1]]
            return found

        most = max(1, RUN_BYTES // (LANES * size))
        jobs = self._tile_jobs(len(starts) // 3, len(levels), most)
        return np.concatenate([np.empty((0, 3), np.int32), *parallel(work, jobs)]).T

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
        queries = selected[1] + probes.shape[1] * np.arange(len(probes))[:, None]
        # Taking the descents tree by tree reads each tree from memory once.
        order = np.argsort(selected[0].ravel())
        starts = np.stack([queries, selected[0], selected[2]], axis=-1).reshape(-1, 3)[order]
        ends, numbers = np.empty((len(order), 4), np.int32), tuple(map(int, rule))

        def work(chunk: slice) -> None:
            forest.descend(frozen(probes), frozen(nodes), starts[chunk], numbers, ends[chunk])

        parallel(work, thread_chunks(len(order), 256))
        ends[order] = ends.copy()
        return ends.T.reshape(4, *selected.shape[1:])
