"""Reads what can still be trusted of a damaged file.

A single flipped bit is found by trying each against the checksum, and is put right.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery.documents import document_name
from gpuiris.gallery.manifest import RESTORE, Origin
from gpuiris.gallery.store import CHECKSUMS, block_checksums, block_rows, digest_of

# The search takes seconds for a block of 64 KiB, and grows with the square of the size.
MAX_MENDED_BYTES = 1 << 17
MAX_MENDED_BLOCKS = 4  # of one array


def _mend(content: bytearray, checksum: Callable[[bytearray], object], expected: object) -> bool:
    """Flip the one bit that gives `content` the expected checksum, if there is such a bit."""
    if len(content) <= MAX_MENDED_BYTES:
        for index, byte in enumerate(content):
            for bit in range(8):
                content[index] = byte ^ (1 << bit)
                if checksum(content) == expected:
                    return True
            content[index] = byte
    return False


def salvage_document(path: Path) -> tuple[Any, bool]:
    """A journal or a file of marks, and whether it was flawless."""
    text, kind = bytearray(path.read_bytes()), path.name.partition("-")[0]
    flawless = document_name(kind, text) == path.name
    if not flawless and not _mend(text, lambda mended: document_name(kind, mended), path.name):
        raise DamagedFileError(f"{path} is damaged (it fails its checksum). {RESTORE}")
    return json.loads(text), flawless


@dataclass(frozen=True)
class Salvaged:
    """`trusted` says which rows of each array pass their checksums."""

    arrays: dict[str, Array]
    trusted: dict[str, Array]
    flawless: bool


def _trusted_rows(array: Array, found: Array, stored: Array) -> Array:
    """Mends `array` where it can. `found` and `stored` are the checksums of its blocks."""
    trusted, blocks = np.ones(len(array), bool), list(chunks(len(array), block_rows(array)))
    damaged = np.flatnonzero(found != stored).tolist()
    for block in damaged:
        rows = blocks[block]
        content = bytearray(array[rows].tobytes())
        worth_trying = len(damaged) <= MAX_MENDED_BLOCKS
        if worth_trying and _mend(content, xxhash.xxh3_64_intdigest, int(stored[block])):
            array[rows] = np.frombuffer(content, array.dtype).reshape(array[rows].shape)
        else:
            trusted[rows] = False
    return trusted


class SuspectFile:
    """A file that `Store.write` made. It raises `DamagedFileError` if its header is lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._opened() as file:
            self.note = json.loads(file.attrs["note"])
            self.digest: str = file.attrs["digest"].decode()
            origin = json.loads(file.attrs.get("origin", "null"))
            self.origin = Origin(*origin) if origin else None
            self.shapes: dict[str, tuple[int, ...]] = {
                name: file[name].shape for name in file[CHECKSUMS]
            }
            self._checksums = {name: file[CHECKSUMS + name][...] for name in self.shapes}

    @property
    def name(self) -> str:
        """The name that goes with its content."""
        return f"{self.path.name.partition('-')[0]}-{self.digest}.h5"

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        with self.path.open("rb") as stream:
            try:
                with h5py.File(stream, "r") as file:
                    yield file
            except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
                if getattr(error, "errno", None):
                    raise  # the storage is at fault, and may recover
                raise DamagedFileError(f"{self.path} is damaged ({error}). {RESTORE}") from error

    def read(self) -> Salvaged:
        with self._opened() as file:
            arrays = {name: file[name][...] for name in self.shapes}
        stored = self._checksums
        # Without h5py's notes on the types of strings.
        arrays = {name: array.view(array.dtype.str) for name, array in arrays.items()}
        found = {name: block_checksums(array) for name, array in arrays.items()}
        agreeing = all(np.array_equal(found[name], stored[name]) for name in arrays)
        whole = digest_of(arrays, found, self.note) == self.digest
        if whole:
            stored = found  # at most the checksums are damaged
        trusted = {name: _trusted_rows(arrays[name], found[name], stored[name]) for name in arrays}
        return Salvaged(arrays, trusted, whole and agreeing and self.path.name == self.name)
