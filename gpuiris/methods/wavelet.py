"""The wavelet tree of Proenca and Neves (sections 3.1 and 3.2 of their chapter).

The Haar basis is orthonormal, so two reconstructions are as far apart as their coefficients. With
the coefficients ordered from coarse to fine, a level's reconstruction is a prefix of them.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpuiris.backends.blocks import Index
from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.methods.shortlist import (
    Shortlist,
    block_width,
    cluster,
    distances,
    features_of,
    stepped_shifts,
)

BRANCHES = range(2, 12)
SMALLEST_SPLIT = 64  # a node with fewer members has them as its leaves
LEAF_RUN = 2048  # leaves whose distances are taken together
SAMPLE = 256  # members from which the number of branches is chosen


def levels(geometry: Geometry) -> list[int]:
    """The coefficients in each level's reconstruction, from the root's down."""
    blocks = -(-geometry.columns // block_width(geometry))
    return [geometry.rows << level for level in range((blocks - 1).bit_length() + 1)]


def coefficients(signals: Array) -> Array:
    """Of (N, rows, columns), along the rows, with details under the universal threshold dropped."""
    import pywt

    count, rows, columns = signals.shape
    depth = (columns - 1).bit_length()
    padded = np.pad(signals.astype(np.float32), ((0, 0), (0, 0), (0, (1 << depth) - columns)))
    mean, *details = pywt.wavedec(padded, "haar", "periodization", depth)
    parts = [mean.reshape(count, -1)]
    if details:
        finest = details[-1].reshape(count, -1)
        sigma = finest.std(axis=1, ddof=finest.shape[1] > 1, keepdims=True)  # equation 2
        least = math.sqrt(2 * math.log(max(1, math.log2(padded[0].size)))) * sigma  # equation 1
        for detail in details[: len(levels(Geometry(rows, columns))) - 1]:
            flat = detail.reshape(count, -1)
            parts.append(np.where(np.abs(flat) >= least, flat, 0))
    return np.concatenate(parts, axis=1)


def features(templates: Templates) -> Array:
    return features_of(templates, coefficients)


def f_statistic(points: Array, labels: Array) -> float:
    """Equation 3: the variance between clusters over that within them."""
    from sklearn.metrics import calinski_harabasz_score

    # Copies of one template can fall into a single cluster, which explains nothing.
    return float(calinski_harabasz_score(points, labels)) if labels.any() else 0.0


def curvatures(values: Array) -> Array:
    """Equation 9 at each inner point of (k, values[k]), from a parabola through its neighbours."""
    slope, bend = (values[2:] - values[:-2]) / 2, (values[2:] + values[:-2]) / 2 - values[1:-1]
    signed: Array = 2 * bend / (1 + slope**2) ** 1.5
    return signed


def branches(points: Array) -> int:
    """Equation 10."""
    sample = points[:: -(-len(points) // SAMPLE)].astype(np.float64)
    explained = np.array([f_statistic(sample, cluster(sample, count)) for count in BRANCHES])
    return BRANCHES[1 + int(curvatures(explained).argmin())]


def weights(count: int, alpha: float) -> Array:
    """Equation 13 for each of `count` levels from the root's down, as multiples of the leaves'."""
    weight = np.array([1 + math.erf(-alpha * depth) for depth in range(count)]) / 2
    relative: Array = weight / weight[-1]
    return relative


@dataclass(frozen=True)
class Wavelet(Shortlist):
    """`residual` is the chapter's xi, in lengths of a signal; unrelated ones are 1.41 apart."""

    name = "wavelet"
    parameter, widest = "residual", 1000.0
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "residual": (0.0, widest),
        "alpha": (0.0, 0.15),
    }

    residual: float = 1.25
    alpha: float = 0.05

    @property
    def index_settings(self) -> Any:
        return ()

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """`nodes` has a row for each inner node: its depth, its range of child nodes, and its range
        of `leaves`, which are in the order `rows`. Node 0 holds everything."""
        points, sizes = features(templates), levels(templates.geometry)
        rows, nodes = np.arange(len(points)), [[-1, 0, 0, 0, len(points)]]
        centroids, radii, waiting = [np.zeros_like(points[0])], [0.0], deque([0])
        while waiting:
            node = nodes[waiting.popleft()]
            depth, first, last = node[0] + 1, node[3], node[4]
            if depth == len(sizes) - 1 or last - first < SMALLEST_SPLIT:
                continue
            members = points[rows[first:last], : sizes[depth]]
            labels = cluster(members, branches(members))
            rows[first:last] = rows[first:last][np.argsort(labels, kind="stable")]
            node[1:3] = len(nodes), len(nodes) + labels.max() + 1
            for label, size in enumerate(np.bincount(labels).tolist()):
                centroid = np.rint(members[labels == label].mean(axis=0)).astype(np.int16)
                centroids.append(np.pad(centroid, (0, sizes[-1] - len(centroid))))
                radii.append(float(distances(centroid[None], members[labels == label]).max()))
                waiting.append(len(nodes))
                nodes.append([depth, 0, 0, first, first + size])
                first += size
        tree = {"nodes": nodes, "centroids": centroids, "radii": radii}
        return {name: np.array(column) for name, column in tree.items()} | {
            "rows": rows,
            "leaves": points[rows],
        }

    def _residuals(self, queries: Array, sizes: list[int], index: Index) -> tuple[Array, Array]:
        """The residual (queries, nodes) at each node, a level at a time; and the coefficients
        that each query reads. A residual only falls, so a pruned subtree stays pruned."""
        nodes, centroids, radii = map(index.read, ("nodes", "centroids", "radii"))
        depths, children = nodes[:, 0], nodes[:, 2] - nodes[:, 1]
        parents = np.r_[0, np.arange(len(nodes)).repeat(children)]
        residuals = np.full((len(queries), len(nodes)), self.residual)
        for depth, weight in enumerate(weights(len(sizes), self.alpha)[: depths.max() + 1]):
            level, size = np.flatnonzero(depths == depth), sizes[depth]
            outside = distances(queries[:, :size], centroids[level, :size]) - radii[level]
            residuals[:, level] = residuals[:, parents[level]] - weight * outside.clip(
                0
            )  # equation 11
        below = np.where(
            children, children * np.take(sizes, depths + 1), (nodes[:, 4] - nodes[:, 3]) * sizes[-1]
        )
        return residuals, (residuals > 0) @ below  # equation 12

    def shortlist(self, probes: Templates, scoring: Scoring, index: Index) -> tuple[Array, Array]:
        nodes, rows, leaves = map(index.read, ("nodes", "rows", "leaves"))
        shifts = stepped_shifts(scoring, max(1, block_width(scoring.geometry) // 2))
        queries = features(Templates.join([probes.rotated(s) for s in shifts])).astype(np.float32)
        residuals, read = self._residuals(queries, levels(scoring.geometry), index)
        ends = np.flatnonzero(nodes[:, 1] == nodes[:, 2])
        ends = ends[np.argsort(nodes[ends, 3])]
        parents = ends.repeat(nodes[ends, 4] - nodes[ends, 3])
        listed = np.zeros((len(probes), len(rows)), bool)
        for run in chunks(len(rows), LEAF_RUN):
            # A leaf is a cluster of one, whose radius is zero.
            apart = distances(queries, leaves[run])
            query, leaf = np.divmod(np.flatnonzero(apart < self.residual + 1e-3), apart.shape[1])
            kept = apart[query, leaf] < residuals[query, parents[run][leaf]]
            listed[query[kept] % len(probes), rows[run][leaf[kept]]] = True
        return listed, 16 * read.reshape(len(shifts), -1).sum(axis=0)
