"""A forest of Bloom filter trees, after Drozdowski (2016), with exact rescoring.

Consecutive records are the leaves of a tree, and each inner node is the union of its children.
A probe picks the most similar roots, descends each of those trees to one leaf, and is scored
against the leaves that it reaches.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.protocol import Backend, FilterShape
from gpuiris.errors import InputError
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, Options, Query
from gpuiris.scores import Hits
from gpuiris.templates import Array, Geometry, Templates, spans

MIN_TREES = 16  # descended in each segment, however small
MAX_FILL = 0.48  # of a root's bits; fuller roots no longer tell the trees apart
MAX_FILTERS = 1 << 14  # keeps a similarity within 31 bits
MAX_FOREST_BYTES = 9 << 30  # for one segment
UNSHIFTED = np.zeros(1, np.int64)


def _union(nodes: Array, axis: int) -> Array:
    merged: Array = np.bitwise_or.reduce(nodes, axis=axis)
    merged[..., -1, :] = np.bitwise_count(merged[..., :-1, :]).sum(axis=-2, dtype=np.uint32)
    return merged


@dataclass(frozen=True)
class Bloom(Method):
    """`height` and `width` are the thesis's H and W. `share` of the trees are descended."""

    name = "bloom"
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "height": (1, 14),
        "width": (1, 4096),
        "bands": (1, 1 << 14),
        "leaves": (2, 1024),
        "share": (0.0, 1.0),
    }

    height: int
    width: int
    bands: int
    leaves: int
    share: float

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        geometry = gallery.geometry
        height = int(options.get("height", min(8, geometry.rows)))
        width = int(options.get("width", max(16, -(-geometry.columns // 1024))))
        blocks = -(-geometry.columns // width)
        bands = int(
            options.get("bands", max(1, min(geometry.rows // height, MAX_FILTERS // blocks)))
        )
        leaves = int(options.get("leaves", 0))
        if height > geometry.rows or bands * blocks > MAX_FILTERS or leaves & (leaves - 1):
            raise InputError(
                f"bloom needs a height of at most {geometry.rows}, the templates' rows; at most "
                f"{MAX_FILTERS} filters; and a power of two for leaves."
            )
        share = options.get("share", 0.03)
        shape = cls(height, width, bands, leaves, share).shape(geometry)
        size = 8 * math.prod(shape.node_shape) * len(gallery.segment(0))
        if size > MAX_FOREST_BYTES:
            raise InputError(
                f"These filters would take {size >> 30} GiB for one segment. "
                "Choose a smaller height or a larger width."
            )
        return cls(height, width, bands, leaves or _most_leaves(gallery, backend, shape), share)

    def shape(self, geometry: Geometry) -> FilterShape:
        firsts = np.linspace(0, geometry.rows - self.height, self.bands).round().astype(int)
        return FilterShape(geometry, self.height, self.width, tuple(firsts.tolist()))

    @property
    def index_settings(self) -> Any:
        return self.height, self.width, self.bands, self.leaves

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        shape, leaves = self.shape(templates.geometry), self.leaves
        trees, node = -(-len(templates) // leaves), shape.node_shape
        roots = np.empty((trees, *node), np.uint32)
        nodes = np.empty((trees, 2 * leaves - 2, *node), np.uint32)
        for some in spans(trees, max(1, (1 << 21) // (math.prod(node) * leaves))):
            own = templates[some.start * leaves : some.stop * leaves]
            level = np.zeros((some.stop - some.start, leaves, *node), np.uint32)
            level.reshape(-1, 1, *node)[: len(own)] = backend.bloom_filters(own, shape, UNSHIFTED)
            while (width := level.shape[1]) > 1:
                nodes[some, width - 2 : 2 * width - 2] = level
                level = _union(level.reshape(len(level), -1, 2, *node), axis=2)
            roots[some] = level[:, 0]
        return {"roots": roots, "nodes": nodes}

    def prepare(self, query: Query) -> Array:
        # Filters absorb only turns that are small beside a block, so the probe is tried at enough
        # shifts to leave at most a third of one.
        scoring, step = query.goal.scoring, 2 * (self.width // 3) + 1
        shifts = step * scoring.shifts[: 2 * ((scoring.reach + step // 2) // step) + 1]
        shifts = np.clip(shifts, -scoring.reach, scoring.reach)
        return query.backend.bloom_filters(query.probes, self.shape(scoring.geometry), shifts)

    def search(self, query: Query, prepared: Array, segment: Segment, rows: int) -> Hits:
        backend, forest, leaves = query.backend, self.index(segment, query.backend), self.leaves
        trees = -(-rows // leaves)
        count = min(trees, max(MIN_TREES, math.ceil(self.share * trees), query.goal.top or 0))
        selected = backend.select_roots(prepared, forest.read("roots"), trees, count)
        nodes = forest.read("nodes", selected[0].ravel())
        reached = selected[0] * leaves + backend.descend(prepared, nodes, selected)
        compared = len(prepared) * (
            prepared.shape[1] * trees + 2 * count * (leaves.bit_length() - 1)
        )
        query.work["node_comparisons"] += compared
        query.work["bit_comparisons"] += compared * self.shape(query.goal.scoring.geometry).bits
        probes = np.nonzero(reached < rows)[0]
        hits = query.score(segment, probes, reached[reached < rows])

        # A descent yields one leaf, which hides any other mate in that tree, and a probe that is
        # itself enrolled descends to its own leaf. So all the leaves of such trees are scored.
        matched = hits[query.goal.matches(hits)]
        probes, opened = matched.probe, matched.gallery // leaves
        if query.enrolled_at is not None and query.enrolled_at < segment.first + rows:
            own = np.arange(len(prepared))
            probes = np.concatenate([probes, own])
            opened = np.concatenate([opened, (own + query.enrolled_at - segment.first) // leaves])
        others = (opened * leaves)[:, None] + np.arange(leaves)
        hits = Hits.join(
            [
                hits,
                query.score(segment, probes[np.nonzero(others < rows)[0]], others[others < rows]),
            ]
        )

        # Where most of the chosen trees hold a mate, the others may too.
        crowded = np.flatnonzero(2 * np.bincount(matched.probe, minlength=len(prepared)) > count)
        if len(crowded) and count < trees:
            hits = Hits.join([hits, query.scan(segment.templates(slice(rows)), rows, crowded)])
        return hits.distinct()


def _most_leaves(gallery: Gallery, backend: Backend, shape: FilterShape) -> int:
    """The largest tree whose root stays sparse. Only the first segment decides, so that an
    append does not change it."""
    segment = gallery.segment(0)
    rows = np.flatnonzero(segment.valid_bits)
    rows = rows[:: max(1, len(rows) // 64)][:64]
    sizes = backend.bloom_filters(segment.templates(rows)[rows], shape, UNSHIFTED)[:, 0, -1]
    fill = sizes.sum() / (max(len(rows), 1) * shape.bits)
    return max((n for n in (4, 8, 16, 32, 64) if 1 - (1 - fill) ** n <= MAX_FILL), default=2)
