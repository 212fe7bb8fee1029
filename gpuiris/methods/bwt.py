"""Bins by where one short pattern is densest, after Gadde, Adjeroh and Ross (2010).

The Burrows-Wheeler transform sorts a row's rotations, and those that begin with a pattern form one
interval. Only that interval's length is needed, which a histogram of the rotations' first bits
gives without the sort. Rotating the eye changes no count.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from gpuiris.backends.blocks import Index
from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.core.threads import parallel
from gpuiris.methods.shortlist import Binned


def interval_lengths(templates: Templates, length: int, bands: int) -> Array:
    """(N, bands, 2^length): how many valid rotations of a band's rows start each pattern."""
    geometry, patterns = templates.geometry, 1 << length
    starts = np.searchsorted(np.arange(geometry.rows) * bands // geometry.rows, np.arange(bands))

    def count(chunk: slice) -> Array:
        templates_chunk = templates[chunk]
        starting = [
            templates_chunk.masks
        ]  # for each pattern so far, the rotations that start with it
        for bit in range(length):
            rotated = templates_chunk.rotated(-bit)
            values = ~rotated.codes & rotated.masks, rotated.codes & rotated.masks
            starting = [rotations & value for rotations in starting for value in values]
        rows = count_bits(np.array(starting).reshape(-1, geometry.row_bytes))
        return np.add.reduceat(
            rows.reshape(patterns, len(templates_chunk), -1), starts, 2
        ).transpose(1, 2, 0)

    return np.concatenate(parallel(count, chunks(len(templates), geometry.chunk_rows)))


def _shares(counts: Array) -> Array:
    shares: Array = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return shares


def steadiest(counts: Array) -> int:
    """The pattern whose share of a template has the lowest coefficient of variation."""
    shares = _shares(counts.sum(axis=1))
    variation = shares.std(axis=0) / np.maximum(shares.mean(axis=0), 1e-12)
    return int(np.where(shares.any(axis=0), variation, np.inf).argmin())


@dataclass(frozen=True)
class Bwt(Binned):
    """Patterns have `length` bits. The probe's densest `share` of the `bands` is searched."""

    name = "bwt"
    parameter, widest = "share", 1.0
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "share": (0.0, widest),
        "length": (1, 6),
        "bands": (1, 64),
    }

    share: float = 0.5
    length: int = 4
    bands: int = 10

    @property
    def index_settings(self) -> Any:
        return self.length, self.bands

    def _counts(self, templates: Templates) -> Array:
        return interval_lengths(templates, self.length, min(self.bands, templates.geometry.rows))

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        """A band's density is taken relative to its median, `usual`. Otherwise the band that is
        densest in every eye would be every template's bin."""
        counts = self._counts(templates)
        pattern = steadiest(counts)
        density = counts[..., pattern] / np.maximum(counts.sum(axis=-1), 1)
        usual = np.median(density, axis=0)
        return {
            "pattern": np.array([pattern]),
            "usual": usual,
            "bins": (density - usual).argmax(axis=1).astype(np.uint8),
        }

    def searched(self, probes: Templates, scoring: Scoring, index: Index) -> tuple[Array, int]:
        density = _shares(self._counts(probes))[..., index.read("pattern")[0]] - index.read("usual")
        ranks = np.argsort(-density, axis=1, kind="stable").argsort(axis=1)
        return ranks < math.ceil(round(self.share * density.shape[1], 9)), scoring.geometry.bits
