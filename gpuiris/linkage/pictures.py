"""Where two templates agree, in cells too coarse to tell anything of either one's bits."""

import numpy as np

from gpuiris.core.templates import Array, Templates

PICTURE_ROWS, PICTURE_COLUMNS = 5, 64


def agreeing_bits(probe: Templates, other: Templates, shift: int) -> tuple[Array, Array]:
    """For two single templates at a shift: the bits that agree, and those valid in both."""
    probe_code, probe_mask = probe.rotated(shift).unpack()
    other_code, other_mask = other.unpack()
    valid = (probe_mask & other_mask)[0]
    return (probe_code == other_code)[0] & valid, valid


def picture(probe: Templates, other: Templates, shift: int) -> list[str]:
    """Rows of cells. Each is the tenths of its valid bits that agree, or "-" if most are masked."""
    agreeing, valid = agreeing_bits(probe, other, shift)
    sums = np.array([agreeing, valid, np.ones_like(valid)], np.int32)
    for axis, cells in ((1, PICTURE_ROWS), (2, PICTURE_COLUMNS)):
        starts = np.unique(np.arange(cells) * sums.shape[axis] // cells)
        sums = np.add.reduceat(sums, starts, axis)
    agreeing_count, valid_count, size = sums
    tenths = np.minimum(10 * agreeing_count // np.maximum(valid_count, 1), 9).astype(str)
    return ["".join(row) for row in np.where(4 * valid_count < size, "-", tenths)]
