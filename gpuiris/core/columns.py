"""Tables whose columns are the fields of a dataclass."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from gpuiris.core.templates import Array, Rows


@dataclass(frozen=True)
class Columns:
    """Every field of a subclass is an array, and all are of one length."""

    def columns(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        """There must be at least one part."""
        columns = zip(*(part.columns().values() for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(next(iter(self.columns().values())))

    def __getitem__(self, rows: Rows) -> Self:
        return type(self)(*(column[rows] for column in self.columns().values()))


def looked_up(numbers: Array, keys: Array, values: Array) -> Array:
    """The value of each number that is among the sorted `keys`, and the others unchanged."""
    if not len(keys):
        return numbers
    indexes = np.minimum(np.searchsorted(keys, numbers), len(keys) - 1)
    return np.where(keys[indexes] == numbers, values[indexes], numbers)
