"""Turns bits and labels, in the forms that users hold them, into the one form used inside."""

from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.missing import is_missing, without_missing
from gpuiris.core.records import LEFT, MAX_LABEL_BYTES, RIGHT, UNKNOWN_EYE
from gpuiris.core.templates import Array

_ALPHABETS = ({0, 1}, {0, 255}, {-1, 1})
_EYES = {"u": UNKNOWN_EYE, "l": LEFT, "left": LEFT, "r": RIGHT, "right": RIGHT}


class BitReader:
    """Packs the chunks of one array, which must keep to one pair of values throughout."""

    def __init__(self, name: str, packed_columns: int | None = None) -> None:
        self._name, self._packed_columns = name, packed_columns
        self._seen: set[Any] = set()

    def packed(self, chunk: Array, first: int) -> Array:
        """`chunk` is (N, rows, columns or row bytes), and `first` the index of its first record."""
        if self._packed_columns is None:
            return np.ascontiguousarray(np.packbits(self.bits(chunk, first), axis=-1))
        packed = np.array(chunk, np.uint8, order="C")
        if chunk.dtype != np.uint8 and (packed != chunk).any():
            raise InputError(f"packed '{self._name}' must be bytes, as numpy.packbits gives.")
        padding_bits = -self._packed_columns % 8
        packed[..., -1] &= (0xFF << padding_bits) & 0xFF
        return packed

    def bits(self, chunk: Array, first: int = 0) -> Array:
        """An unpacked chunk as booleans."""
        if chunk.dtype == bool:
            return chunk
        low, high = chunk.min().item(), chunk.max().item()
        seen = self._seen | {low, high}
        if any(seen <= alphabet for alphabet in _ALPHABETS):
            may_lie_between = chunk.dtype.kind == "f" or high - low > 1
            if not may_lie_between or ((chunk == low) | (chunk == high)).all():
                self._seen = seen
                return np.asarray(chunk > 0)
        # Name the first value outside the alphabet that explains the most.
        strays = [~np.isin(chunk, list(pair)) for pair in _ALPHABETS if self._seen <= pair]
        stray = np.unravel_index(min(strays, key=np.count_nonzero).argmax(), chunk.shape)
        is_packed = chunk.dtype == np.uint8 and len(np.unique(chunk)) > 16
        advice = (
            "If these are packed bytes, add a scalar 'columns', the number of bits in a row."
            if is_packed
            else "Bits must be 0/1, 0/255 or -1/+1."
        )
        raise InputError(
            f"'{self._name}' holds the value {chunk[stray]} in record {first + stray[0]}. {advice}"
        )


def on_host(value: Any) -> Any:
    """A PyTorch tensor or a CuPy array as NumPy's, wherever it lies. Anything else as it is."""
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    return value.get() if hasattr(value, "__cuda_array_interface__") else value


def template_bits(name: str, values: Array) -> Array:
    """One template's numbers as booleans."""
    if values.dtype.kind not in "biuf" or not values.size:
        raise InputError(f"'{name}' must hold bits as numbers.")
    return np.asarray(BitReader(name).bits(values[None])[0])


def _text(value: Any) -> str:
    """One label as text; empty if it is a missing value."""
    if hasattr(value, "tolist"):  # a NumPy scalar, a tensor, or a cell from MATLAB
        value = value.tolist()
    if isinstance(value, list):
        if len(value) > 1:
            raise ValueError("a label is one text or number")
        return _text(value[0]) if value else ""
    if isinstance(value, bytes):
        return value.decode()
    # pandas's NA cannot be compared, and is known by name so that pandas need not be imported.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return ""
    if isinstance(value, float):
        if not value.is_integer() or abs(value) >= 1 << 53:
            raise ValueError("a float is ambiguous as a label; store it as text")
        return str(int(value))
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
            cause = "labels must be UTF-8" if isinstance(error, UnicodeError) else error
            raise InputError(
                f"'{name}' of record {first + index} is {repr(value)[:60]}: {cause}."
            ) from None
        labels.append(label)
    return np.array(labels, "S")


def read_subjects(values: Any, first: int = 0) -> Array:
    """As `read_labels`, but a word such as NA is no subject: it would make one person of many."""
    return without_missing(read_labels("subjects", values, first))


def eye_number(name: str) -> int:
    eye = UNKNOWN_EYE if is_missing(name) else _EYES.get(name.strip().lower())
    if eye is None:
        raise InputError(f"{name!r} is not an eye. Use L or left, R or right, or leave it empty.")
    return eye


def read_eyes(values: Any, first: int = 0) -> Array:
    names, first_rows, name_of_row = np.unique(
        read_labels("eyes", values, first), return_index=True, return_inverse=True
    )
    eyes = np.empty(len(names), np.uint8)
    for index, name in enumerate(names):
        try:
            eyes[index] = eye_number(name.decode())
        except InputError as error:
            raise InputError(f"'eyes' of record {first + first_rows[index]}: {error}") from None
    return eyes[name_of_row]
