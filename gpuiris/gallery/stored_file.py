"""Reads the files that `Store.write` makes, and checks each block when it is first read.

A file on local storage is mapped. One on network storage is copied into memory, a block at a
time. No file stays open in either case.
"""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.templates import Array, Rows
from gpuiris.gallery import memory
from gpuiris.gallery.store import CHECKSUMS, Store, block_rows, checksum, digest_of

BUDGET: "memory.Budget[StoredFile]" = memory.Budget()


@dataclass(frozen=True)
class Dataset:
    """Where an array lies in its file."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    def view(self, content: Array) -> Array:
        return np.ndarray(self.shape, np.dtype(self.dtype), content.data, self.offset)


class StoredFile:
    """A file's header, and which of its blocks have been checked. Both outlast its memory.

    A file that has been deleted raises `FileNotFoundError`, whatever the storage calls that.
    `remedy` tells the user what to do about damage, and `digest` is the content expected.
    """

    def __init__(self, path: Path, remedy: str, digest: str | None = None) -> None:
        self.path, self._remedy = path, remedy
        self._open: OpenFile | None = None
        self._identity: tuple[int, int, int] | None = None
        self._unchecked: dict[str, Array] = {}
        with self.stream() as stream:
            try:
                with h5py.File(stream, "r") as file:
                    self.note = json.loads(file.attrs["note"])
                    self.origin = json.loads(file.attrs.get("origin", "null"))
                    self.digest: str = file.attrs["digest"].decode()
                    names = list(file[CHECKSUMS])
                    self.arrays = {name: _located(file, name) for name in names}
                    self.checksums = {name: _located(file, CHECKSUMS + name) for name in names}
            except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
                os.pread(stream.fileno(), 1, 0)  # if the storage is at fault, this says so
                raise self.damaged(str(error)) from error
            self._open = self._opened(stream)
        if digest not in (None, self.digest):
            raise self.damaged("it is not the file that the manifest names")

    def damaged(self, cause: str) -> DamagedFileError:
        return DamagedFileError(f"{self.path} is damaged ({cause}). {self._remedy}")

    @contextmanager
    def stream(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            if error.errno == errno.ESTALE:
                raise FileNotFoundError(errno.ENOENT, error.strerror, str(self.path)) from error
            if error.errno == errno.ENOMEM:
                raise GalleryError(
                    f"There is no address space left to read {self.path}; the file is not at "
                    "fault. Raise the limit on virtual memory (ulimit -v) or on the number of "
                    "maps (sysctl vm.max_map_count)."
                ) from error
            raise

    def open(self) -> "OpenFile":
        """The arrays. They stay readable for as long as the result is held."""
        if opened := self._open:
            return opened
        with self.stream() as stream:
            self._open = opened = self._opened(stream)
        return opened

    def _opened(self, stream: BinaryIO) -> "OpenFile":
        status = os.fstat(stream.fileno())
        if not status.st_size:
            raise self.damaged("it is empty")
        copied = memory.is_shared_storage(status.st_dev)
        for evicted in BUDGET.admit(self, status.st_size, copied):
            evicted._open = None
        if copied or _identity(status) != self._identity:
            self._identity = _identity(status)
            self._unchecked = {
                name: np.ones(table.shape, bool) for name, table in self.checksums.items()
            }
        return OpenFile(self, stream, status.st_size, copied, self._unchecked)


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _located(file: h5py.File, name: str) -> Dataset:
    dataset = h5py.h5d.open(file.id, name.encode())  # far quicker than `file[name]`
    shape = dataset.shape
    return Dataset(dataset.get_offset() if all(shape) else 0, shape, dataset.dtype.str)


class OpenFile(Store):
    """A stored file's arrays, in a map or, if `copied`, in memory that fills as it is read."""

    def __init__(
        self,
        file: StoredFile,
        stream: BinaryIO,
        size: int,
        copied: bool,
        unchecked: dict[str, Array],
    ) -> None:
        self.note, self.digest, self.copied = file.note, file.digest, copied
        # A copy with no memory, so that the two objects do not keep each other alive.
        self._file = copy(file)
        self._unchecked = unchecked
        if copied:
            self._content = memory.blank_memory(size)
        else:
            self._content = memory.map_file(stream.fileno(), size)
        readable = self._content.view()
        readable.flags.writeable = False
        try:
            self._arrays = {name: at.view(readable) for name, at in file.arrays.items()}
            self._checksums = {name: at.view(readable) for name, at in file.checksums.items()}
        except (TypeError, ValueError) as error:
            raise file.damaged("it is cut short") from error
        if copied:
            for name, table in file.checksums.items():
                self._copy(stream, table.offset, self._checksums[name].nbytes)
        if digest_of(self._arrays, self._checksums, self.note) != self.digest:
            raise file.damaged("its table of checksums is wrong")

    def _copy(self, stream: BinaryIO, offset: int, size: int) -> None:
        stream.seek(offset)
        stream.readinto(self._content[offset : offset + size].data)  # type: ignore[attr-defined]

    def _copy_blocks(self, name: str, blocks: Array) -> None:
        array, offset = self._arrays[name], self._file.arrays[name].offset
        size = block_rows(array)
        runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
        with self._file.stream() as stream:
            for run in runs:
                first, stop = int(run[0]) * size, (int(run[-1]) + 1) * size
                self._copy(stream, offset + array[:first].nbytes, array[first:stop].nbytes)

    def read(self, name: str, rows: Rows = slice(None)) -> Array:
        array, unchecked = self._arrays[name], self._unchecked[name]
        if not unchecked.any():
            return array
        size = block_rows(array)
        wanted = np.zeros_like(unchecked)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(array))
            wanted[start // size : -(-stop // size)] = True
        else:
            wanted[rows // size] = True
        blocks = np.flatnonzero(wanted & unchecked)
        if self.copied and len(blocks):
            self._copy_blocks(name, blocks)
        for block in blocks.tolist():
            if checksum(array[block * size : (block + 1) * size]) != self._checksums[name][block]:
                raise self._file.damaged(f"'{name}' fails its checksum from row {block * size}")
            unchecked[block] = False
        return array
