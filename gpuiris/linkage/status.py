"""Whether finding nothing means anything. A covered eye must not pass as a new one."""

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.search.setup import Setup

SAMPLE = 256
USUAL_SHARE = 0.25  # a bit is worth having if it is valid in this much of the gallery
FAIR_DISTANCE = 2 / 3  # of the threshold: a mate this far off must still be able to match
FAIR_SHARE = 0.5  # of a typical record's usable bits

STATUSES = np.array([b"inconclusive", b"no_match", b"match"])


def statuses(matched: Array, fair: Array) -> Array:
    named: Array = STATUSES[np.where(matched, 2, fair)]
    return named


def status_counts(named: Array) -> dict[str, int]:
    return {status.decode(): int((named == status).sum()) for status in STATUSES[::-1]}


class FairChance:
    """Counts a template's valid bits where the gallery usually has some too."""

    def __init__(self, setup: Setup) -> None:
        geometry, threshold = setup.gallery.geometry, setup.goal.threshold
        sample = setup.gallery.sample(min(SAMPLE, 8 * geometry.chunk_rows))
        usual = sample.unpack()[1].sum(axis=0, dtype=np.uint16) >= USUAL_SHARE * len(sample)
        self._usual, self._unusual = np.packbits(usual, axis=-1), int((~usual).sum())
        typical = np.median(count_bits(sample.masks & self._usual)) if len(sample) else 0
        self.least_bits = max(1.0, FAIR_SHARE * float(typical))
        if setup.goal.scoring.normalised and threshold < 0.5:
            share = ((0.5 - threshold) / (0.5 - FAIR_DISTANCE * threshold)) ** 2
            self.least_bits = max(self.least_bits, share * geometry.bits)

    def doubtful(self, valid_bits: Array) -> Array:
        """The rows whose count of valid bits does not settle it."""
        return np.flatnonzero(
            (valid_bits >= self.least_bits) & (valid_bits - self._unusual < self.least_bits)
        )

    def __call__(self, templates: Templates) -> Array:
        """Only the masks of the `doubtful` rows are read."""
        fair: Array = templates.valid_bits >= self.least_bits
        doubtful = self.doubtful(templates.valid_bits)
        for chunk in chunks(len(doubtful), templates.geometry.chunk_rows):
            fair[doubtful[chunk]] = (
                count_bits(templates.masks[doubtful[chunk]] & self._usual) >= self.least_bits
            )
        return fair
