"""The `numpy` backend: the short, plain statement of each primitive."""

from collections.abc import Callable, Sequence

import numpy as np

from gpuiris.backends import reference_sieve
from gpuiris.backends.blocks import Block
from gpuiris.backends.host import HostBatch
from gpuiris.backends.protocol import (
    FULL_WEIGHT,
    SIMILARITY_SCALE,
    UNKNOWN_SIMILARITY,
    Capacity,
    Descent,
    FilterShape,
    Found,
    Queued,
    Request,
)
from gpuiris.backends.sketches import Screen, Sketches, SketchShape, lagged_agreement
from gpuiris.core.limits import HitTally
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks, count_bits

CHUNK_BITS = 1 << 24


def _signs(codes: Array, masks: Array) -> Array:
    """Packed bits as rows of +1, -1 and 0 where masked. Sums of up to 2^24 are exact in float32."""
    valid = np.unpackbits(masks).reshape(len(masks), -1)
    ones = np.unpackbits(codes).reshape(valid.shape) & valid
    return np.array(2 * ones.view(np.int8) - valid.view(np.int8), np.float32)


def _best(
    pairs: Array, scoring: Scoring, min_keys: Array, counts: Callable[[int], tuple[Array, Array]]
) -> Hits:
    """The pairs that reach their min key, given their differing and valid bits at any shift."""
    differing, valid = np.array([counts(int(shift)) for shift in scoring.shifts]).swapaxes(0, 1)
    rank_keys = scoring.rank_key(differing, valid)
    first_best = rank_keys.argmax(axis=0), np.arange(pairs.shape[1])
    hits = Hits.of(*pairs, differing[first_best], valid[first_best], scoring.shifts[first_best[0]])
    return hits[rank_keys[first_best] >= min_keys[hits.probe]]


def similarity(a: Array, b: Array) -> Array:
    common = np.bitwise_count(a[..., :-1, :] & b[..., :-1, :]).sum(axis=-2, dtype=np.float32)
    sizes = np.maximum(a[..., -1, :] + b[..., -1, :], 1).astype(np.float32)
    total: Array = (common * np.float32(SIMILARITY_SCALE) / sizes).astype(np.int64).sum(-1)
    return total


def count_common(queries: Array, rows: Array) -> Array:
    """popcount(query & row) for all pairs of packed bits, as float32."""
    left, right = (np.unpackbits(bits, axis=-1).astype(np.float32) for bits in (queries, rows))
    counts: Array = left @ right.T
    return counts


class NumpyBatch(HostBatch):
    def screen(self, blocks: Sequence[Block], screen: Screen) -> Queued:
        listed = [np.empty((2, 0), np.int64)]
        for chunk in chunks(len(self.request.probes), 128):
            for block in blocks:
                probe, number = self._passing(self.request.probes[chunk], block, screen)
                pairs = np.array([probe + chunk.start, number])
                listed.append(pairs[:, pairs[1] < self.request.stops[pairs[0]]])
        pairs = np.unique(np.concatenate(listed, axis=1), axis=1)
        scored = np.bincount(pairs[0], minlength=len(self.request.probes))
        return lambda: Found(self.score(blocks, pairs), scored)

    def _passing(self, probes: Templates, block: Block, screen: Screen) -> Array:
        """(2, count): the probes and record numbers that pass, with repeats."""
        narrow, wide = (
            self.backend.sketch(probes, stage.shape, stage.shifts, query=True)
            for stage in (screen.narrow, screen.wide)
        )
        lagged = lagged_agreement(probes, screen.lag)
        narrow_cuts = screen.narrow_cuts(narrow, probes.valid_bits, lagged)
        wide_cuts = screen.wide.cuts(wide, probes.valid_bits)
        passed = [np.empty((2, 0), np.int64)]
        for part in block.parts:
            index = block.index_of(part)
            narrow_rows, wide_rows, bias = map(index.read, ("narrow", "wide", "bias"))
            for rows in chunks(len(part), 4096):
                counts = count_common(narrow.bits, narrow_rows[rows])
                for group in range(len(screen.narrow.shifts)):
                    probe, row = np.nonzero(counts[:, group] >= narrow_cuts[:, group, None])
                    row = row + rows.start
                    for shift in range(*screen.groups[group : group + 2]):
                        common = count_bits(wide.bits[probe, shift] & wide_rows[row])
                        confirmed = common + bias[row] >= wide_cuts[probe, shift]
                        passed.append(np.array([probe, row + part.first])[:, confirmed])
        return np.concatenate(passed, axis=1)


