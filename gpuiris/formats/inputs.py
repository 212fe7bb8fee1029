"""Finds the inputs that a user names, and reads them as chunks of records."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpuiris.errors import InputError
from gpuiris.files import PathLike
from gpuiris.formats.arrays import ArraySource
from gpuiris.formats.containers import open_h5, open_npz
from gpuiris.formats.values import read_labels
from gpuiris.records import Records
from gpuiris.templates import Array

Input: TypeAlias = PathLike | Mapping[str, Any] | Array

OPENERS = {".npz": open_npz, ".h5": open_h5, ".hdf5": open_h5}
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError, OSError),
    *(ValueError, TypeError, KeyError, RuntimeError),
)


@dataclass(frozen=True)
class Source:
    """One file or set of arrays. `stem` starts the ids of records that have none."""

    name: str
    stem: str | None
    _open: Callable[[], AbstractContextManager[Mapping[str, Any]]]

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        except _UNREADABLE as error:
            raise InputError(
                f"{self.name} cannot be read ({error}). It may be truncated or of another "
                "format; save or copy it again."
            ) from error

    def header(self) -> ArraySource:
        """The geometry, count and encoder."""
        with self._blamed(), self._open() as arrays:
            return ArraySource(arrays)

    def chunks(self, first_number: int) -> Iterator[Records]:
        """Arrays in memory without ids are numbered from `first_number`."""
        with self._blamed(), self._open() as arrays:
            source, first = ArraySource(arrays), 0
            for records in source:
                if not records.labels.ids[0]:
                    rows = range(first, first + len(records))
                    if self.stem is None:
                        ids = [str(first_number + row) for row in rows]
                    else:
                        ids = [self.stem if source.single else f"{self.stem}:{row}" for row in rows]
                    labels = replace(records.labels, ids=read_labels("ids", ids, first))
                    records = replace(records, labels=labels)
                first += len(records)
                yield records


def _held(arrays: Mapping[str, Any]) -> AbstractContextManager[Mapping[str, Any]]:
    return nullcontext(arrays)


def _file(path: Path, relative: Path) -> Source:
    return Source(
        str(path), relative.with_suffix("").as_posix(), partial(OPENERS[path.suffix.lower()], path)
    )


def _walk(folder: Path) -> Iterator[Path]:
    """Files of a known type, in order, less hidden ones such as macOS's `._` twins."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        fresh = Path(parent).resolve() not in seen
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if fresh and not name.startswith("."))
        for name in sorted(names) if fresh else ():
            if not name.startswith(".") and Path(name).suffix.lower() in OPENERS:
                yield Path(parent, name)


def find_sources(inputs: Iterable[Input]) -> list[Source]:
    sources = []
    kinds = ", ".join(OPENERS)
    for given in inputs:
        if not isinstance(given, str | os.PathLike):
            arrays = given if isinstance(given, Mapping) else {"codes": np.asarray(given)}
            sources.append(Source("the arrays", None, partial(_held, arrays)))
            continue
        path = Path(given)
        if path.is_dir():
            files = [_file(file, file.relative_to(path)) for file in _walk(path)]
            if not files:
                raise InputError(f"{path} holds no file of a known type ({kinds}).")
            sources += files
        elif not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        elif path.suffix.lower() not in OPENERS:
            raise InputError(f"{path} is not of a known type ({kinds}).")
        else:
            sources.append(_file(path, Path(path.name)))
    return sources
