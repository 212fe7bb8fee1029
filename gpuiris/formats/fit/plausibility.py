"""Faults that show in templates by themselves. The input that creates a gallery has no other check.

Each test looks for a mark of the fault itself, not for the lack of something that iris codes have,
so that random bits and unusual encoders pass.
"""

from itertools import pairwise

import numpy as np

from gpuiris.core.templates import Array, Templates
from gpuiris.formats.arrays import AXES_ADVICE
from gpuiris.formats.fit.layouts import FILLED_BY_COLUMN, FLATTENED_BY_COLUMN, bit_orders
from gpuiris.formats.texture import correlation, signs

MIN_BITS = 1024  # in a sample; fewer say too little
CLEAR_CORRELATION = 0.15
INVERTED_FIRST_ROW = 0.45  # its share of valid bits, against that of the whole mask
TOOLS_SHAPES = {(20, 512), (40, 240), (64, 200), (64, 256)}  # of a template
INVERTED = "the masks look inverted. Invert them: here a set bit means valid"


def _along(bits: Array, axis: int, lag: int = 1) -> float:
    """The correlation of `signs` that lie `lag` apart on an axis."""
    moved = np.moveaxis(bits, axis, 0)
    return correlation(moved[lag:], moved[:-lag])


def _round_the_end(bits: Array, axis: int) -> float:
    """The correlation of the last and the first bits on an axis, which are neighbours in a ring."""
    return correlation(bits.take(-1, axis), bits.take(0, axis))


def _chance(count: float | np.integer) -> float:
    """A correlation of `count` random pairs of bits is all but certain to stay below this."""
    return float(5 / np.sqrt(max(count, 1)))


