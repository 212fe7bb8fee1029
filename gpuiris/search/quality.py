"""What probes' own bits say of them, measured once for all the checks that need it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.core.threads import parallel
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.search.artefacts import EXTREME_REDUNDANCY
from gpuiris.search.noise import of_neighbours, too_noisy
from gpuiris.search.redundancy import correlations_of, redundancy_from, typical_redundancy


@dataclass(frozen=True)
class Quality:
    """For each probe: its `redundancy`, whether that is so extreme that it has `no_texture`, and
    whether it is too `noisy` to match its own eye."""

    redundancy: Array
    no_texture: Array
    noisy: Array

    @classmethod
    def of(cls, probes: Templates, gallery: Gallery, goal: Goal) -> Self:
        def measure(rows: slice) -> tuple[Array, Array]:
            correlations = correlations_of(probes[rows])
            return redundancy_from(correlations), of_neighbours(correlations)

        if not len(probes):
            return cls(np.empty(0), np.empty(0, bool), np.empty(0, bool))
        parts = parallel(measure, chunks(len(probes), probes.geometry.chunk_rows))
        redundancy, neighbours = map(np.concatenate, zip(*parts, strict=True))
        no_texture = redundancy > EXTREME_REDUNDANCY * typical_redundancy(gallery)
        return cls(redundancy, no_texture, too_noisy(gallery, goal, neighbours, probes.valid_bits))
