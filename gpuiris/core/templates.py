"""Iris templates as packed bits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpuiris.core.errors import InputError

Array: TypeAlias = NDArray[Any]
Rows: TypeAlias = slice | Array

MAX_BITS = 1 << 20


def count_bits(packed: Array) -> Array:
    """Set bits in each item along the first axis of a uint8 array, as int32."""
    flat = np.ascontiguousarray(packed).reshape(len(packed), math.prod(packed.shape[1:]))
    if flat.shape[1] % 8 == 0:
        flat = flat.view(np.uint64)
    counts: Array = np.bitwise_count(flat).sum(axis=1, dtype=np.int32)
    return counts


def chunks(count: int, size: int, start: int = 0) -> list[slice]:
    """Consecutive slices of at most `size` items that cover `start` to `count`."""
    return [slice(first, min(first + size, count)) for first in range(start, count, size)]


def index_in_run(values: Array) -> Array:
    """Each value's index within its run of equal neighbours: [7, 7, 3, 7] gives [0, 1, 0, 0]."""
    indexes = np.arange(len(values))
    run_starts = np.maximum.accumulate(np.where(values[1:] != values[:-1], indexes[1:], 0))
    indexes[1:] -= run_starts
    return indexes


@dataclass(frozen=True)
class Geometry:
    """The shape of a code. Rotating the eye rolls each row along the columns."""

    rows: int
    columns: int

    def __post_init__(self) -> None:
        if min(self.rows, self.columns) < 1 or self.bits > MAX_BITS:
            raise InputError(f"a template of {self} bits is outside the limit of 1 to {MAX_BITS:,}")

    def __str__(self) -> str:
        return f"{self.rows} x {self.columns}"

    @property
    def bits(self) -> int:
        return self.rows * self.columns

    @property
    def row_bytes(self) -> int:
        return -(-self.columns // 8)

    @property
    def code_bytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def chunk_rows(self) -> int:
        """How many templates to unpack at a time, so that they stay in the processor's cache."""
        return max(1, (1 << 21) // self.bits)


@dataclass(frozen=True, eq=False)
class Templates:
    """Codes and masks as uint8 (N, rows, row_bytes), packed by `numpy.packbits` along each row.

    A set mask bit means valid. The mask bits that pad a row to whole bytes are zero. The arrays
    must not change once `valid_bits` has been read.
    """

    codes: Array
    masks: Array
    columns: int

    @classmethod
    def pack(cls, codes: Array, masks: Array) -> Templates:
        """From boolean arrays of shape (N, rows, columns)."""
        packed = (np.ascontiguousarray(np.packbits(bits, axis=-1)) for bits in (codes, masks))
        return cls(next(packed), next(packed), codes.shape[-1])

    @classmethod
    def counted(cls, codes: Array, masks: Array, columns: int, valid_bits: Array) -> Templates:
        """With `valid_bits` known, so that asking for it reads no mask."""
        templates = cls(codes, masks, columns)
        templates.__dict__["valid_bits"] = valid_bits
        return templates

    @classmethod
    def join(cls, parts: Sequence[Templates]) -> Templates:
        codes = np.concatenate([part.codes for part in parts])
        return cls(codes, np.concatenate([part.masks for part in parts]), parts[0].columns)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> Templates:
        return Templates(self.codes[rows], self.masks[rows], self.columns)

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.codes.shape[1], self.columns)

    @cached_property
    def valid_bits(self) -> Array:
        return count_bits(self.masks)

    def unpack(self) -> tuple[Array, Array]:
        """Codes and masks as boolean arrays of shape (N, rows, columns)."""
        codes = np.unpackbits(self.codes, axis=-1, count=self.columns).view(bool)
        return codes, np.unpackbits(self.masks, axis=-1, count=self.columns).view(bool)

    def hiding(self, hidden: Array) -> Templates:
        """With an empty mask wherever `hidden` is true, so that those templates match nothing."""
        if not hidden.any():
            return self
        return Templates(self.codes, self.masks * ~hidden[:, None, None], self.columns)

    def rotated(self, shift: int) -> Templates:
        """With each row rolled by `shift` columns toward its end."""
        if self.columns % 8:
            codes, masks = self.unpack()
            return Templates.pack(np.roll(codes, shift, axis=-1), np.roll(masks, shift, axis=-1))
        return Templates(_roll_bits(self.codes, shift), _roll_bits(self.masks, shift), self.columns)


def _roll_bits(packed: Array, shift: int) -> Array:
    """Roll rows that fill whole bytes, without unpacking them."""
    whole_bytes, bits = divmod(int(shift), 8)
    rolled: Array = np.roll(packed, whole_bytes, axis=-1)
    if bits:
        # NumPy multiplies bytes faster than it shifts them left.
        rolled = rolled >> bits | np.roll(rolled, 1, axis=-1) * np.uint8(1 << 8 - bits)
    return rolled
