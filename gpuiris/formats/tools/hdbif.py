"""HDBIF: one array of (filters, rows, columns), and a taller mask image, of which the filters
leave out equal margins at the top and the bottom."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import MAX_BITS
from gpuiris.formats.containers import open_npz
from gpuiris.formats.tools.base import Format, Template, white_pixels
from gpuiris.formats.values import BitReader


def _read(path: Path, mask_path: Path | None) -> Iterator[Template]:
    with open_npz(path, ("arr_0", "code")) as arrays:
        stored = arrays.get("arr_0") or arrays.get("code")
        if stored is None or len(stored.shape) != 3 or stored.dtype.kind not in "biuf":
            raise InputError("it must hold one array of (filters, rows, columns) bits.")
        if not 0 < math.prod(stored.shape) <= MAX_BITS:
            raise InputError(f"its shape {stored.shape} is outside the limit of {MAX_BITS:,} bits.")
        filters, rows, columns = stored.shape
        code = BitReader("code", None).bits(stored[...].reshape(1, -1, columns), 0)[0]
    mask = white_pixels(mask_path) if mask_path else None
    if mask is not None:
        margin = max(0, len(mask) - rows) // 2
        mask = np.tile(mask[margin : len(mask) - margin], (filters, 1))
    yield Template(code, mask, "hdbif")


FORMAT = Format("hdbif", ("_tmpl.npz",), ("_mask_polar.png", "_pmask.png", "_mask.png"), _read)
