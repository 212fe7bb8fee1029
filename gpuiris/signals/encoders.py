"""From normalised iris strips to 20 x 512 templates, after section 6.2 of Drozdowski's thesis.

A strip has the pupil at its top and one turn of the eye along its width. Every step wraps round
the width, so turning the eye only rolls the code.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.core.records import first_repeat, quoted
from gpuiris.core.templates import Array, chunks
from gpuiris.core.threads import parallel
from gpuiris.formats.containers import write_npz
from gpuiris.formats.finding import ID_SOURCES, Found, files_in, with_masks
from gpuiris.formats.inputs import blamed
from gpuiris.formats.outputs import claim_archive
from gpuiris.formats.tools.base import grey_image, white_pixels
from gpuiris.formats.values import read_labels

HEIGHT, COLUMNS = 64, 512
BANDS, BAND_HEIGHT = 10, 5  # the outer rows, which the lids cover most, are left out
WAVELENGTH, BANDWIDTH = 24, 0.5  # of the log-Gabor filter: in columns, and as sigma over frequency
SPLINE_SCALES = (3, 4)
CONTRAST_WINDOW = (17, 65)
MIN_ASPECT = 3

EXTENSIONS = (".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg", ".pgm")
STRIP_TAGS = ("_imno", "_im_polar", "_texture")
MASK_TAGS = ("_mano", "_mask_polar", "_mask")


def _endings(*tags: str) -> list[str]:
    return [tag + extension for tag in tags for extension in EXTENSIONS]


def equalised(strip: Array, valid: Array) -> Array:
    """Zero mean and unit contrast around each pixel, over valid ones. Masked pixels become zero."""
    from scipy.ndimage import uniform_filter

    def mean(values: Array) -> Array:
        total, weight = (
            uniform_filter(a, CONTRAST_WINDOW, mode=("reflect", "wrap"))
            for a in (values * valid, valid * 1.0)
        )
        local: Array = total / np.maximum(weight, 1e-6)
        return local

    detail = strip - mean(strip)
    # The added grey level limits the contrast, so that a flat patch's noise is not blown up.
    result: Array = valid * detail / (np.sqrt(np.maximum(mean(detail**2), 0)) + 1)
    return result


def log_gabor(signals: Array) -> Array:
    """(bands, 2, columns): the real and imaginary responses."""
    frequencies, gain = np.arange(1, COLUMNS // 2 + 1) / COLUMNS, np.zeros(COLUMNS)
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
        gap = 1 << scale - 1
        if scale in SPLINE_SCALES:
            detail = np.roll(signals, -gap // 2, -1) - np.roll(signals, gap // 2, -1)
            slopes.append(np.roll(detail, -1, -1) - detail)
        taps = zip((1, 3, 3, 1), gap * np.arange(4) - 3 * gap // 2, strict=True)
        signals = np.sum(
            [weight / 8 * np.roll(signals, offset, -1) for weight, offset in taps], axis=0
        )
    return np.stack(slopes, axis=1)


ENCODERS: dict[str, Callable[[Array], Array]] = {"lg": log_gabor, "qsw": spline_wavelet}


def _resized(image: Array) -> Array:
    pillow = require("PIL.Image", "images")
    return np.asarray(
        pillow.fromarray(image.astype(np.float32)).resize((COLUMNS, HEIGHT), pillow.BILINEAR), float
    )


def _encoded(file: Found, encoder: str) -> tuple[Array, Array]:
    with blamed(file.path):
        strip = grey_image(file.path)
        if strip.shape[1] < MIN_ASPECT * strip.shape[0]:
            raise InputError(
                f"it is {strip.shape} pixels, not an unrolled iris. Segment and normalise it first."
            )
        valid = (
            white_pixels(file.mask, (len(strip), strip.shape[1]))
            if file.mask
            else np.ones_like(strip)
        )
    valid = _resized(valid) > 0.5
    used = slice(BANDS * BAND_HEIGHT)
    signals, seen = (
        a[used].reshape(BANDS, BAND_HEIGHT, COLUMNS).mean(axis=1)
        for a in (equalised(_resized(strip), valid), valid)
    )
    code = (ENCODERS[encoder](signals) > 1e-9).reshape(2 * BANDS, COLUMNS)
    return np.packbits(code, axis=-1), np.packbits((seen > 0.5).repeat(2, axis=0), axis=-1)


def _strips(inputs: tuple[PathLike, ...]) -> list[Found]:
    """Where some images are tagged as strips, the others are a tool's by-products."""
    files = [file for path in inputs for file in files_in(Path(path))]
    images = [file for file in files if not file.ending(_endings(*MASK_TAGS))]
    tagged = any(file.ending(_endings(*STRIP_TAGS)) for file in images)
    endings = _endings(*STRIP_TAGS) if tagged else EXTENSIONS
    strips = [file.without(ending) for file in images if (ending := file.ending(endings))]
    if not strips:
        raise InputError(f"There is no iris strip ({', '.join(EXTENSIONS)}) among the inputs.")
    # Beside a normalised mask, OSIRIS and HDBIF leave the eye image's own as `_mask`.
    unrolled = any(file.ending(_endings(*STRIP_TAGS[:2])) for file in strips)
    return with_masks(strips, files, _endings(*(MASK_TAGS[:2] if unrolled else MASK_TAGS)))


def encode(
    *inputs: PathLike,
    output: PathLike | None = None,
    encoder: str = "lg",
    id_from: str = "stem",
    overwrite: bool = False,
) -> dict[str, Array]:
    """Encode image files or folders of them, and return the arrays of our input format.

    A strip `NAME.png` may have a mask `NAME_mask.png`, white where valid.
    """
    require_choice("encoder", encoder, ENCODERS)
    require_choice("id_from", id_from, ID_SOURCES)
    if output is not None:
        claim_archive(Path(output), overwrite)
    strips = _strips(inputs)
    ids = np.array([strip.id(id_from) for strip in strips])
    if repeat := first_repeat(np.sort(read_labels("ids", ids))):
        raise InputError(f"Several strips are named {quoted(repeat)}. Pass --id-from path.")
    bits = np.empty((len(strips), 2, 2 * BANDS, COLUMNS // 8), np.uint8)
    with track("Encoding", len(strips), "strips") as advance:
        for chunk in chunks(len(strips), 64):
            bits[chunk] = parallel(lambda strip: _encoded(strip, encoder), strips[chunk])
            advance(chunk.stop - chunk.start)
    arrays = {"codes": bits[:, 0], "masks": bits[:, 1], "ids": ids}
    arrays |= {"columns": np.array(COLUMNS), "encoder": np.array(f"gpuiris-{encoder}")}
    if output is not None:
        write_npz(Path(output), len(ids), arrays)
    return arrays
