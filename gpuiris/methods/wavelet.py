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

from gpuiris.backends.protocol import Backend
from gpuiris.gallery.store import Store
from gpuiris.methods.shortlist import (
    Shortlist,
    block_width,
    cluster,
    distances,
    signs,
    stepped_shifts,
    to_unit,
)
from gpuiris.scores import Scoring
from gpuiris.templates import Array, Geometry, Templates, spans

BRANCHES = range(2, 12)
SMALLEST_SPLIT = 64  # a node with fewer members has them as its leaves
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
        sigma = (
            details[-1].reshape(count, -1).std(axis=1, ddof=details[-1][0].size > 1, keepdims=True)
        )  # equation 2
        least = math.sqrt(2 * math.log(max(1, math.log2(padded[0].size)))) * sigma  # equation 1
        for detail in details[: len(levels(Geometry(rows, columns))) - 1]:
            flat = detail.reshape(count, -1)
            parts.append(np.where(np.abs(flat) >= least, flat, 0))
    return np.concatenate(parts, axis=1)


def features(templates: Templates) -> Array:
    chunks = spans(len(templates), templates.geometry.chunk_rows)
    return np.concatenate([to_unit(coefficients(signs(templates[some]))) for some in chunks])


def f_statistic(points: Array, labels: Array) -> float:
    """Equation 3: the variance between clusters over that within them."""
    sizes = np.bincount(labels)
    means = (labels == np.arange(len(sizes))[:, None]) @ points / sizes[:, None]
    between = sizes @ np.square(means - points.mean(axis=0)).sum(axis=1)
    within = np.square(points - means[labels]).sum()
    return float((len(points) - len(sizes)) * between / max((len(sizes) - 1) * within, 1e-9))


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
    dial, widest = "residual", 1000.0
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
            own = points[rows[first:last], : sizes[depth]]
            labels = cluster(own, branches(own))
            rows[first:last] = rows[first:last][np.argsort(labels, kind="stable")]
            node[1:3] = len(nodes), len(nodes) + labels.max() + 1
            for label, size in enumerate(np.bincount(labels).tolist()):
                centroid = np.rint(own[labels == label].mean(axis=0)).astype(np.int16)
                centroids.append(np.pad(centroid, (0, sizes[-1] - len(centroid))))
                radii.append(float(distances(centroid[None], own[labels == label]).max()))
                waiting.append(len(nodes))
                nodes.append([depth, 0, 0, first, first := first + size])
        tree = {"nodes": nodes, "centroids": centroids, "radii": radii}
        return {name: np.array(column) for name, column in tree.items()} | {
            "rows": rows,
            "leaves": points[rows],
        }

    def shortlist(self, probes: Templates, scoring: Scoring, index: Store) -> tuple[Array, Array]:
        nodes, centroids, radii, rows, leaves = map(
            index.read, ("nodes", "centroids", "radii", "rows", "leaves")
        )
        sizes = levels(scoring.geometry)
        shifts = stepped_shifts(scoring, max(1, block_width(scoring.geometry) // 2))
        turned = np.concatenate([features(probes.rolled(shift)) for shift in shifts]).astype(
            np.float32
        )
        weight, read = weights(len(sizes), self.alpha), np.zeros(len(turned), np.int64)
        listed = np.zeros((len(rows), len(probes)), bool)
        waiting = [(0, np.arange(len(turned)), np.full(len(turned), self.residual))]
        while waiting:
            node, alive, residual = waiting.pop()
            depth, first_child, last_child, first, last = nodes[node].tolist()
            if first_child == last_child:  # a leaf is a cluster of one, whose radius is zero
                own = turned if len(alive) == len(turned) else turned[alive]
                query, leaf = np.nonzero(distances(own, leaves[first:last]) < residual[:, None])
                listed[rows[first + leaf], alive[query] % len(probes)] = True
                read[alive] += (last - first) * sizes[-1]
                continue
            children, size = slice(first_child, last_child), sizes[depth + 1]
            apart = distances(turned[alive, :size], centroids[children, :size])
            left = residual[:, None] - weight[depth + 1] * np.maximum(
                0, apart - radii[children]
            )  # equation 11
            read[alive] += (last_child - first_child) * size
            for child, own in enumerate(left.T, first_child):
                if (own > 0).any():  # equation 12
                    waiting.append((child, alive[own > 0], own[own > 0]))
        return listed.T, 16 * read.reshape(len(shifts), -1).sum(axis=0)
