"""Turns bits and labels, in the forms that users hold them, into the one form used inside."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.missing import is_missing
from gpuiris.core.records import LEFT, MAX_LABEL_BYTES, RIGHT, UNKNOWN_EYE
from gpuiris.core.subject_names import plain_name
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


def _whole_number(value: float | np.floating) -> str:
    """A float as a label. Past its precision, neighbouring numbers have been rounded to one."""
    if not float(value).is_integer():
        raise ValueError("a fraction is ambiguous as a label; store it as text")
    if abs(float(value)) >= 2.0 ** (np.finfo(type(value)).nmant + 1):
        raise ValueError(
            f"{np.dtype(type(value))} rounds numbers of this size, so that different ones look "
            "alike. Store the original numbers as text or as integers"
        )
    return str(int(value))


def _text(value: Any) -> str:
    """One label as text; empty if it is a missing value."""
    value = on_host(value)
    if isinstance(value, np.ndarray | list):  # a tensor, or a cell from MATLAB
        items = label_items(value.ravel()) if isinstance(value, np.ndarray) else value
        if len(items) > 1:
            raise ValueError("a label is one text or number")
        return _text(items[0]) if items else ""
    if isinstance(value, bytes):
        return value.decode()
    # pandas's NA cannot be compared, and is known by name so that pandas need not be imported.
    if value is None or type(value).__name__ == "NAType" or value != value:
        return ""
    return _whole_number(value) if isinstance(value, float | np.floating) else str(value)


def label_items(values: Array) -> list[Any]:
    """A flat array as a list, with None where it is masked. Floats keep their type, which says how
    many of their digits are exact."""
    if values.dtype.kind != "f":
        return list(values.tolist())
    return list(np.ma.filled(values, np.nan))


def read_labels(name: str, values: Any, first: int = 0, tidy: Callable[[str], str] = str) -> Array:
    """Text, bytes or whole numbers as UTF-8 byte strings."""
    labels = []
    for index, value in enumerate(
        label_items(values) if isinstance(values, np.ndarray) else values
    ):
        try:
            label = tidy(value if type(value) is str else _text(value)).encode()
            if len(label) > MAX_LABEL_BYTES or b"\0" in label:
                raise ValueError(f"labels are at most {MAX_LABEL_BYTES} bytes, with no NUL")
        except ValueError as error:
            cause = "labels must be UTF-8" if isinstance(error, UnicodeError) else error
            shown = repr(value.item() if isinstance(value, np.generic) else value)
            raise InputError(
                f"'{name}' of record {first + index} is {shown[:60]}: {cause}."
            ) from None
        labels.append(label)
    return np.array(labels, "S")


def read_subjects(values: Any, first: int = 0) -> Array:
    """As `read_labels`, each in its one spelling. A word such as NA is no subject."""
    return read_labels("subjects", values, first, plain_name)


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
