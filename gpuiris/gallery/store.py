"""Immutable HDF5 files of contiguous arrays, mapped for reading and checked block by block."""

import io
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.files import replacing
from gpuiris.core.templates import Array, Rows, chunks

BLOCK_BYTES = 1 << 16
HEADER_BYTES = 1 << 14
CHECKSUMS = "checksums/"


def fingerprint(content: Any) -> str:
    """A short name for anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _block_rows(array: Array) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.itemsize))


def _checksum(block: Array) -> int:
    return xxhash.xxh3_64_intdigest(block.reshape(-1).view(np.uint8).data)


def _digest(arrays: Mapping[str, Array], checksums: Mapping[str, Array], note: Any) -> str:
    parts = {
        name: (array.dtype.str, array.shape, xxhash.xxh3_128_hexdigest(checksums[name].tobytes()))
        for name, array in arrays.items()
    }
    return fingerprint([parts, note])


class Store:
    """Named arrays and a JSON note. `digest` names the whole content."""

    def __init__(self, arrays: Mapping[str, Array], note: Any = None) -> None:
        self._arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        self.note = json.loads(json.dumps(note))
        self._checksums = {
            name: np.array([_checksum(a[rows]) for rows in chunks(len(a), _block_rows(a))], "<u8")
            for name, a in self._arrays.items()
        }
        self.digest = _digest(self._arrays, self._checksums, self.note)

    def read(self, name: str, rows: Rows = slice(None)) -> Array:
        """The whole array, of which only `rows` may be used."""
        return self._arrays[name]

    def write(self, path: Path) -> None:
        datasets = self._arrays | {CHECKSUMS + name: t for name, t in self._checksums.items()}
        # HDF5 does not recover from a failed write, so it only lays the file out, in memory, with
        # all its metadata in front. From format 1.10 on it keeps checksums of that metadata.
        header = io.BytesIO()
        options = {"libver": "v110", "alignment_interval": 64, "meta_block_size": HEADER_BYTES}
        with h5py.File(header, "w", **options) as file:
            file.attrs["note"] = np.bytes_(json.dumps(self.note))
            file.attrs["digest"] = np.bytes_(self.digest)
            file.create_group(CHECKSUMS)
            offsets = [_reserve(file, name, array) for name, array in datasets.items()]
            file.flush()
            size = file.id.get_filesize()
        with replacing(path) as draft, draft.open("wb") as stream:
            stream.write(header.getbuffer())
            for offset, array in zip(offsets, datasets.values(), strict=True):
                stream.seek(offset)
                stream.write(array.reshape(-1).view(np.uint8).data)
            stream.truncate(size)


def _reserve(file: h5py.File, name: str, array: Array) -> int:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    dataset = file.create_dataset(name, array.shape, array.dtype, dcpl=properties)
    return int(dataset.id.get_offset() or 0)


class MappedStore(Store):
    """A store on disk. Each block is checked the first time that it is read."""

    def __init__(self, path: Path, remedy: str, digest: str | None = None) -> None:
        self._path, self._remedy = path, remedy
        with path.open("rb") as stream:
            try:
                memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
                with h5py.File(stream, "r") as file:
                    self.note = json.loads(file.attrs["note"])
                    self.digest = file.attrs["digest"].decode()
                    names = list(file[CHECKSUMS])
                    self._arrays = {name: _map(memory, file[name]) for name in names}
                    self._checksums = {name: _map(memory, file[CHECKSUMS + name]) for name in names}
            except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
                raise self._damaged(str(error)) from error
        if _digest(self._arrays, self._checksums, self.note) != self.digest:
            raise self._damaged("its table of checksums is wrong")
        if digest not in (None, self.digest):
            raise self._damaged("it is not the file that the manifest names")
        self._unchecked = {name: np.ones(len(t), bool) for name, t in self._checksums.items()}

    def _damaged(self, cause: str) -> DamagedFileError:
        return DamagedFileError(f"{self._path} is damaged ({cause}). {self._remedy}")

    def read(self, name: str, rows: Rows = slice(None)) -> Array:
        array, unchecked = self._arrays[name], self._unchecked[name]
        if not unchecked.any():
            return array
        size = _block_rows(array)
        wanted = np.zeros_like(unchecked)
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(array))
            wanted[start // size : -(-stop // size)] = True
        else:
            wanted[rows // size] = True
        for block in np.flatnonzero(wanted & unchecked).tolist():
            if _checksum(array[block * size : (block + 1) * size]) != self._checksums[name][block]:
                raise self._damaged(f"'{name}' fails its checksum from row {block * size}")
            unchecked[block] = False
        return array

    def verify(self) -> None:
        for name in self._arrays:
            self.read(name)


def _map(memory: mmap.mmap, dataset: h5py.Dataset) -> Array:
    offset = dataset.id.get_offset() if dataset.size else 0
    return np.ndarray(dataset.shape, np.dtype(dataset.dtype.str), memory, offset)
