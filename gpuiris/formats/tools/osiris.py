"""OSIRIS 4.1: a black and white image of stacked planes, and one plane's mask for them all."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.formats.tools.base import Format, ToolTemplate, white_pixels


def _read(path: Path, mask_path: Path | None) -> Iterator[ToolTemplate]:
    code, mask = white_pixels(path), white_pixels(mask_path) if mask_path else None
    if mask is not None:
        if len(code) % len(mask):
            raise InputError(f"its {len(code)} rows are no multiple of its mask's {len(mask)}.")
        mask = np.tile(mask, (len(code) // len(mask), 1))
    yield ToolTemplate(code, mask, "osiris")


FORMAT = Format(("_code.bmp",), ("_mano.bmp",), _read)
