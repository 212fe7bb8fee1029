"""Where two templates agree, in cells too coarse to tell anything of either one's bits."""

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks

PICTURE_ROWS, PICTURE_COLUMNS = 5, 64
MASKED = 10  # a cell in which under a quarter of the bits are valid
CELL_CHARACTERS = np.frombuffer(b"0123456789-", np.uint8)


def _aligned(probes: Templates, others: Templates, shift: int) -> tuple[Array, Array]:
    """Row i against row i at one shift: the bits that agree, and those valid in both."""
    rotated = probes.rotated(shift)
    valid = rotated.masks & others.masks
    return Templates(~(rotated.codes ^ others.codes) & valid, valid, probes.columns).unpack()


def agreeing_bits(probe: Templates, other: Templates, shift: int) -> tuple[Array, Array]:
    """For two single templates at a shift: the bits that agree, and those valid in both."""
    agreeing, valid = _aligned(probe, other, shift)
    return agreeing[0], valid[0]


def _cell_counts(bits: Array) -> Array:
    """The set bits in each cell. A code with fewer rows or columns than cells has fewer cells."""
    _, rows, columns = bits.shape
    row_starts = np.unique(np.arange(PICTURE_ROWS) * rows // PICTURE_ROWS)
    column_starts = np.unique(np.arange(PICTURE_COLUMNS) * columns // PICTURE_COLUMNS)
    bands = [
        band.sum(axis=1, dtype=np.min_scalar_type(rows))
        for band in np.split(bits.view(np.uint8), row_starts[1:], axis=1)
    ]
    return np.add.reduceat(np.stack(bands, axis=1), column_starts, axis=2, dtype=np.int32)


def pictures(probes: Templates, others: Templates, shifts: Array) -> Array:
    """Row i of `probes`, at `shifts[i]`, against row i of `others`.

    The result is uint8 (N, cell rows, cell columns). A cell is the tenths of its valid bits that
    agree, from 0 to 9, or MASKED.
    """
    geometry = probes.geometry
    cell_bits = _cell_counts(np.ones((1, geometry.rows, geometry.columns), bool))[0]
    cells = np.empty((len(probes), *cell_bits.shape), np.uint8)
    for shift in np.unique(shifts).tolist():
        at_shift = np.flatnonzero(shifts == shift)
        for chunk in chunks(len(at_shift), geometry.chunk_rows):
            rows = at_shift[chunk]
            agreeing, valid = map(_cell_counts, _aligned(probes[rows], others[rows], shift))
            tenths = np.minimum(10 * agreeing // np.maximum(valid, 1), 9)
            cells[rows] = np.where(4 * valid < cell_bits, MASKED, tenths)
    return cells


def cell_text(cells: Array) -> list[str]:
    """A string for each row of a two-dimensional array of cells: digits, and "-" for MASKED."""
    return [row.tobytes().decode() for row in CELL_CHARACTERS[cells]]


def picture(probe: Templates, other: Templates, shift: int) -> list[str]:
    """The picture of two single templates, as a line of text for each row of cells."""
    return cell_text(pictures(probe, other, np.array([shift]))[0])
