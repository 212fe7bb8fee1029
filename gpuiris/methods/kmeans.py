"""Clusters of block means, after Mukherjee and Ross (2008). The nearest clusters are searched."""

import math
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
from gpuiris.templates import Array, Templates, spans


def block_means(templates: Templates) -> Array:
    """Of each row's blocks, with masked bits as zeros, scaled to unit length."""
    geometry, parts = templates.geometry, []
    width = block_width(geometry)
    for some in spans(len(templates), geometry.chunk_rows):
        padded = np.pad(signs(templates[some]), ((0, 0), (0, 0), (0, -geometry.columns % width)))
        parts.append(to_unit(padded.reshape(len(padded), -1, width).sum(axis=2, dtype=np.int32)))
    return np.concatenate(parts)


@dataclass(frozen=True)
class Kmeans(Shortlist):
    """`share` of a segment's `clusters` are searched. By default there are the root of its size."""

    name = "kmeans"
    dial, widest = "share", 1.0
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "share": (0.0, widest),
        "clusters": (1, 2048),
    }

    share: float = 0.25
    clusters: int = 0

    @property
    def index_settings(self) -> Any:
        return (self.clusters,)

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        points = block_means(templates)
        labels = cluster(points, self.clusters or math.isqrt(len(points)))
        # At unit length, the loosest cluster's short mean is not the nearest to every probe.
        means = np.array(
            [points[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
        )
        return {"centroids": to_unit(means), "labels": labels.astype(np.int16)}

    def shortlist(self, probes: Templates, scoring: Scoring, index: Store) -> tuple[Array, int]:
        centroids = index.read("centroids")
        shifts = stepped_shifts(scoring, max(1, block_width(scoring.geometry) // 2))
        apart = np.min(
            [distances(block_means(probes.rolled(shift)), centroids) for shift in shifts], axis=0
        )
        searched = apart.argsort(axis=1, kind="stable").argsort(axis=1) < math.ceil(
            self.share * len(centroids)
        )
        return searched[:, index.read("labels")], 16 * len(shifts) * centroids.size
