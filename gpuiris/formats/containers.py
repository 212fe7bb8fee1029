"""`.npz`, `.npy` and `.h5` files as named arrays that are read or written a slice at a time."""

import math
import os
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

MAX_VIRTUAL_DEPTH = 4  # virtual datasets made of virtual datasets that are checked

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


def npy_start(path: Path, count: int) -> Array:
    """Up to `count` of the first values, flat. None of a pickled array's."""
    with path.open("rb") as stream:
        dtype = _npy_header(stream)[2]
        return np.empty(0) if dtype.hasobject else np.fromfile(stream, dtype, count)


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


def _source_path(holder: Path, name: str) -> Path | None:
    """The source file of a virtual dataset in the file `holder`, sought where HDF5 seeks it."""
    if name == ".":
        return holder
    relative = Path(Path(name).name if Path(name).is_absolute() else name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(holder.parent))
    folders = [*filter(None, prefixes.split(os.pathsep)), str(holder.parent), "."]
    paths = [Path(name)] if Path(name).is_absolute() else []
    paths += [Path(folder, relative) for folder in folders]
    return next((path for path in paths if path.is_file()), None)


def _require_readable(file: h5py.File, name: str, depth: int = 0) -> None:
    """HDF5 reports a missing filter as a failed read, and fills in for a missing source."""
    dataset = file.get(name)
    if dataset is None:
        link = file.get(name, getlink=True)
        where = link.filename if isinstance(link, h5py.ExternalLink) else file.filename
        raise InputError(f"the dataset '{name}' is missing from {where}. Copy that file again.")
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise InputError(f"'{name}' must be a dataset.")
    creation = dataset.id.get_create_plist()
    for number, _, _, label in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            raise InputError(
                f"'{name}' is compressed by the HDF5 filter {label.decode()[:40] or number}, which "
                "is not installed. Save it with gzip or uncompressed, or set HDF5_PLUGIN_PATH to "
                "the filter's folder; the package hdf5plugin has the common ones."
            )
    sources = dataset.virtual_sources() if dataset.is_virtual and depth < MAX_VIRTUAL_DEPTH else ()
    for source_file, source_name in dict.fromkeys((s.file_name, s.dset_name) for s in sources):
        if "%b" in source_file + source_name:  # a numbered series, which ends where its files do
            continue
        path = _source_path(Path(file.filename), source_file.replace("%%", "%"))
        if path is None:
            raise InputError(
                f"'{name}' is a virtual dataset, and its part {source_file} is missing. Put that "
                "file beside this one."
            )
        with h5py.File(path, "r", locking=False) as source:
            _require_readable(source, source_name.replace("%%", "%"), depth + 1)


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
            else:
                _require_readable(file, name)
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
