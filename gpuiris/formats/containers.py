"""`.npz` and `.h5` files as named arrays that are read or written a slice at a time."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import make_folder, replacing
from gpuiris.core.templates import Array

KEYS = ("codes", "masks", "columns", "ids", "subjects", "eyes", "encoder")


class _Member:
    """An array inside a zip file. Slices of its first axis must be read in order."""

    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        npy = np.lib.format
        modern = npy.read_magic(stream) > (1, 0)
        header = npy.read_array_header_2_0 if modern else npy.read_array_header_1_0
        self.shape, self._fortran, self.dtype = header(stream)
        if self.dtype.hasobject:
            raise InputError(
                f"'{name}' is a pickled array, which is unsafe to load. Save it with a plain "
                "type, such as astype(str) for labels."
            )
        if math.prod(self.shape) * self.dtype.itemsize != size - stream.tell():
            raise InputError(f"'{name}' does not hold the {self.shape} that its header claims.")
        self._stream = stream
        self._whole: Array | None = None

    def __getitem__(self, rows: Any) -> Array:
        if self._fortran:
            if self._whole is None:  # no row is contiguous, so map an unpacked, unnamed copy
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(self._stream, copy)
                    copy.flush()
                    self._whole = np.memmap(copy, self.dtype, "r", 0, self.shape, "F")
            return np.asarray(self._whole[rows])
        shape = self.shape if rows is ... else (rows.stop - rows.start, *self.shape[1:])
        return np.ndarray(
            shape, self.dtype, self._stream.read(math.prod(shape) * self.dtype.itemsize)
        )


@contextmanager
def open_npz(path: Path, keys: Sequence[str] = KEYS) -> Iterator[Mapping[str, Any]]:
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        arrays: dict[str, Any] = {}
        for info in archive.infolist():
            # Opening a member checks its name, so a damaged one cannot pass for an unused array.
            name = info.filename.removesuffix(".npy")
            stream = stack.enter_context(archive.open(info))
            arrays[name] = _Member(name, stream, info.file_size) if name in keys else None
        yield arrays


@contextmanager
def open_h5(path: Path) -> Iterator[Mapping[str, Any]]:
    with h5py.File(path, "r", locking=False) as file:
        arrays = {name: file.attrs[name] for name in ("columns", "encoder") if name in file.attrs}
        for name in file:
            arrays[name] = item = file[name] if name in KEYS else None
            if item is not None and (not isinstance(item, h5py.Dataset) or item.shape is None):
                raise InputError(f"'{name}' must be a dataset.")
        yield arrays


def write_npz(path: Path, count: int, arrays: Mapping[str, Array | Iterable[Array]]) -> None:
    """An array may come as chunks of one type, at least one, with `count` rows in all."""
    make_folder(path.parent)
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, np.ndarray):
                    np.lib.format.write_array(member, array)
                    continue
                for index, chunk in enumerate(array):
                    if index == 0:
                        header = np.lib.format.header_data_from_array_1_0(
                            np.ascontiguousarray(chunk)
                        )
                        header["shape"] = (count, *chunk.shape[1:])
                        np.lib.format.write_array_header_1_0(member, header)
                    member.write(chunk.tobytes())
