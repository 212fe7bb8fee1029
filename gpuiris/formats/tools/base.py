"""What a reader of another tool's files provides, and the images that several of them use."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.core.records import UNKNOWN_EYE
from gpuiris.core.templates import MAX_BITS, Array

MAX_FILE_BYTES = 1 << 24  # of a file that holds one template


@dataclass(frozen=True)
class ToolTemplate:
    """One record of a file. `code` and `mask` are boolean (rows, columns).

    A failed capture has no code, and `failure` says why. The labels are those that the file gives:
    `id` names the record, and `image_id` the image that it came from. `number` counts the records
    of a file that holds several, and `person` the people in one that lists both eyes of each.
    """

    code: Array | None
    mask: Array | None
    encoder: str | None = None
    failure: str | None = None
    id: object = None
    image_id: object = None
    eye: int = UNKNOWN_EYE
    number: int | None = None
    person: int | None = None


@dataclass(frozen=True)
class Format:
    """A file is of this format if its name has one of the `endings`, in any case. Its mask, if that
    is a separate file, has one of the `mask_endings` instead, the earlier the better.

    `read(file, mask file)` gives its templates, and `count(file)` says how many to expect.
    """

    endings: tuple[str, ...]
    mask_endings: tuple[str, ...]
    read: Callable[[Path, Path | None], Iterable[ToolTemplate]]
    count: Callable[[Path], int] = lambda path: 1


def small_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"it is over the limit of {MAX_FILE_BYTES:,} bytes for one template.")
    return path.read_bytes()


def grey_image(path: Path, shape: tuple[int, int] | None = None) -> Array:
    """uint8 (rows, columns). The size is checked before anything is decoded."""
    pillow = require("PIL.Image", "images")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
        try:
            image = pillow.open(path, formats=("PNG", "BMP", "TIFF", "JPEG", "PPM"))
        except pillow.DecompressionBombError as error:
            raise InputError(f"{path.name} is far too large. {error}") from None
    with image:
        found = f"{path.name} is {image.height} x {image.width} pixels"
        if image.width * image.height > MAX_BITS:
            raise InputError(f"{found}, over the limit of {MAX_BITS:,}.")
        if shape is not None and shape != (image.height, image.width):
            raise InputError(f"{found}, where {shape[0]} x {shape[1]} are expected.")
        if image.mode.startswith("I;16"):  # `convert` would clip these
            return np.asarray(np.asarray(image) >> 8, np.uint8)
        return np.asarray(image.convert("L"))


def white_pixels(path: Path, shape: tuple[int, int] | None = None) -> Array:
    """A black and white image as booleans, whether white is 255 or 1."""
    pixels = grey_image(path, shape)
    return pixels > (127 if pixels.max() > 1 else 0)
