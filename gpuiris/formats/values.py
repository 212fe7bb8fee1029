"""Turns bits and labels, in the forms that users hold them, into the one form used inside."""

from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import LEFT, MAX_LABEL_BYTES, RIGHT, UNKNOWN_EYE
from gpuiris.core.templates import Array

_ALPHABETS = ({0, 1}, {0, 255}, {-1, 1})
_EYES = {"": UNKNOWN_EYE, "u": UNKNOWN_EYE, "unknown": UNKNOWN_EYE}
_EYES |= {"l": LEFT, "left": LEFT, "r": RIGHT, "right": RIGHT}


class BitReader:
    """Packs the chunks of one array, which must keep to one pair of values throughout."""

    def __init__(self, name: str, packed_columns: int | None) -> None:
        self._name, self._columns = name, packed_columns
        self._seen: set[Any] = set()

    def __call__(self, chunk: Array, first: int) -> Array:
        """`chunk` is (N, rows, columns or row bytes), and `first` the index of its first record."""
        if self._columns is None:
            return np.ascontiguousarray(np.packbits(self.bits(chunk, first), axis=-1))
        packed = np.array(chunk, np.uint8, order="C")
        if chunk.dtype != np.uint8 and (packed != chunk).any():
            raise InputError(f"packed '{self._name}' must be bytes, as numpy.packbits gives.")
        packed[..., -1] &= 0xFF << -self._columns % 8 & 0xFF
        return packed

    def bits(self, chunk: Array, first: int) -> Array:
        """An unpacked chunk as booleans."""
        if chunk.dtype == bool:
            return chunk
        low, high = chunk.min().item(), chunk.max().item()
        seen = self._seen | {low, high}
        if any(seen <= alphabet for alphabet in _ALPHABETS):
            ones: Array = chunk > 0
            between = chunk.dtype.kind == "f" or high - low > 1
            if not between or ((chunk == low) | (chunk == high)).all():
                self._seen = seen
                return ones
        # Blame the first value outside the alphabet that explains the most.
        strays = [~np.isin(chunk, list(pair)) for pair in _ALPHABETS if self._seen <= pair]
        stray = np.unravel_index(min(strays, key=np.count_nonzero).argmax(), chunk.shape)
        raise InputError(
            f"'{self._name}' holds the value {chunk[stray]} in record {first + stray[0]}. "
            "Bits must be 0/1, 0/255 or -1/+1; packed bytes need a scalar 'columns' beside them."
        )


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if value is None or value != value:  # NaN is how a table holds an empty cell
        return ""
    if isinstance(value, float):
        if not value.is_integer() or abs(value) >= 1 << 53:
            raise ValueError("a float is ambiguous as a label; store it as text")
        value = int(value)
    return str(value)


def read_labels(name: str, values: Any, first: int = 0) -> Array:
    """Text, bytes or whole numbers as UTF-8 byte strings."""
    labels = []
    for index, value in enumerate(values.tolist() if isinstance(values, np.ndarray) else values):
        try:
            label = (value if type(value) is str else _text(value)).encode()
            if len(label) > MAX_LABEL_BYTES or b"\0" in label:
                raise ValueError(f"labels are at most {MAX_LABEL_BYTES} bytes, with no NUL")
        except ValueError as error:
            raise InputError(
                f"'{name}' of record {first + index} is {repr(value)[:60]}: {error}."
            ) from None
        labels.append(label)
    return np.array(labels, "S")


def eye_number(name: str) -> int:
    if (eye := _EYES.get(name.strip().lower())) is None:
        raise InputError(f"{name!r} is not an eye. Use L or left, R or right, or leave it empty.")
    return eye


def read_eyes(values: Any, first: int = 0) -> Array:
    names, first_indexes, inverse = np.unique(read_labels("eyes", values, first), True, True)
    eyes = np.empty(len(names), np.uint8)
    for row, name in enumerate(names):
        try:
            eyes[row] = eye_number(name.decode())
        except InputError as error:
            raise InputError(f"'eyes' of record {first + first_indexes[row]}: {error}") from None
    return eyes[inverse]
