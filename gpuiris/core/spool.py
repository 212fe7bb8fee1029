"""Pieces of a table that are computed once and read many times, in bounded memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpuiris.core.templates import Array

MAX_HELD_BYTES = 1 << 27


class Spool:
    """Each piece is a list of arrays. Those that do not fit go to an unnamed file in `folder`."""

    def __init__(self, pieces: Iterable[list[Array]], folder: Path | None) -> None:
        self._held: list[list[Array]] = []
        self._spilled: list[tuple[int, int]] = []  # each piece's offset and number of arrays
        size = 0
        for piece in pieces:
            size += sum(array.nbytes for array in piece)
            if size <= MAX_HELD_BYTES:
                self._held.append(piece)
                continue
            if not self._spilled:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._spilled.append((self._file.tell(), len(piece)))
            for array in piece:
                np.save(self._file, array)

    def __iter__(self) -> Iterator[list[Array]]:
        yield from self._held
        for offset, count in self._spilled:
            self._file.seek(offset)
            yield [np.load(self._file) for _ in range(count)]
