"""Tells whether two sets of templates can come from one encoder, from their bits alone."""

import numpy as np

from gpuiris.core.templates import Array, Templates

SAMPLE = 64
MIN_BITS = 1024  # smaller codes say too little
LAGS = ((0, 1), (0, 2), (0, 4), (0, 8), (1, 0), (2, 0))  # rows, columns

# The filters fix the profile along a row. Across rows it also varies with the camera.
TOLERANCES = np.array([0.13, 0.13, 0.13, 0.13, 0.35, 0.35])
TEMPLATE_SPREAD = 0.05  # the standard deviation of one template's profile about its encoder's


def correlations(templates: Templates) -> Array:
    """The correlation of valid bits at each of `LAGS`."""
    codes, masks = templates.unpack()
    profile = []
    for lag in LAGS:
        valid = masks & np.roll(masks, lag, (1, 2))
        differing = np.count_nonzero(valid & (codes ^ np.roll(codes, lag, (1, 2))))
        count = int(np.count_nonzero(valid))
        profile.append((count - 2 * differing) / max(count, 1))
    return np.array(profile)


class Texture:
    """What a sample of one encoder's templates looks like."""

    def __init__(self, sample: Templates) -> None:
        self._bits = sample.geometry.bits
        self._weight = sample.valid_bits.sum() / self._bits
        self._profile = correlations(sample)
        self._mask = sample.unpack()[1].sum(axis=0, dtype=np.uint16).ravel() / max(len(sample), 1)

    def _inverts(self, usual: "Texture") -> bool:
        mask, usual_mask = self._mask, usual._mask
        if mask.mean() > 0.45 or usual_mask.mean() < 0.55 or min(mask.std(), usual_mask.std()) == 0:
            return False
        return bool(np.corrcoef(mask, usual_mask)[0, 1] < -0.6)

    def mismatch(self, usual: "Texture") -> str | None:
        """Why this cannot be from the encoder of `usual`, where that is clear."""
        if self._bits < MIN_BITS or not self._weight or not usual._weight:
            return None
        if self._inverts(usual):
            return "its masks look inverted (a set bit must mean valid)"
        weak, strong = sorted((self._profile, usual._profile), key=lambda p: float(p @ p))
        # Noise shrinks a whole profile by one factor, so only its shape is compared.
        scale = max(0.0, float(weak @ strong)) / max(float(strong @ strong), 1e-9)
        error = TEMPLATE_SPREAD * np.sqrt(1 / self._weight + 1 / usual._weight)
        if (np.abs(weak - scale * strong) > TOLERANCES + 3 * error).any():
            return (
                "its codes look like another encoder's, with bit correlations of "
                f"{self._profile.round(2).tolist()} against {usual._profile.round(2).tolist()}"
            )
        return None
