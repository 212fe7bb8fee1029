"""USIT: 1280 x 1 grey images, whose bytes are 20 x 512 bits with the most significant first."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array
from gpuiris.formats.tools.base import Format, ToolTemplate, grey_image

IMAGE_SHAPE = (1, 1280)


def is_code_image(path: Path) -> bool:
    """Whether this is a PNG file of the size of a code, by its header alone."""
    with path.open("rb") as stream:
        return stream.read(24)[12:] == b"IHDR" + struct.pack(">II", *IMAGE_SHAPE[::-1])


def _bits(pixels: Array) -> Array:
    return np.unpackbits(pixels).reshape(20, 512).view(bool)


def _read(path: Path, mask_path: Path | None) -> Iterator[ToolTemplate]:
    code, mask = _bits(grey_image(path, IMAGE_SHAPE)), None
    if mask_path is not None:
        pixels = grey_image(mask_path)
        if pixels.shape != IMAGE_SHAPE:
            raise InputError(
                f"{mask_path.name} is {pixels.shape[0]} x {pixels.shape[1]} pixels, so it is the "
                "mask of a texture, not of a code. Have USIT write the code's mask too, with "
                "-im NAME_mask.png -om NAME_codemask.png."
            )
        mask = _bits(pixels)
    yield ToolTemplate(code, mask)  # the files do not name the encoder


FORMAT = Format(("_code.png",), ("_codemask.png", "_mask.png"), _read)
