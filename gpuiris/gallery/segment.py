"""One file of records."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.missing import without_missing
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Rows, Templates
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.manifest import ENROLLED_SERIES, RESTORE, Manifest, SegmentEntry
from gpuiris.gallery.store import Store, fingerprint
from gpuiris.gallery.stored_file import StoredFile

Result = TypeVar("Result")


def write_segment(
    folder: Path, first: int, records: Records, origin: Any, series: str = ENROLLED_SERIES
) -> SegmentEntry:
    """`first` is the first record's enrolment number. `origin` names the change that writes."""
    templates, labels = records.templates, records.labels
    arrays = {
        "codes": templates.codes,
        "masks": templates.masks,
        "valid_bits": templates.valid_bits,
        "ids": labels.ids,
        "subjects": labels.subjects,
        "eyes": labels.eyes,
    }
    store = Store(arrays, {"first_number": first, "columns": templates.columns})
    live = int(np.count_nonzero(labels.ids != b""))
    entry = SegmentEntry(store.digest, len(records), live, series)
    store.write(folder / entry.file, origin)
    return entry


def read_segment(store: Store) -> Records:
    """All the records of a segment's file, checked."""
    templates = Templates(store.read("codes"), store.read("masks"), store.note["columns"])
    subjects = without_missing(store.read("subjects"))
    return Records(templates, Labels(store.read("ids"), subjects, store.read("eyes")))


class OpenFiles:
    """The files that a gallery's snapshots share, so that each is opened and checked once.

    A writer also reads the files that it has put in the folder `staged`.
    """

    def __init__(self, folder: Path, staged: Path | None = None) -> None:
        self.folder, self._staged = folder, staged
        self.indexes = IndexFiles(folder)
        self._segments: dict[str, StoredFile] = {}

    def segment(self, entry: SegmentEntry) -> StoredFile:
        file = self._segments.get(entry.file)
        if file is None:
            path = self.folder / entry.file
            if self._staged and (self._staged / entry.file).exists():
                path = self._staged / entry.file
            file = StoredFile(path, RESTORE, entry.digest)
            self._segments[entry.file] = file
        return file

    def forget_stale(self, manifest: Manifest) -> None:
        """A map keeps a deleted file on disk, with any record that has been erased from it."""
        self.indexes.forget_stale(manifest)
        for name in self._segments.keys() - manifest.files:
            self._segments.pop(name, None)


class Segment:
    """The records numbered `first` to `first + len(self)`. A removed one has no valid bit or id.

    When a writer has replaced the file, the same numbers are read from its successor. That may
    hold more records, which stay out of sight, and may lack some that were removed.
    """

    def __init__(self, files: OpenFiles, manifest: Manifest, position: int) -> None:
        self.first = position * manifest.segment_rows
        self._files, self._manifest, self._position = files, manifest, position
        self._entry = manifest.segments[position]
        self._rows = self._entry.rows
        self._file: StoredFile | None = None

    def __len__(self) -> int:
        return self._rows

    @property
    def digest(self) -> str:
        """Names the records that the segment shows now."""
        return self._read(self._name_of)

    def _name_of(self, store: Store) -> str:
        whole = self._rows == self._entry.rows
        return str(store.digest) if whole else fingerprint([store.digest, self._rows])

    def _read(self, read: Callable[[Store], Result]) -> Result:
        while True:
            entry = self._entry
            try:
                self._file = file = self._file or self._files.segment(entry)
                return read(file.open())
            except FileNotFoundError:
                self._entry, self._file = self._successor(entry), None

    def _successor(self, entry: SegmentEntry) -> SegmentEntry:
        latest, history = Manifest.read(self._files.folder), self._manifest.history
        segments = latest.series(entry.series)
        if latest.history[: len(history)] != history or segments[self._position] == entry:
            raise DamagedFileError(f"{self._files.folder / entry.file} is missing. {RESTORE}")
        return segments[self._position]

    def _column(self, store: Store, name: str, rows: Rows = slice(None)) -> Array:
        array = store.read(name, rows)
        return array if len(array) == self._rows else array[: self._rows]

    @property
    def valid_bits(self) -> Array:
        return self._read(lambda store: self._column(store, "valid_bits"))

    def templates(self, rows: Rows = slice(None)) -> Templates:
        """All the templates, of which only `rows` are checked and may be used."""

        def read(store: Store) -> Templates:
            codes, masks = (self._column(store, name, rows) for name in ("codes", "masks"))
            valid_bits = self._column(store, "valid_bits")
            return Templates.counted(codes, masks, self._manifest.columns, valid_bits)

        return self._read(read)

    def ids(self, rows: Rows = slice(None)) -> Array:
        return self._read(lambda store: self._column(store, "ids", rows)[rows])

    def labels(self, rows: Rows = slice(None)) -> Labels:
        def read(store: Store) -> Labels:
            names = ("ids", "subjects", "eyes")
            ids, subjects, eyes = (self._column(store, name, rows)[rows] for name in names)
            # Format 1 stored NA and the like as if they were names.
            is_format_1 = self._file is not None and self._file.origin is None
            return Labels(ids, without_missing(subjects) if is_format_1 else subjects, eyes)

        return self._read(read)

    def records(self) -> Records:
        return Records(self.templates(), self.labels())

    def index(
        self, kind: str, settings: Any, build: Callable[[Templates], dict[str, Any]]
    ) -> Store:
        """This segment's index, from `build(templates)` unless it is stored."""
        indexes = self._files.indexes
        path = indexes.path(kind, self.digest, settings)
        if self._rows < self._entry.rows:  # the file has grown, and others would not use this
            return indexes.keep(path, lambda: Store(build(self.templates())))
        return indexes.obtain(path, lambda: (build(self.templates()), None))
