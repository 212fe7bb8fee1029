"""Named arrays with checksums, and how they are written as one immutable HDF5 file."""

import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xxhash

from gpuiris.core.files import replacing
from gpuiris.core.templates import Array, Rows, chunks

BLOCK_BYTES = 1 << 16  # each block of an array has a checksum
HEADER_BYTES = 1 << 14
CHECKSUMS = "checksums/"


def fingerprint(content: Any) -> str:
    """A short name for anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def block_rows(array: Array) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(array.shape[1:]) * array.itemsize))


def checksum(block: Array) -> int:
    return xxhash.xxh3_64_intdigest(block.reshape(-1).view(np.uint8).data)


def digest_of(arrays: Mapping[str, Array], checksums: Mapping[str, Array], note: Any) -> str:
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
        self._checksums = {name: block_checksums(array) for name, array in self._arrays.items()}
        self.digest = digest_of(self._arrays, self._checksums, self.note)

    def read(self, name: str, rows: Rows = slice(None)) -> Array:
        """The whole array, of which only `rows` may be used."""
        return self._arrays[name]

    def verify(self) -> None:
        for name in self._arrays:
            self.read(name)

    def write(self, path: Path, origin: Any = None) -> None:
        """`origin` is a JSON value that says who wrote the file. The digest does not cover it."""
        datasets = dict(self._arrays)
        datasets |= {CHECKSUMS + name: table for name, table in self._checksums.items()}
        # HDF5 does not recover from a failed write. So it only lays the file out, in memory, with
        # all its metadata in front. From format 1.10 on it keeps checksums of that metadata.
        header = io.BytesIO()
        options = {"libver": "v110", "alignment_interval": 64, "meta_block_size": HEADER_BYTES}
        with h5py.File(header, "w", **options) as file:
            file.attrs["note"] = np.bytes_(json.dumps(self.note))
            file.attrs["digest"] = np.bytes_(self.digest)
            file.attrs["origin"] = np.bytes_(json.dumps(origin))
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


def block_checksums(array: Array) -> Array:
    blocks = chunks(len(array), block_rows(array))
    return np.array([checksum(array[rows]) for rows in blocks], "<u8")


def _reserve(file: h5py.File, name: str, array: Array) -> int:
    """Allocate a contiguous dataset without filling it, and return its offset in the file."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    dataset = file.create_dataset(name, array.shape, array.dtype, dcpl=properties)
    return int(dataset.id.get_offset() or 0)
