"""From templates to Bloom filters, and from filters to trees."""

from dataclasses import dataclass

import numpy as np

from gpuiris.backends.protocol import FULL_WEIGHT, Backend, FilterShape
from gpuiris.core.templates import Array, Geometry, Templates, chunks

UNSHIFTED = np.zeros(1, np.int64)


def union(one: Array, other: Array) -> Array:
    merged: Array = one | other
    merged[..., -1, :] = np.bitwise_count(merged[..., :-1, :]).sum(axis=-2, dtype=np.uint32)
    return merged


def similarities(backend: Backend, probes: Array, nodes: Array) -> Array:
    """Of every probe to every node."""
    found: Array = backend.select_roots(probes, nodes, unweighted(len(nodes)), len(nodes))[2]
    return found


def unweighted(trees: int) -> Array:
    return np.full(trees, FULL_WEIGHT, np.int32)


def root_weights(backend: Backend, impostors: Array, roots: Array) -> Array:
    """Weights, from a half to two, under which `impostors` find all roots equally similar.

    A root of heavily masked records has a low similarity to every probe. Without a weight, even
    the mates of its records would never select it.
    """
    seen = similarities(backend, impostors, roots) + 1.0
    usual = np.median(seen / np.median(seen, axis=1, keepdims=True), axis=0)
    shares = np.clip(np.median(usual) / usual, 0.5, 2) / 2
    weights: Array = (FULL_WEIGHT * shares).astype(np.int32)
    return weights


def _voted(templates: Templates) -> Templates:
    """Each bit becomes the majority of its 3 x 3 patch. The top and bottom rows count twice."""
    codes = np.empty_like(templates.codes)
    for chunk in chunks(len(templates), templates.geometry.chunk_rows):
        bits = templates[chunk].unpack()[0].view(np.uint8)
        along = np.pad(
            bits + np.roll(bits, 1, -1) + np.roll(bits, -1, -1), ((0, 0), (1, 1), (0, 0)), "edge"
        )
        codes[chunk] = np.packbits(along[:, :-2] + along[:, 1:-1] + along[:, 2:] > 4, axis=-1)
    return Templates(codes, templates.masks, templates.columns)


@dataclass(frozen=True)
class Transform:
    """`height` and `width` are the thesis's H and W; `bands` are spread evenly over the rows.

    `extremes` keeps columns of all zeros or all ones, and `masks` leaves masked columns out.
    `reorder` = k takes every k-th row first, which groups each of k interleaved filter responses.
    `vote` then takes a majority over 3 x 3 bits.
    """

    height: int
    width: int
    bands: int
    extremes: int = 0
    masks: int = 1
    reorder: int = 1
    vote: int = 0

    def shape(self, geometry: Geometry) -> FilterShape:
        firsts = np.linspace(0, geometry.rows - self.height, self.bands).round().astype(int)
        return FilterShape(
            geometry, self.height, self.width, tuple(firsts.tolist()), bool(self.extremes)
        )

    def filters(self, templates: Templates, backend: Backend, shifts: Array = UNSHIFTED) -> Array:
        """Nodes (N, shifts, *node_shape)."""
        shape = self.shape(templates.geometry)
        return backend.bloom_filters(self.arranged(templates), shape, shifts)

    def arranged(self, templates: Templates) -> Templates:
        """The bits that the filters are made from: by default, `templates` itself."""
        if self.masks and self.reorder == 1 and not self.vote:
            return templates
        codes, masks, columns = templates.codes, templates.masks, templates.columns
        if not self.masks:  # a removed record stays empty
            masks = (templates.valid_bits > 0)[:, None, None] * np.full_like(masks, 0xFF)
        if self.reorder > 1:
            order = np.argsort(np.arange(codes.shape[1]) % self.reorder, kind="stable")
            codes, masks = codes[:, order], masks[:, order]
        arranged = Templates(codes, masks, columns)
        return _voted(arranged) if self.vote else arranged

    def mean_size(self, sample: Templates, backend: Backend) -> float:
        """Set bits in a filter."""
        filters = self.shape(sample.geometry).filters
        return float(self.filters(sample, backend)[:, 0, -1].sum() / max(1, len(sample) * filters))


def empty_forest(size: int, leaves: int, shape: FilterShape) -> dict[str, Array]:
    """Room for `size` templates, as the `roots` and `nodes` that a backend takes."""
    trees = -(-size // leaves)
    return {
        "roots": np.zeros((trees, *shape.node_shape), np.uint32),
        "nodes": np.zeros((trees, 2 * leaves - 2, *shape.node_shape), np.uint32),
    }


def insert(forest: dict[str, Array], first: int, filters: Array) -> None:
    """Make `filters` the leaves from number `first` on, and renew only the nodes above them."""
    nodes, width = forest["nodes"], forest["nodes"].shape[1] // 2 + 1
    indexes = np.arange(first, first + len(filters))
    while width > 1:
        nodes[indexes // width, width - 2 + indexes % width] = filters
        indexes = np.unique(indexes // 2)
        trees, left = 2 * indexes // width, width - 2 + 2 * indexes % width
        filters, width = union(nodes[trees, left], nodes[trees, left + 1]), width // 2
    forest["roots"][indexes] = filters
