"""The `numpy` backend: the short, plain statement of each primitive."""

from collections.abc import Callable

import numpy as np

from gpuiris.backends.protocol import (
    FULL_WEIGHT,
    SIMILARITY_SCALE,
    UNKNOWN_SIMILARITY,
    Descent,
    FilterShape,
    Patterns,
)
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


def _similarity(a: Array, b: Array) -> Array:
    common = np.bitwise_count(a[..., :-1, :] & b[..., :-1, :]).sum(axis=-2, dtype=np.float32)
    sizes = np.maximum(a[..., -1, :] + b[..., -1, :], 1).astype(np.float32)
    similarity: Array = (common * np.float32(SIMILARITY_SCALE) / sizes).astype(np.int64).sum(-1)
    return similarity


class NumpyBackend:
    name = "numpy"
    description = f"NumPy {np.__version__}, the reference"

    def scan(
        self, probes: Templates, gallery: Templates, rows: slice, scoring: Scoring, min_keys: Array
    ) -> Hits:
        size = min(1024, max(1, CHUNK_BITS // scoring.geometry.bits))
        return Hits.join(
            [
                self._all_pairs(probes[chunk], gallery[others], scoring, min_keys[chunk]).offset(
                    chunk.start, others.start
                )
                for chunk in chunks(len(probes), max(1, size // 8))
                for others in chunks(rows.stop, size, rows.start)
            ]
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
        return Hits.join([score(pairs[:, chunk]) for chunk in pair_chunks])

    def screen(self, patterns: Patterns, grid: Array, levels: Array, cuts: Array) -> Array:
        size = max(1, CHUNK_BITS // (8 * grid.shape[1]))
        found = [np.empty((3, 0), np.int64)]
        for chunk in chunks(len(patterns.codes), min(size, 1024)):
            stages = [
                _signs(patterns.codes[chunk], a[chunk]) for a in (patterns.first, patterns.second)
            ]
            for rows in chunks(len(levels), min(size, 8192)):
                theirs = _signs(grid[rows], np.full_like(grid[rows], 0xFF)).T
                counts = (
                    np.array([np.abs(own).sum(1, keepdims=True) - own @ theirs for own in stages])
                    / 2
                )
                pattern, row = np.nonzero((counts <= cuts[:, chunk][..., levels[rows]]).all(axis=0))
                found.append(
                    np.array([pattern + chunk.start, row + rows.start, counts[1, pattern, row]])
                )
        return np.concatenate(found, axis=1).astype(np.int32)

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
            similarity = np.array(
                [_similarity(shifted, roots[: len(weights)]) for shifted in probe]
            )
            weighted = similarity.max(axis=0) * weights // FULL_WEIGHT
            best = np.sort(np.argsort(-weighted, kind="stable")[:count])
            selected[:, row] = best, similarity[:, best].argmax(0), similarity[:, best].max(0)
        return selected

    def descend(self, probes: Array, nodes: Array, selected: Array, rule: Descent) -> Array:
        leaves = nodes.shape[1] // 2 + 1
        ends = np.zeros((4, *selected.shape[1:]), np.int32)
        ends[0], ends[1] = 1, selected[2]
        for row, (probe, trees, shift_indexes) in enumerate(
            zip(probes, *selected[:2], strict=True)
        ):
            node, similarity, compared, gain = ends[:, row]
            for _ in range(leaves.bit_length() - 1):
                active = np.flatnonzero(
                    (node > 0) & (similarity < rule.enough) & (gain < rule.leap)
                )
                left, right = (
                    _similarity(
                        probe[shift_indexes[active]],
                        nodes[trees[active], 2 * node[active] - 2 + child],
                    )
                    for child in (0, 1)
                )
                before, known = similarity[active], similarity[active] != UNKNOWN_SIMILARITY
                go_right = np.where(known & rule.quick, left < before, right > left)
                compared[active] += 2 - (known & rule.quick & ~go_right)
                similarity[active] = np.where(go_right, right, left)
                gain[active] = np.maximum(gain[active], known * (similarity[active] - before))
                node[active] = (2 * node[active] + go_right) * ~(
                    (similarity[active] < before) & rule.ordered
                )
        return ends
