"""From normalised iris strips to 20 x 512 templates, after section 6.2 of Drozdowski's thesis.

A strip has the pupil at its top and the full circle of the iris along its width. Every step wraps
round the width, so rotating the eye only rolls the code.
"""

from collections.abc import Callable

import numpy as np

from gpuiris.core.extras import require
from gpuiris.core.templates import Array

HEIGHT, COLUMNS = 64, 512
BANDS, BAND_HEIGHT = 10, 5  # the outer rows, which the eyelids cover most, are left out
WAVELENGTH, BANDWIDTH = 24, 0.5  # of the log-Gabor filter: in columns, and as sigma over frequency
SPLINE_SCALES = (3, 4)
SPLINE_WEIGHTS = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
CONTRAST_WINDOW = (17, 65)


def equalised(strip: Array, valid: Array) -> Array:
    """Zero mean and unit contrast around each pixel, over valid ones. Masked pixels become zero."""
    from scipy.ndimage import uniform_filter

    def box_filter(image: Array) -> Array:
        return np.asarray(uniform_filter(image, CONTRAST_WINDOW, mode=("reflect", "wrap")))

    valid_share = np.maximum(box_filter(valid * 1.0), 1e-6)
    detail = strip - box_filter(strip * valid) / valid_share
    variance = box_filter(detail**2 * valid) / valid_share
    # Adding one grey level to the deviation keeps a flat patch's noise from being magnified.
    result: Array = valid * detail / (np.sqrt(np.maximum(variance, 0)) + 1)
    return result


def log_gabor(signals: Array) -> Array:
    """(bands, 2, columns): the real and imaginary responses."""
    frequencies = np.arange(1, COLUMNS // 2 + 1) / COLUMNS
    gain = np.zeros(COLUMNS)
    gain[1 : COLUMNS // 2 + 1] = np.exp(
        -(np.log(frequencies * WAVELENGTH) ** 2) / (2 * np.log(BANDWIDTH) ** 2)
    )
    response = np.fft.ifft(np.fft.fft(signals) * gain)
    return np.stack([response.real, response.imag], axis=1)


def spline_wavelet(signals: Array) -> Array:
    """(bands, 2, columns): the slopes of two scales of the undecimated quadratic spline wavelet
    transform. Their signs change at its local extrema."""
    slopes = []
    for scale in range(1, max(SPLINE_SCALES) + 1):
        gap = 2 ** (scale - 1)  # columns between the filters' taps
        if scale in SPLINE_SCALES:
            detail = np.roll(signals, -gap // 2, -1) - np.roll(signals, gap // 2, -1)
            slopes.append(np.roll(detail, -1, -1) - detail)
        offsets = gap * np.arange(4) - 3 * gap // 2
        taps = zip(SPLINE_WEIGHTS, offsets, strict=True)
        signals = np.sum([weight * np.roll(signals, offset, -1) for weight, offset in taps], axis=0)
    return np.stack(slopes, axis=1)


ENCODERS: dict[str, Callable[[Array], Array]] = {"lg": log_gabor, "qsw": spline_wavelet}


def encoder_name(encoder: str) -> str:
    """The name that templates carry. USIT has an `lg` and a `qsw` too, and their codes differ."""
    return f"gpuiris-{encoder}"


def _resized(image: Array) -> Array:
    pillow = require("PIL.Image", "images")
    resized = pillow.fromarray(image.astype(np.float32)).resize((COLUMNS, HEIGHT), pillow.BILINEAR)
    return np.asarray(resized, float)


def _band_means(image: Array) -> Array:
    bands = image[: BANDS * BAND_HEIGHT].reshape(BANDS, BAND_HEIGHT, COLUMNS)
    return np.asarray(bands.mean(axis=1))


def encode_strip(strip: Array, valid: Array, encoder: str) -> tuple[Array, Array]:
    """The packed code and mask of a grey image of any size. Each band gives two rows."""
    valid = _resized(valid) > 0.5
    signals = _band_means(equalised(_resized(strip), valid))
    code = (ENCODERS[encoder](signals) > 1e-9).reshape(2 * BANDS, COLUMNS)
    mask = (_band_means(valid) > 0.5).repeat(2, axis=0)
    return np.packbits(code, axis=-1), np.packbits(mask, axis=-1)
