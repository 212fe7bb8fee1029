"""`.npz`, `.npy` and `.h5` files as named arrays that are read or written a slice at a time."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeAlias

import h5py
import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import make_folder, replacing
from gpuiris.core.templates import Array

# Says from an array's name whether it will be read. Of the others, only the shape is given.
Wanted: TypeAlias = Callable[[str], object]


@dataclass(frozen=True)
class Unread:
    """An array that is not loaded. `shape` is empty for anything that is no array."""

    shape: tuple[int, ...] = ()


def _npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    is_version_1 = npy.read_magic(stream) == (1, 0)
    return (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(stream)


class NpyStream:
    """An array in NumPy's format, of `size` bytes. Slices of its first axis must come in order."""

    def __init__(self, name: str, stream: IO[bytes], size: int) -> None:
        self.shape, self._fortran_order, self.dtype = _npy_header(stream)
        if self.dtype.hasobject:
            raise InputError(
                f"'{name}' is a pickled array, which is unsafe to load. Save it with a plain "
                "type: astype(str) for labels, or numpy.stack for a list of templates."
            )
        if math.prod(self.shape) * self.dtype.itemsize != size - stream.tell():
            raise InputError(
                f"'{name}' does not hold the {self.shape} that its header claims. The file may "
                "be truncated; save or copy it again."
            )
        self._stream = stream
        self._mapped: Array | None = None

    def __getitem__(self, rows: Any) -> Array:
        if self._fortran_order:
            # No record is contiguous, so map an uncompressed copy in an unnamed file.
            if self._mapped is None:
                with tempfile.TemporaryFile() as copy:
                    shutil.copyfileobj(self._stream, copy)
                    copy.flush()
                    self._mapped = np.memmap(copy, self.dtype, "r", 0, self.shape, "F")
            return np.asarray(self._mapped[rows])
        shape = self.shape if rows is ... else (rows.stop - rows.start, *self.shape[1:])
        content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        return np.ndarray(shape, self.dtype, content)


@contextmanager
def open_npz(path: Path, wanted: Wanted) -> Iterator[Mapping[str, Any]]:
    with ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(path))
        arrays: dict[str, Any] = {}
        for info in archive.infolist():
            # Opening a member checks its name, so a damaged one cannot pass for an unused array.
            stream = stack.enter_context(archive.open(info))
            name = info.filename.removesuffix(".npy")
            if wanted(name):
                arrays[name] = NpyStream(name, stream, info.file_size)
            else:
                arrays[name] = Unread(_npy_header(stream)[0] if name != info.filename else ())
        yield arrays


@contextmanager
def open_npy(paths: Mapping[str, Path]) -> Iterator[Mapping[str, Any]]:
    """One file for each name."""
    with ExitStack() as stack:
        yield {
            name: NpyStream(path.name, stack.enter_context(path.open("rb")), path.stat().st_size)
            for name, path in paths.items()
        }


def npy_shape(path: Path) -> tuple[int, ...]:
    with path.open("rb") as stream:
        return _npy_header(stream)[0]


class _MatlabDataset:
    """A matrix that MATLAB saved as HDF5, with the axes back in the order that MATLAB shows."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset = dataset
        self.shape, self.dtype = dataset.shape[::-1], dataset.dtype

    def __getitem__(self, rows: Any) -> Array:
        return np.asarray(self._dataset[...] if rows is ... else self._dataset[..., rows]).T


def _matlab_variable(name: str, dataset: h5py.Dataset) -> Any:
    """MATLAB's -v7.3 keeps text as UTF-16 numbers, and a cell array as references to datasets."""
    kind = np.asarray(dataset.attrs["MATLAB_class"]).astype(str).item()
    if dataset.attrs.get("MATLAB_empty"):
        return np.array([""])
    if kind == "char":
        lines = dataset[...].T.astype("<u2")
        return np.array([line.tobytes().decode("utf-16-le").rstrip() for line in lines])
    if kind == "cell":
        cells = np.empty(dataset.size, object)
        for index, reference in enumerate(dataset[...].ravel()):
            cells[index] = _matlab_variable(name, dataset.file[reference])[...]
        return cells
    if "MATLAB_object_decode" in dataset.attrs:
        raise InputError(f"'{name}' is a MATLAB {kind} object. Save cellstr({name}) instead.")
    return _MatlabDataset(dataset)


@contextmanager
def open_h5(path: Path, wanted: Wanted) -> Iterator[Mapping[str, Any]]:
    with h5py.File(path, "r", locking=False) as file:
        arrays = {name: file.attrs[name] for name in ("columns", "encoder") if name in file.attrs}
        for name in file:
            item = file.get(name)
            is_dataset = isinstance(item, h5py.Dataset) and item.shape is not None
            from_matlab = is_dataset and "MATLAB_class" in item.attrs
            if not wanted(name):
                shape = item.shape if is_dataset else ()
                arrays[name] = Unread(shape[::-1] if from_matlab else shape)
            elif not is_dataset:
                raise InputError(f"'{name}' must be a dataset.")
            else:
                arrays[name] = _matlab_variable(name, item) if from_matlab else item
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
                    member.write(np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data)
