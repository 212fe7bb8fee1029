"""The text files of Drozdowski's thesis: 160 unsigned 64-bit integers for a code or a mask.

The thesis gives no bit order. The most significant bit is taken first, as in USIT's images.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array
from gpuiris.formats.tools.base import Format, ToolTemplate, small_file


def _bits(path: Path) -> Array:
    words = small_file(path).decode("utf-8-sig").replace(",", " ").split()
    if len(words) != 160 or not all(word.isdecimal() and int(word) < 1 << 64 for word in words):
        raise InputError(f"{path.name} must hold 160 whole numbers from 0 to 2^64 - 1.")
    numbers = np.array([int(word) for word in words], ">u8")
    return np.unpackbits(numbers.view(np.uint8)).reshape(20, 512).view(bool)


def _read(path: Path, mask: Path | None) -> Iterator[ToolTemplate]:
    yield ToolTemplate(_bits(path), _bits(mask) if mask else None)


FORMAT = Format(("_code.txt",), ("_mask.txt",), _read)
