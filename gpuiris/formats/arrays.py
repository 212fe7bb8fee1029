"""Our native input: named arrays, in memory or in a file."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import MAX_LABEL_BYTES, Labels, Records
from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.formats.tools import open_iris
from gpuiris.formats.values import BitReader, read_eyes, read_labels, read_subjects

MAX_RECORDS = 100_000_000  # in one file
MAX_SINGLE_COLUMNS = 1024  # a wider 2-D array is more likely a list of flattened codes
CHUNK_BYTES = 1 << 23
MAX_CHUNK_RECORDS = 1 << 14

LABELS = ("ids", "subjects", "eyes")
_ROLES = {name: name for name in ("codes", "masks", "columns", "encoder", *LABELS)}
_ROLES |= {"iris_codes": "codes", "mask_codes": "masks"}
_ROLES |= {"subject_ids": "subjects", "subject_id": "subjects"}
_ROLES |= {"eye_sides": "eyes", "eye_side": "eyes"}
_SINGULARS = {"id": "ids", "subject": "subjects", "eye": "eyes"}
_MASK_NAME = re.compile("mask|noise|occlu|valid", re.IGNORECASE)

AXES_ADVICE = (
    "The axes must be (N, rows, columns), with the columns running round the eye. Reorder them "
    "with numpy.transpose or MATLAB's permute, not with reshape. MATLAB's h5write reverses the "
    "axes, so give it (columns, rows, N)"
)


def role_of(name: object) -> str | None:
    """Which of our arrays goes by this name, in any case."""
    return _ROLES.get(str(name).lower())


def _by_role(given: Mapping[str, Any]) -> dict[str, Any]:
    # Where two names have one role, our own name comes last and wins.
    names = sorted(filter(role_of, given), key=lambda name: name == role_of(name))
    arrays = {str(role_of(name)): given[name] for name in names}
    if "codes" not in arrays:
        found = ", ".join(map(repr, list(given)[:10])) or "nothing"
        raise InputError(
            f"there is no array named 'codes'; found {found}. Name the iris codes 'codes', and "
            "their masks 'masks'."
        )
    for name in given:
        plural = _SINGULARS.get(name.lower())
        if plural and plural not in arrays:
            raise InputError(f"found '{name}' but no '{plural}'. Rename it.")
        if "masks" not in arrays and _looks_like_masks(name, given[name], arrays["codes"]):
            raise InputError(
                f"found '{name}' but no 'masks'. If it holds the masks, rename it, and invert it "
                "if a set bit marks noise: here a set bit means valid. If not, leave it out."
            )
    return arrays


def _looks_like_masks(name: str, array: Any, codes: Any) -> bool:
    if role_of(name):
        return False
    if _MASK_NAME.search(name):
        return len(array.shape) >= 2 or name.lower() == "mask"
    return bool(array.shape == codes.shape and "code" not in name.lower())


class NamedArrays:
    """Checks the shapes at once, and the values as it yields them.

    Each array has `shape`, `dtype` and slices of its first axis. `single` says that the codes are
    one template without the leading axis.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._arrays = _by_role(given)
        for name, array in self._arrays.items():
            if array.dtype.itemsize > 16 * MAX_LABEL_BYTES:
                raise InputError(f"'{name}' has items longer than {MAX_LABEL_BYTES} bytes.")
        self.has_masks = "masks" in self._arrays
        self.encoder = self._pop_scalar("encoder") or None
        columns = self._pop_scalar("columns")
        if columns is not None and not (columns.isascii() and columns.isdigit()):
            raise InputError(f"'columns' must be a whole number, not {columns!r}.")
        self._read_geometry(None if columns is None else int(columns))
        self._check_labels()

    def _pop_scalar(self, name: str) -> str | None:
        if name not in self._arrays:
            return None
        if math.prod(self._arrays[name].shape) > 1:
            raise InputError(f"'{name}' must be a single value.")
        return b"".join(read_labels(name, np.ravel(self._arrays.pop(name)[...]))).decode()

    def _read_geometry(self, columns: int | None) -> None:
        shape = self._arrays["codes"].shape
        for name in self._arrays.keys() & {"codes", "masks"}:
            array = self._arrays[name]
            if array.dtype.kind not in "biuf":
                raise InputError(f"'{name}' must hold numbers, not {array.dtype}.")
            if array.shape != shape:
                raise InputError(
                    f"'masks' has shape {array.shape}, but 'codes' {shape}. Give one mask bit "
                    "for each code bit, in the same layout."
                )
        open_iris_geometry = open_iris.geometry_of(shape[-4:])
        self._template_shape = shape[-4:] if open_iris_geometry else shape[-2:]
        leading = shape[: -len(self._template_shape)]
        self.single, self.count = not leading, leading[0] if leading else 1
        if len(leading) > 1 or len(shape) < 2:
            raise InputError(
                f"'codes' has shape {shape}, not (N, rows, columns). Put the axis that runs round "
                "the eye last, and merge any filters and parts into the rows. Give masks "
                "separately, as 'masks'."
            )
        if self.count > MAX_RECORDS:
            raise InputError(f"{self.count:,} records is over {MAX_RECORDS:,} a file. Split it.")
        self._packed_columns = None
        if open_iris_geometry:
            self.geometry = open_iris_geometry
            self.encoder = self.encoder or open_iris.encoder_name(self.geometry.columns)
            return
        labels = (self._arrays[name] for name in LABELS if name in self._arrays)
        several_labels = any(math.prod(array.shape) > 1 for array in labels)
        if self.single and (several_labels or (columns or shape[1]) > MAX_SINGLE_COLUMNS):
            raise InputError(
                f"'codes' has shape {shape}, which does not give each template's rows and "
                "columns. Reshape it to (N, rows, columns)."
            )
        self.geometry = Geometry(shape[-2], shape[-1] if columns is None else columns)
        if columns is not None and (columns != shape[-1] or columns == 1):
            self._packed_columns = columns
            if shape[-1] != self.geometry.row_bytes:
                raise InputError(
                    f"{columns} columns pack into {self.geometry.row_bytes} bytes, but the rows "
                    f"of 'codes' have {shape[-1]}. Pack with numpy.packbits(codes, axis=-1)."
                )

    def _check_labels(self) -> None:
        for name in LABELS:
            if name not in self._arrays:
                continue
            shape = self._arrays[name].shape
            if shape == (1, self.count):  # a row vector, from MATLAB
                self._arrays[name] = np.ravel(self._arrays[name][...])
            elif shape not in ((self.count,), (self.count, 1)) and (shape, self.count) != ((), 1):
                on_another_axis = math.prod(shape) in self._template_shape
                advice = AXES_ADVICE if on_another_axis else "Give one for each code"
                raise InputError(
                    f"'{name}' has shape {shape}, but there are {self.count} codes. {advice}."
                )

    def _read(self, name: str, rows: slice) -> Array:
        return np.asarray(self._arrays[name][... if self.count == 1 else rows])

    def _read_bits(self, name: str, reader: BitReader, rows: slice) -> Array:
        values = self._read(name, rows).reshape(-1, *self._template_shape)
        if len(self._template_shape) == 4:
            values = open_iris.as_rows(values)
        return reader.packed(values, rows.start)

    def _read_labels(self, rows: slice) -> Labels:
        blank = Labels.blank(rows.stop - rows.start)
        ids, subjects, eyes = blank.ids, blank.subjects, blank.eyes
        if "ids" in self._arrays:
            ids = read_labels("ids", self._read("ids", rows).ravel(), rows.start)
            if (ids == b"").any():
                row = rows.start + np.argmax(ids == b"")
                raise InputError(f"record {row} has an empty id. Give it one.")
        if "subjects" in self._arrays:
            subjects = read_subjects(self._read("subjects", rows).ravel(), rows.start)
        if "eyes" in self._arrays:
            eyes = read_eyes(self._read("eyes", rows).ravel(), rows.start)
        return Labels(ids, subjects, eyes)

    def __iter__(self) -> Iterator[Records]:
        """Ids are empty where the input has none."""
        code_reader = BitReader("codes", self._packed_columns)
        mask_reader = BitReader("masks", self._packed_columns)
        record_bytes = math.prod(self._template_shape) * self._arrays["codes"].dtype.itemsize
        chunk_size = min(MAX_CHUNK_RECORDS, max(1, CHUNK_BYTES // record_bytes))
        for rows in chunks(self.count, chunk_size):
            codes = self._read_bits("codes", code_reader, rows)
            if self.has_masks:
                masks = self._read_bits("masks", mask_reader, rows)
            else:
                all_valid = np.packbits(np.ones(self.geometry.columns, bool))
                masks = np.tile(all_valid, (*codes.shape[:2], 1))
            yield Records(Templates(codes, masks, self.geometry.columns), self._read_labels(rows))