def mask_fault(templates: Templates) -> str | None:
    """Eyelids close in from the outside, however much they hide. So masks are surely inverted if
    they leave little valid, in wide patches, and next to nothing of the ring at the pupil."""
    codes, masks = templates.unpack()
    if templates.geometry.bits < MIN_BITS or not len(templates):
        return None
    valid_share = masks.mean()
    if codes.mean() > 0.65 and abs(valid_share - 0.5) < 0.03 and _along(2 * masks - 1, 2) > 0.15:
        return "the codes and the masks look swapped. Swap them back"
    if valid_share > 0.42 or masks[:, 0].mean() >= INVERTED_FIRST_ROW * valid_share:
        return None
    # Masks of fragile bits can be as small, but are speckled, where an eyelid is one wide patch.
    deviations = masks - np.float32(valid_share)
    further_on = np.roll(deviations, max(2, templates.columns // 32), axis=-1)
    return INVERTED if (deviations * further_on).mean() >= 0.35 * deviations.var() else None


def _alike_at_some_angle(first: Array, second: Array) -> float:
    """The correlation of two arrays of templates, with each pair at its best rotation."""
    by_angle = np.fft.irfft((np.fft.rfft(first) * np.fft.rfft(second).conj()).sum(axis=1))
    return float(by_angle.max(axis=1).sum()) / max(int(np.count_nonzero(first * second)), 1)


def _has_records_on_last_axis(bits: Array) -> bool:
    """True if the first axis runs round the eye. Each supposed record is then a column, which
    resembles the next one much more than the sixth on. Frames of one eye resemble each other
    however far apart they are, once they are rotated to fit."""
    if len(bits) < 8 or bits.shape[2] < 2:
        return False
    with_next = _along(bits, 0)
    if with_next < CLEAR_CORRELATION or _along(bits, 2) > 0.8 * with_next:
        return False
    pairs = [correlation(first, second) for first, second in pairwise(bits)]
    return min(pairs) > with_next / 4 and _alike_at_some_angle(bits[6:], bits[:-6]) < with_next / 2


def _has_columns_as_rows(bits: Array) -> bool:
    count, rows, columns = bits.shape
    down = _along(bits, 1)
    if rows < 64 or down < max(CLEAR_CORRELATION, _chance(bits.size)):
        return False
    rows_closure, columns_closure = _round_the_end(bits, 1), _round_the_end(bits, 2)
    if rows >= max(128, 2 * columns) and columns_closure < 0.4 * down:
        return True
    rows_form_a_ring = rows_closure > max(0.7 * down, 2 * _chance(count * columns))
    return rows_form_a_ring and columns_closure < 0.5 * rows_closure


def _bit_order_fault(bits: Array, templates: Templates) -> str | None:
    """In the right order, bits correlate across the edges of bytes as they do inside them."""

    def across_bytes(values: Array) -> float:
        return abs(correlation(values[..., 7:-1:8], values[..., 8::8]))

    inside_bytes = abs(correlation(bits[..., 3:-1:8], bits[..., 4::8]))
    if inside_bytes < CLEAR_CORRELATION:
        return None
    as_given, margin = across_bytes(bits), _chance(np.count_nonzero(bits) / 8)
    layouts = bit_orders(templates.geometry)
    undone = [across_bytes(layout.undo(bits)) for layout in layouts]
    if undone and max(undone) > 1.04 * as_given + margin:
        return f"it looks as if {layouts[int(np.argmax(undone))].fault}"
    return None


def _column_major_fault(bits: Array) -> str | None:
    count, rows, columns = bits.shape
    if rows < 8 or columns <= rows + 1:
        return None
    # Flattened by column, the true neighbours lie exactly one column's length apart.
    before, at_period, after = (_along(bits, 2, rows + step) for step in (-1, 0, 1))
    margin = _chance(np.count_nonzero(bits))
    if at_period > max(0.2, abs(before) + 0.08 + margin, abs(after) + 0.08 + margin):
        return f"it looks as if {FLATTENED_BY_COLUMN.fault}"
    # Filled by column, the bottom of each column goes on at the top of the next.
    down, onwards = _along(bits, 1), correlation(bits[:, -1, :-1], bits[:, 0, 1:])
    if min(down, onwards) > max(0.2, 2 * _chance(count * columns), abs(_along(bits, 2)) + 0.1):
        return f"it looks as if {FILLED_BY_COLUMN.fault}"
    return None


def code_fault(templates: Templates, consecutive: Templates) -> str | None:
    """Both are samples of one input: spread over it, and records that follow each other."""
    bits = signs(*templates.unpack())
    if np.count_nonzero(bits) < MIN_BITS:
        return None
    shape = f"(N, {templates.geometry.rows}, {templates.geometry.columns})"
    if _has_records_on_last_axis(signs(*consecutive.unpack())):
        return f"the records seem to run along the last axis of {shape}. {AXES_ADVICE}"
    if _has_columns_as_rows(bits):
        return f"the middle axis of {shape} seems to run round the eye. {AXES_ADVICE}"
    if templates.geometry.bits < MIN_BITS:
        return None
    # Copies of one template would make its chance correlations look significant.
    _, distinct = np.unique(
        templates.codes.reshape(len(bits), -1)[:, :32], return_index=True, axis=0
    )
    bits = bits[distinct]
    return _column_major_fault(bits) or _bit_order_fault(bits, templates)


def flat_list_fault(template: Templates) -> str | None:
    """For a 2-D array that was taken for one template. Neighbouring rows of a code are related."""
    rows, columns = template.geometry.rows, template.geometry.columns
    if (rows, columns) in TOOLS_SHAPES or template.geometry.bits < MIN_BITS or rows < 3:
        return None
    bits = signs(*template.unpack())
    shifted = (np.roll(bits, lag, 2) for lag in (0, 1, 2, 4, 8))
    related = (correlation(bits[:, gap:], other[:, :-gap]) for other in shifted for gap in (1, 2))
    if max(map(abs, related)) > CLEAR_CORRELATION:
        return None
    return (
        f"its {rows} rows of {columns} bits are unrelated, like a list of flattened codes. Reshape "
        f"it to (N, rows, columns), which for one template is (1, {rows}, {columns})"
    )
