"""Where a gallery's masks hide bits, and whether other masks are laid out the same way."""

import numpy as np

from gpuiris.core.templates import Array, Templates, count_bits
from gpuiris.formats.fit.layouts import another_angle, likely_layouts

MIN_SPREAD = 0.05  # a mean mask with a smaller standard deviation has no shape to compare
# Undoing a fault proves it if the masks then correlate so well with the gallery's mean mask, for
# a batch or for one record, and better than before by MIN_GAIN.
BATCH_LIKENESS, RECORD_LIKENESS, MIN_GAIN = 0.75, 0.45, 0.4
SHARE_TOLERANCE = 0.1  # by which two batches' shares of valid bits may differ by chance
# A half turn is left out, and so are reversed columns: cameras differ in which eyelid hides more.
ROTATIONS = (1 / 8, 1 / 4, 3 / 8, 5 / 8, 3 / 4, 7 / 8)


def _mean_mask(templates: Templates) -> Array:
    masks = np.unpackbits(templates.masks, axis=-1, count=templates.columns)
    return np.asarray(masks.mean(axis=0, keepdims=True, dtype=np.float32))


class UsualMasks:
    def __init__(self, sample: Templates) -> None:
        self._geometry = sample.geometry
        mean = _mean_mask(sample)
        self._shape = mean - mean.mean()
        self.has_shape = bool(mean.std() > MIN_SPREAD)
        self.valid_share = float(mean.mean())
        hidden_limit, clear_limit = np.quantile(mean, [0.1, 0.6])
        hidden, clear = (mean <= hidden_limit) & (mean < mean.mean()), mean >= clear_limit
        self._regions = np.packbits([hidden, ~hidden & ~clear, clear], axis=-1)

    def _suits_inverted(self, valid_shares: Array) -> Array:
        """Whether masks would hide about as much as the gallery's if they were inverted."""
        as_given, inverted = (
            abs(each - self.valid_share) for each in (valid_shares, 1 - valid_shares)
        )
        return np.asarray(inverted < np.maximum(as_given, SHARE_TOLERANCE))

    def inverted_rows(self, templates: Templates) -> Array:
        """The records that are valid where the gallery's are hidden, and hardly anywhere else."""
        rows = np.flatnonzero(self._suits_inverted(templates.valid_bits / self._geometry.bits))
        if not (self.has_shape and len(rows)):
            return rows[:0]
        masks = templates.masks[rows]
        hidden, between, clear = (
            count_bits(masks & region) / np.maximum(count_bits(region), 1)
            for region in self._regions
        )
        return rows[(hidden > 0.1) & (between < 0.8 * hidden) & (clear < 0.15 * hidden)]

    def _likeness(self, mean: Array) -> float:
        return float((self._shape * mean).mean() / (self._shape.std() * mean.std()))

    def are_inverted(self, batch: Templates) -> bool:
        mean = _mean_mask(batch)
        may_be = self.has_shape and mean.std() > 0 and self._suits_inverted(mean.mean())
        if may_be and len(batch) > 1 and self._likeness(mean) < -0.6:
            return True
        return 2 * len(self.inverted_rows(batch)) > len(batch)

    def wrong_layout(self, sample: Templates) -> str | None:
        """The fault, if undoing it gives a sample's masks the gallery's shape."""
        mean = _mean_mask(sample)
        if not self.has_shape or mean.std() < MIN_SPREAD:
            return None
        as_given = self._likeness(mean)
        if as_given > 1 - MIN_GAIN:
            return None
        layouts = [layout for layout in likely_layouts(self._geometry) if layout.reorders_bands]
        undone = [(layout.undo(mean), layout.fault) for layout in layouts]
        # One eye's mask may hide any angle, and is only roughly like the mean of many.
        is_batch = len(sample) > 1
        for share in ROTATIONS if is_batch else ():
            shift = round(share * self._geometry.columns)
            undone.append((np.roll(mean, shift, axis=-1), another_angle(shift)))
        likeness = np.array([self._likeness(masks) for masks, _ in undone])
        if likeness.max() < max(
            BATCH_LIKENESS if is_batch else RECORD_LIKENESS, as_given + MIN_GAIN
        ):
            return None
        best = np.flatnonzero(likeness > likeness.max() - 0.01)
        return ", or ".join(dict.fromkeys(undone[index][1] for index in best))
