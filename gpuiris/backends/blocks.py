"""Blocks: the gallery as a backend sees it, a few neighbouring segments at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from gpuiris.core.templates import Array, Rows, Templates


class Part(Protocol):
    """Records that are numbered from `first`. A gallery's segment is one."""

    @property
    def first(self) -> int: ...

    @property
    def digest(self) -> str | None:
        """Names the content; None if it has no lasting name."""

    @property
    def valid_bits(self) -> Array: ...

    def __len__(self) -> int: ...

    def templates(self, rows: Rows = ...) -> Templates:
        """All the templates, of which only `rows` may be used."""


class Index(Protocol):
    def read(self, name: str, rows: Rows = ...) -> Array:
        """The whole array, of which only `rows` may be used."""


@dataclass(frozen=True)
class MemoryPart:
    """Templates that are in no gallery."""

    held: Templates
    first: int = 0
    digest: str | None = None

    @property
    def valid_bits(self) -> Array:
        return self.held.valid_bits

    def __len__(self) -> int:
        return len(self.held)

    def templates(self, rows: Rows = slice(None)) -> Templates:
        return self.held


def _no_index(part: Any) -> Index:
    raise LookupError("this block has no index")


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive parts, whose rows are numbered from zero across all of them.

    A backend may keep a block's arrays resident under its `key`. `index_of(part)` opens a part's
    index, and `index_name` tells it from other indexes of that part. `search` names the search
    that the block belongs to: what other searches left resident makes way for it. A block that
    is not `lasting` carries a backend's `copies` itself, so that they go when it does.
    """

    parts: Sequence[Part]
    search: Hashable = None
    index_name: Hashable = None
    index_of: Callable[[Any], Index] = _no_index
    copies: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, templates: Templates, first: int = 0) -> "Block":
        return cls([MemoryPart(templates, first)])

    @property
    def first(self) -> int:
        """The number of the first record."""
        return self.parts[0].first

    @property
    def stop(self) -> int:
        return self.parts[-1].first + len(self.parts[-1])

    def __len__(self) -> int:
        return self.stop - self.first

    @cached_property
    def key(self) -> Hashable:
        """Names the content. Parts without a digest get a key that no other block shares."""
        return self.first, *(part.digest or object() for part in self.parts)

    @property
    def lasting(self) -> bool:
        """Whether a later call can meet the same content again."""
        return self.parts[0].digest is not None

    def only(self, part: Part) -> "Block":
        return Block([part], self.search, self.index_name, self.index_of)


Holder = TypeVar("Holder", Part, Block)


def split_by_part(parts: Sequence[Holder], numbers: Array) -> Iterator[tuple[Holder, Array]]:
    """Each part or block that holds any of the records `numbers`, and their indexes in `numbers`.

    The indexes keep their order.
    """
    positions = np.searchsorted([part.first for part in parts], numbers, "right") - 1
    order = np.argsort(positions.astype(np.min_scalar_type(len(parts))), kind="stable")
    for indexes in np.split(order, np.flatnonzero(np.diff(positions[order])) + 1):
        if len(indexes):
            yield parts[positions[indexes[0]]], indexes


def parts_of(blocks: Sequence[Block]) -> list[Part]:
    return [part for block in blocks for part in block.parts]


def one_by_one(blocks: Sequence[Block]) -> list[Block]:
    """Each part as a block of its own."""
    return [block.only(part) for block in blocks for part in block.parts]