class NumpyBackend:
    name = "numpy"
    description = details = f"NumPy {np.__version__}, the reference"
    capacity = Capacity(bits_per_second=1e10)
    spectra, sift = staticmethod(reference_sieve.spectra), staticmethod(reference_sieve.sift)

    def prepare(self, request: Request) -> NumpyBatch:
        return NumpyBatch(self, request)

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> Hits:
        size = min(1024, max(1, CHUNK_BITS // scoring.geometry.bits))
        return HitTally().joined(
            self._all_pairs(probes[chunk], gallery[others], scoring, min_keys[chunk]).offset(
                chunk.start, others.start
            )
            for chunk in chunks(len(probes), max(1, size // 8))
            for others in chunks(rows.stop, size, rows.start)
        )

    def _all_pairs(
        self, probes: Templates, gallery: Templates, scoring: Scoring, min_keys: Array
    ) -> Hits:
        gallery_signs = _signs(gallery.codes, gallery.masks).T
        gallery_masks = np.abs(gallery_signs)

        def counts(shift: int) -> tuple[Array, Array]:
            rotated = probes.rotated(shift)
            probe_signs = _signs(rotated.codes, rotated.masks)
            m, n = probe_signs @ gallery_signs, np.abs(probe_signs) @ gallery_masks
            return ((n - m) / 2).astype(np.int32).ravel(), n.astype(np.int32).ravel()

        return _best(
            np.indices((len(probes), len(gallery))).reshape(2, -1), scoring, min_keys, counts
        )

    def score_pairs(
        self, probes: Templates, gallery: Templates, pairs: Array, scoring: Scoring, min_keys: Array
    ) -> Hits:
        def score(listed: Array) -> Hits:
            distinct, probe_of_pair = np.unique(listed[0], return_inverse=True)
            listed_probes, listed_rows = probes[distinct], gallery[listed[1]]

            def counts(shift: int) -> tuple[Array, Array]:
                rotated = listed_probes.rotated(shift)[probe_of_pair]
                valid = rotated.masks & listed_rows.masks
                return count_bits((rotated.codes ^ listed_rows.codes) & valid), count_bits(valid)

            return _best(listed, scoring, min_keys, counts)

        pair_chunks = chunks(pairs.shape[1], scoring.geometry.chunk_rows)
        return HitTally().joined(score(pairs[:, chunk]) for chunk in pair_chunks)

    def sketch(
        self, templates: Templates, shape: SketchShape, shifts: Array, query: bool
    ) -> Sketches:
        (rows, columns), (fill, inverted) = shape.positions, shape.patterns(query)
        columns = (columns - shifts[:, None]) % templates.columns
        codes, masks = np.zeros((2, len(templates), len(shifts), shape.bits // 8), np.uint8)
        for chunk in chunks(len(templates), max(1, shape.geometry.chunk_rows // 8)):
            for sampled, bits in zip((codes, masks), templates[chunk].unpack(), strict=True):
                packed = np.packbits(bits[:, rows, columns], axis=-1, bitorder="little")
                sampled[chunk, :, : shape.sampled // 8] = packed
        sketches = (codes & masks | fill & ~masks) ^ inverted
        ones = np.bitwise_count(sketches[..., : shape.sampled // 8]).sum(axis=-1, dtype=np.int32)
        return Sketches(sketches, ones, np.bitwise_count(masks).sum(axis=-1, dtype=np.int32))

    def bloom_filters(self, templates: Templates, shape: FilterShape, shifts: Array) -> Array:
        nodes = np.zeros((len(templates), len(shifts), *shape.node_shape), np.uint32)
        band_rows = np.add.outer(shape.bands, np.arange(shape.height))
        digits = (1 << np.arange(shape.height, dtype=np.uint32))[:, None]
        for chunk in chunks(len(templates), shape.geometry.chunk_rows):
            codes, masks = templates[chunk].unpack()
            values = (codes[:, band_rows] * digits).sum(axis=2, dtype=np.uint32)
            usable = 2 * masks[:, band_rows].sum(axis=2) >= shape.height
            if not shape.extremes:
                usable &= (values != 0) & (values != digits.sum())
            template, band, column = np.nonzero(usable)
            value = values[usable]
            for index, shift in enumerate(shifts):
                block = (column + shift) % shape.geometry.columns // shape.width
                where = (template + chunk.start, index, value // 32, band * shape.blocks + block)
                np.bitwise_or.at(nodes, where, 1 << value % 32)
        nodes[:, :, -1] = np.bitwise_count(nodes[:, :, :-1]).sum(axis=2)
        return nodes

    def select_roots(self, probes: Array, roots: Array, weights: Array, count: int) -> Array:
        selected = np.empty((3, len(probes), count), np.int32)
        for row, probe in enumerate(probes):
            by_shift = np.array([similarity(shifted, roots[: len(weights)]) for shifted in probe])
            weighted = by_shift.max(axis=0) * weights // FULL_WEIGHT
            best = np.sort(np.argsort(-weighted, kind="stable")[:count])
            selected[:, row] = best, by_shift[:, best].argmax(0), by_shift[:, best].max(0)
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        leaves = nodes.shape[1] // 2 + 1
        ends = np.zeros((4, *selected.shape[1:]), np.int32)
        ends[0], ends[1] = 1, selected[2]
        for row, (probe, trees, shift_indexes) in enumerate(
            zip(probes, *selected[:2], strict=True)
        ):
            node, current, compared, gain = ends[:, row]
            for _ in range(leaves.bit_length() - 1):
                active = np.flatnonzero((node > 0) & (current < rule.enough) & (gain < rule.leap))
                left, right = (
                    similarity(
                        probe[shift_indexes[active]],
                        nodes[trees[active], 2 * node[active] - 2 + child],
                    )
                    for child in (0, 1)
                )
                before, known = current[active], current[active] != UNKNOWN_SIMILARITY
                go_right = np.where(known & rule.quick, left < before, right > left)
                compared[active] += 2 - (known & rule.quick & ~go_right)
                current[active] = np.where(go_right, right, left)
                gain[active] = np.maximum(gain[active], known * (current[active] - before))
                node[active] = (2 * node[active] + go_right) * ~(
                    (current[active] < before) & rule.ordered
                )
        return ends
