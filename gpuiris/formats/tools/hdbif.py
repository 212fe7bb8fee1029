"""HDBIF: one plane of bits for each filter, and one mask of the whole strip for them all.

Its Python version saves (filters, rows, columns), or a list of such arrays, without the margins at
the top and the bottom where a filter does not fit. The mask is an image. Its MATLAB version saves
(rows, columns, filters) with the margins and the mask, and has the filters in another order.
"""

import math
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.templates import MAX_BITS
from gpuiris.formats.containers import open_npz
from gpuiris.formats.matlab import read_bit_matrices
from gpuiris.formats.tools.base import Format, ToolTemplate, white_pixels
from gpuiris.formats.values import template_bits

MATLAB_VARIABLES = ("codePol", "maskPol")
MARGIN = 8  # rows, for its filters of 17 x 17


def _read_matlab(path: Path) -> ToolTemplate:
    code, mask = read_bit_matrices(path, MATLAB_VARIABLES)
    if code.shape[:2] != mask.shape or code.ndim > 3 or len(mask) <= 2 * MARGIN:
        raise InputError(
            f"'codePol' is {code.shape} and 'maskPol' {mask.shape}, where HDBIF saves "
            "(64, 512, filters) and (64, 512)."
        )
    planes = np.atleast_3d(code)[MARGIN:-MARGIN].transpose(2, 0, 1)
    masks = np.tile(mask[MARGIN:-MARGIN], (len(planes), 1))
    return ToolTemplate(planes.reshape(masks.shape), masks, "hdbif-matlab")


def _read_python(path: Path, mask_path: Path | None) -> ToolTemplate:
    with open_npz(path, ("arr_0", "code").__contains__) as arrays:
        stored = arrays.get("arr_0") or arrays.get("code")
        if stored is None or len(stored.shape) not in (3, 4):
            raise InputError("it must hold HDBIF's one array of (filters, rows, columns) bits.")
        if not 0 < math.prod(stored.shape) <= MAX_BITS:
            raise InputError(f"its shape {stored.shape} is outside the limit of {MAX_BITS:,} bits.")
        rows, columns = stored.shape[-2:]
        code = template_bits("code", stored[...].reshape(-1, columns))
    if mask_path is None:
        return ToolTemplate(code, None, "hdbif")
    mask = white_pixels(mask_path)
    margin, odd = divmod(len(mask) - rows, 2)
    if mask.shape[1] != columns or margin < 0 or odd:
        raise InputError(
            f"{mask_path.name} is {mask.shape[0]} x {mask.shape[1]} pixels, and does not fit "
            f"planes of {rows} x {columns}. Give the normalised mask, NAME_mask_polar.png."
        )
    return ToolTemplate(
        code, np.tile(mask[margin : margin + rows], (len(code) // rows, 1)), "hdbif"
    )


_MASK_ENDINGS = ("_mask_polar.png", "_mask_polar_mccnet.png", "_pmask.png", "_mask.png")
FORMAT = Format(("_tmpl.npz",), _MASK_ENDINGS, lambda path, mask: [_read_python(path, mask)])
MATLAB = Format(("_tmpl.mat", ".mat"), (), lambda path, _: [_read_matlab(path)])
