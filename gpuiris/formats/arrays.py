"""Our label_shape input: named arrays, in memory or in a `.npz` or `.h5` file."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import MAX_LABEL_BYTES, Labels, Records
from gpuiris.core.templates import Geometry, Templates, chunks
from gpuiris.formats.containers import KEYS
from gpuiris.formats.values import BitReader, read_eyes, read_labels

MAX_RECORDS = 100_000_000  # in one file
MAX_SINGLE_COLUMNS = 1024  # a wider 2-D array is more likely a list of flattened codes
CHUNK_BYTES = 1 << 23
_MISSPELT = {"mask": "masks", "id": "ids", "subject": "subjects", "eye": "eyes"}


def _lazy(value: Any) -> Any:
    """Arrays in files stay there. Anything else becomes an array, with its labels' types kept."""
    if hasattr(value, "dtype") and not hasattr(value, "__array_ufunc__") and value.shape != ():
        return value
    if isinstance(value, list | tuple) and not any(np.ndim(item) for item in value[:1]):
        return np.array(value, object)
    return np.asarray(
        value[...] if hasattr(value, "dtype") and not hasattr(value, "item") else value
    )


class ArraySource:
    """Checks the shapes at once, and the values as it yields them."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if given.get("codes") is None:
            found = ", ".join(map(repr, list(given)[:10])) or "nothing"
            raise InputError(f"there is no array named 'codes'; found {found}.")
        for wrong, right in _MISSPELT.items():
            if wrong in given and right not in given:
                raise InputError(f"found '{wrong}' but no '{right}'. Rename it.")
        present = (name for name in KEYS if given.get(name) is not None)
        self._arrays = {name: _lazy(given[name]) for name in present}
        for name, array in self._arrays.items():
            if array.dtype.itemsize > 16 * MAX_LABEL_BYTES:
                raise InputError(f"'{name}' has items longer than {MAX_LABEL_BYTES} bytes.")
        self.encoder = self._scalar("encoder") or None
        columns = self._scalar("columns")
        if columns is not None and not (columns.isascii() and columns.isdigit()):
            raise InputError(f"'columns' must be a whole number, not {columns!r}.")
        self._read_shapes(None if columns is None else int(columns))

    def _scalar(self, name: str) -> str | None:
        if name not in self._arrays:
            return None
        if math.prod(self._arrays[name].shape) != 1:
            raise InputError(f"'{name}' must be a single value.")
        return str(read_labels(name, self._arrays.pop(name)[...].reshape(1))[0].decode())

    def _read_shapes(self, columns: int | None) -> None:
        arrays = self._arrays
        shape = arrays["codes"].shape
        for name in arrays.keys() & {"codes", "masks"}:
            if arrays[name].dtype.kind not in "biuf":
                raise InputError(f"'{name}' must hold numbers, not {arrays[name].dtype}.")
            if arrays[name].shape != shape:
                raise InputError(f"'masks' has shape {arrays[name].shape}, but 'codes' {shape}.")
        labels = [name for name in ("ids", "subjects", "eyes") if name in arrays]
        self.single = len(shape) == 2
        several = any(math.prod(arrays[name].shape) != 1 for name in labels)
        if len(shape) not in (2, 3) or (
            self.single and (several or (columns or shape[1]) > MAX_SINGLE_COLUMNS)
        ):
            raise InputError(
                f"'codes' has shape {shape}, which does not give each template's rows and "
                "columns. Reshape it to (N, rows, columns)."
            )
        self.geometry = Geometry(shape[-2], shape[-1] if columns is None else columns)
        self._packed_columns = None if columns == shape[-1] and columns != 1 else columns
        if self._packed_columns and shape[-1] != self.geometry.row_bytes:
            raise InputError(
                f"{columns} columns pack into {self.geometry.row_bytes} bytes, but the rows of "
                f"'codes' have {shape[-1]}. Pack with numpy.packbits(codes, axis=-1)."
            )
        self.count = 1 if self.single else shape[0]
        if self.count > MAX_RECORDS:
            raise InputError(f"{self.count:,} records is over {MAX_RECORDS:,} a file. Split it.")
        for name in labels:
            label_shape = arrays[name].shape
            if label_shape not in ((self.count,), (self.count, 1)) and (
                label_shape,
                self.count,
            ) != ((), 1):
                raise InputError(
                    f"'{name}' has shape {label_shape}, but there are {self.count} codes."
                )

    def __iter__(self) -> Iterator[Records]:
        """Ids are empty where the input has none."""
        geometry, codes = self.geometry, self._arrays["codes"]
        readers = {name: BitReader(name, self._packed_columns) for name in ("codes", "masks")}
        size = math.prod(codes.shape[-2:]) * codes.dtype.itemsize
        for rows in chunks(self.count, min(1 << 14, max(1, CHUNK_BYTES // size))):
            count = rows.stop - rows.start
            chunk = {
                name: np.asarray(array[... if self.count == 1 else rows])
                for name, array in self._arrays.items()
            }
            bits = {
                name: read.packed(chunk[name].reshape(count, *codes.shape[-2:]), rows.start)
                for name, read in readers.items()
                if name in chunk
            }
            if "masks" not in bits:
                row = np.packbits(np.ones(geometry.columns, bool))
                bits["masks"] = np.tile(row, (count, geometry.rows, 1))
            labels = vars(Labels.blank(count)) | {
                name: read_labels(name, chunk[name].ravel(), rows.start)
                for name in chunk.keys() & {"ids", "subjects"}
            }
            if "eyes" in chunk:
                labels["eyes"] = read_eyes(chunk["eyes"].ravel(), rows.start)
            for row in np.flatnonzero(labels["ids"] == b"")[:1] if "ids" in chunk else ():
                raise InputError(f"record {rows.start + row} has an empty id. Give it one.")
            yield Records(
                Templates(bits["codes"], bits["masks"], geometry.columns), Labels(**labels)
            )
