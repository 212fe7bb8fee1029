"""The wrong layouts in which templates are likely to come, each with the way to undo it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gpuiris.core.templates import Array, Geometry


@dataclass(frozen=True)
class Layout:
    """`undo` rearranges codes or masks of (N, rows, columns). `fault` completes "it looks as if".

    A layout that only `reorders_bands` leaves the correlations of most encoders' bits as they were.
    """

    fault: str
    undo: Callable[[Array], Array]
    reorders_bands: bool = False


def another_angle(shift: int) -> str:
    return f"the columns start at another angle (numpy.roll them by about {shift})"


def _reverse_in_groups(bits: Array, size: int) -> Array:
    return bits.reshape(*bits.shape[:2], -1, size)[..., ::-1].reshape(bits.shape)


def _reverse_bytes(bits: Array, word_bytes: int) -> Array:
    return bits.reshape(len(bits), -1, word_bytes, 8)[:, :, ::-1].reshape(bits.shape)


def bit_orders(geometry: Geometry) -> list[Layout]:
    """The ways of packing a row other than numpy.packbits's."""
    layouts = []
    if geometry.columns >= 16:
        whole = geometry.columns // 8 * 8

        def undo(bits: Array) -> Array:
            return np.concatenate([_reverse_in_groups(bits[..., :whole], 8), bits[..., whole:]], -1)

        fault = (
            "each byte has its least significant bit first (unpack with bitorder='little', and "
            "save those bits)"
        )
        layouts.append(Layout(fault, undo))
    for size in (16, 32, 64):
        if geometry.columns % size == 0 and geometry.columns > size:
            fault = f"the bytes of each {size}-bit word are reversed"
            layouts.append(Layout(fault, partial(_reverse_bytes, word_bytes=size // 8)))
            fault = f"the bits of each {size}-bit word are reversed"
            layouts.append(Layout(fault, partial(_reverse_in_groups, size=size)))
    return layouts


def _undo_flattened_by_column(bits: Array) -> Array:
    return bits.reshape(len(bits), bits.shape[2], bits.shape[1]).transpose(0, 2, 1)


def _undo_filled_by_column(bits: Array) -> Array:
    return bits.transpose(0, 2, 1).reshape(bits.shape)


FLATTENED_BY_COLUMN = Layout(
    "each template is column-major (undo that with reshape(N, columns, rows).transpose(0, 2, 1), "
    "for codes and masks)",
    _undo_flattened_by_column,
)
FILLED_BY_COLUMN = Layout(
    "row-major bits were reshaped column-major (undo that with transpose(0, 2, 1).reshape(N, "
    "rows, columns), for codes and masks)",
    _undo_filled_by_column,
)


def _undo_alternating_parts(bits: Array) -> Array:
    count, rows, columns = bits.shape
    return bits.reshape(count, rows // 2, columns, 2).transpose(0, 1, 3, 2).reshape(bits.shape)


def _undo_open_iris_reshape(bits: Array) -> Array:
    count, rows, columns = bits.shape
    return bits.reshape(count, rows // 4, columns, 4).transpose(0, 3, 1, 2).reshape(bits.shape)


def _row_orders(rows: int) -> list[Layout]:
    order = np.arange(rows)
    parts_swapped = "the real and imaginary rows are swapped"
    bands_reversed = "the bands run from the outside in"
    regrouped = "the rows are grouped in another way"
    orders = [("the rows are in reverse order", order[::-1], True)]
    if rows % 2 == 0:
        orders += [
            (parts_swapped, order ^ 1, False),
            (bands_reversed, order.reshape(-1, 2)[::-1], True),
            ("the two halves of the rows are swapped", np.roll(order, rows // 2), True),
            (regrouped, order.reshape(2, -1).T, False),
            (regrouped, order.reshape(-1, 2).T, False),
        ]
    if rows % 4 == 0 and rows >= 32:  # by filter, part and band, as open-iris's
        orders += [
            (parts_swapped, order.reshape(2, 2, -1)[:, ::-1], False),
            (bands_reversed, order.reshape(4, -1)[:, ::-1], True),
            (regrouped, order.reshape(4, -1).T, False),
            (regrouped, order.reshape(-1, 4).T, False),
            (regrouped, order.reshape(2, 2, -1).transpose(1, 0, 2), False),
        ]
    return [
        Layout(fault, partial(np.take, indices=new_order.ravel(), axis=1), reorders_bands)
        for fault, new_order, reorders_bands in orders
    ]


@cache
def likely_layouts(geometry: Geometry) -> list[Layout]:
    layouts = [
        *_row_orders(geometry.rows),
        Layout("the columns run the other way round", lambda bits: bits[..., ::-1]),
        *bit_orders(geometry),
        FLATTENED_BY_COLUMN,
        FILLED_BY_COLUMN,
    ]
    if geometry.rows % 2 == 0:
        fault = "real and imaginary bits alternate along the rows, as Masek's do"
        layouts.append(Layout(fault, _undo_alternating_parts))
    if geometry.rows % 4 == 0:
        fault = "open-iris's (16, 256, 2, 2) arrays were reshaped (give them as they are)"
        layouts.append(Layout(fault, _undo_open_iris_reshape))
    return layouts
