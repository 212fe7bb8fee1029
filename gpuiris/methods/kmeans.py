"""Clusters of block means, after Mukherjee and Ross (2008). The nearest clusters are searched."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpuiris.backends.blocks import Index
from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Templates
from gpuiris.methods.shortlist import (
    Binned,
    block_width,
    cluster,
    distances,
    features_of,
    stepped_shifts,
    to_unit,
)


def block_means(templates: Templates) -> Array:
    """Of each row's blocks, with masked bits as zeros, scaled to unit length."""
    width = block_width(templates.geometry)

    def sums(signals: Array) -> Array:
        padded = np.pad(signals, ((0, 0), (0, 0), (0, -templates.columns % width)))
        summed: Array = padded.reshape(-1, width).astype(np.float32) @ np.ones(width, np.float32)
        return summed.reshape(len(signals), -1)

    return features_of(templates, sums)


@dataclass(frozen=True)
class Kmeans(Binned):
    """`share` of a segment's `clusters` are searched.

    By default, the number of clusters is the square root of the segment's size.
    """

    name = "kmeans"
    parameter, widest = "share", 1.0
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
        # A loose cluster has a short mean, which would be near every probe. So centroids are
        # scaled to unit length.
        means = np.array(
            [points[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
        )
        return {"centroids": to_unit(means), "bins": labels.astype(np.int16)}

    def searched(self, probes: Templates, scoring: Scoring, index: Index) -> tuple[Array, int]:
        centroids = index.read("centroids")
        shifts = stepped_shifts(scoring, max(1, block_width(scoring.geometry) // 2))
        apart = np.min(
            [distances(block_means(probes.rotated(shift)), centroids) for shift in shifts], axis=0
        )
        ranks = apart.argsort(axis=1, kind="stable").argsort(axis=1)
        return ranks < math.ceil(self.share * len(centroids)), 16 * len(shifts) * centroids.size
