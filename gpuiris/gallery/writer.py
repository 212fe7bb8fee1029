"""Changes to a gallery. A writer holds the lock, stages new files, and commits them together."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.erasure import Redactor
from gpuiris.core.errors import GalleryError, InputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import EYE_NAMES, Labels, Records, first_repeat, quoted, texts
from gpuiris.core.templates import Array
from gpuiris.gallery import staging
from gpuiris.gallery.documents import write_document
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.journal import Entry, Journal
from gpuiris.gallery.manifest import FORMAT, MANIFEST, Manifest, segment_rows_for
from gpuiris.gallery.marks import Mark, marks_renamed, marks_without
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.segment import OpenFiles, read_segment, write_segment

# A reader that clears up after a killed writer holds the lock for a moment.
LOCK_WAIT_SECONDS = 0.5


class Writer:
    """One change, which takes effect on `commit`. `before` is None for a new gallery.

    Append first, and then remove or relabel.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._folder, self._manifest = folder, manifest
        self._staging = folder / staging.STAGING
        self.before = Gallery(folder, manifest) if manifest.generation else None
        self.end = manifest.end  # the enrolment number of the next record
        self._origin = (manifest.generation + 1, secrets.token_hex(8))
        self._entries = list(manifest.segments)
        self._unwritten: list[Records] = []  # of the last segment
        self._added_ids: list[tuple[str, Array]] = []
        self._removed: dict[int, int] = {}  # each record's heir
        self._relabelled: list[list[object]] = []
        self._renamed: dict[str, str] = {}
        self._erased_ids: set[str] = set()
        self._erased_subjects: set[str] = set()
        self._marks: list[Mark] | None = None

    # Segments

    def _write(self, position: int, records: Records) -> None:
        make_folder(self._staging)
        first = position * self._manifest.segment_rows
        entry = write_segment(self._staging, first, records, self._origin)
        self._entries[position : position + 1] = [entry]

    def _read(self, position: int) -> Records:
        """A segment's records as this change has left them so far."""
        files = OpenFiles(self._folder, self._staging)
        return read_segment(files.segment(self._entries[position]).open())

    def _flush(self) -> None:
        if self._unwritten:
            self._write(len(self._entries), Records.join(self._unwritten))
            self._unwritten = []

    def _edit(self, numbers: Array, edit: Callable[[Records, Array, Array], Records]) -> None:
        """Rewrite each segment as `edit(its records, rows, those rows' indexes in numbers)`."""
        self._flush()
        positions, rows = np.divmod(numbers, self._manifest.segment_rows)
        for position in np.unique(positions).tolist():
            indexes = np.flatnonzero(positions == position)
            self._write(position, edit(self._read(position), rows[indexes], indexes))

    # The kinds of change

    def append(self, records: Records, origin: str) -> None:
        """`origin` names the records' file in messages."""
        if len(records) and not self._manifest.segment_rows:
            geometry = records.templates.geometry
            self._manifest = replace(
                self._manifest,
                rows=geometry.rows,
                columns=geometry.columns,
                segment_rows=segment_rows_for(geometry),
            )
        size = self._manifest.segment_rows
        while len(records):
            if self.end % size and not self._unwritten:  # the last segment has room
                self._unwritten = [self._read(len(self._entries) - 1)]
                self._entries.pop()
            room = size - self.end % size
            fitting, records = records[:room], records[room:]
            self._unwritten.append(fitting)
            self._added_ids.append((origin, fitting.labels.ids))
            self.end += len(fitting)
            if len(fitting) == room:
                self._flush()

    def added_ids(self) -> Array:
        """The ids appended so far, in order of enrolment number."""
        return np.concatenate([Labels.blank(0).ids, *(ids for _, ids in self._added_ids)])

    def remove(self, numbers: Array, heirs: Array) -> None:
        """Blank these records' rows. Their enrolment numbers are never used again.

        Each has one of `heirs`: the number of a record of the same subject that stays, or -1.
        """
        self._edit(numbers, lambda records, rows, _: records.blanked(rows))
        self._removed |= dict(zip(numbers.tolist(), heirs.tolist(), strict=True))

    def forget(self, ids: Iterable[str], subjects: Iterable[str] = ()) -> None:
        """Take these names out of the marks and the journal."""
        self._erased_ids |= set(ids)
        self._erased_subjects |= set(subjects)

    def relabel(self, numbers: Array, subjects: Array, eyes: Array) -> None:
        def edit(records: Records, rows: Array, indexes: Array) -> Records:
            old = records.labels
            earlier = zip(texts(old.subjects[rows]), texts(EYE_NAMES[old.eyes[rows]]), strict=True)
            for number, (subject, eye) in zip(numbers[indexes].tolist(), earlier, strict=True):
                if number < self._manifest.end:
                    self._relabelled.append([number, subject, eye])
            new_subjects = old.subjects.astype(np.result_type(old.subjects, subjects))
            new_eyes = old.eyes.copy()
            new_subjects[rows], new_eyes[rows] = subjects[indexes], eyes[indexes]
            return Records(records.templates, Labels(old.ids, new_subjects, new_eyes))

        self._edit(numbers, edit)

    def rename(self, new_names: dict[str, str]) -> None:
        """Note that whole subjects have been relabelled. Their marks follow them."""
        self._renamed = new_names
        if new_names and self.before is not None and self.before.manifest.marks:
            self._marks = marks_renamed(self.before.marks(), new_names)

    def preview(self) -> Gallery:
        """The records as this change has left them so far."""
        self._flush()
        manifest = replace(
            self._manifest, generation=self._origin[0], segments=tuple(self._entries)
        )
        return Gallery(self._folder, manifest, OpenFiles(self._folder.absolute(), self._staging))

    def set_marks(self, marks: list[Mark]) -> None:
        self._marks = marks

    # Committing

    def _check_ids(self) -> None:
        ids = np.sort(self.added_ids())
        repeat, fault = first_repeat(ids), "stands more than once in the input"
        advice = "Give each record its own id; for files in different folders, use --id-from path."
        if repeat is None and self.before is not None:
            kept = np.setdiff1d(self.before.find("ids", ids), list(self._removed))
            if len(kept):
                repeat = bytes(self.before.labels(kept[:1]).ids[0])
                fault = f"is already in {self._folder}"
                advice += " To put a new capture in a record's place, pass --replace."
        if repeat is not None:
            origins = dict.fromkeys(origin for origin, ids in self._added_ids if repeat in ids)
            raise InputError(f"{', '.join(origins)}: the id {quoted(repeat)} {fault}. {advice}")

    def _write_marks(self, redactor: Redactor) -> str | None:
        marks = self._marks
        if self.before is not None and (self._erased_ids or self._erased_subjects):
            marks = self.before.marks() if marks is None else marks
            marks = marks_without(marks, self._erased_subjects, self._erased_ids, redactor)
        if marks is None:
            return self._manifest.marks
        stored = [mark.to_json() for mark in marks]
        return write_document(self._staging, "marks", stored) if stored else None

    def commit(
        self,
        command: str = "enroll",
        provenance: Provenance | None = None,
        counts: Mapping[str, int] | None = None,
        encoder: str | None = None,
        admission: dict[str, Any] | None = None,
    ) -> None:
        """Make the change, and enter it in the journal. If nothing has changed, do nothing."""
        before = self._manifest
        manifest = replace(before, generation=before.generation + 1, format=FORMAT)
        generation, token = self._origin
        if self._added_ids:
            self._check_ids()
            self._flush()
            history = (*before.history, (self.end, token))
            manifest = replace(manifest, history=history, encoder=before.encoder or encoder)
        erasing = bool(self._erased_ids or self._erased_subjects)
        if tuple(self._entries) == before.segments and self._marks is None and not erasing:
            return
        make_folder(self._staging)
        redactor = Redactor(self._erased_ids | self._erased_subjects)
        manifest = replace(
            manifest, segments=tuple(self._entries), marks=self._write_marks(redactor)
        )
        provenance = provenance or Provenance.of([])
        entry = Entry(
            generation,
            token,
            command,
            provenance.time,
            provenance.user,
            provenance.inputs,
            counts=dict(counts or {}),
            enrolled=(before.end, self.end),
            removed=list(self._removed),
            heirs=list(self._removed.values()),
            erasure=bool(self._erased_subjects),
            relabelled=self._relabelled,
            renamed=self._renamed,
            admission=admission,
        )
        earlier = () if self.before is None else self.before.journal().entries
        journal = Journal((*earlier, entry))
        if erasing:
            journal = journal.without(set(self._removed), self._erased_subjects, redactor)
        manifest = replace(manifest, journal=journal.write(self._staging, manifest))
        staging.commit(self._folder, manifest)


def _is_vacant(folder: Path) -> bool:
    """Whether it is empty, but for what a killed first enrolment leaves."""
    names = {path.name for path in folder.iterdir() if path.suffix != PARTIAL}
    return not names or (LOCK in names and names <= {LOCK, staging.STAGING})


@contextmanager
def writing(folder: Path, create: bool = False) -> Iterator[Writer]:
    """Yield the gallery's only writer. Unless it commits, the gallery stays as it was."""
    made = create and not folder.exists()
    if create and not made and not folder.is_dir():
        raise GalleryError(f"{folder} exists and is not a gallery. Choose a new or empty folder.")
    if not create or (folder / MANIFEST).exists() or staging.content_files(folder):
        staging.current_manifest(folder)
    elif not made and not _is_vacant(folder):
        raise GalleryError(f"{folder} exists and is not a gallery. Choose a new or empty folder.")
    make_folder(folder)
    try:
        with locked(folder, LOCK_WAIT_SECONDS):
            staging.settle(folder)
            try:
                exists = (folder / MANIFEST).exists()
                manifest = staging.checked_manifest(folder) if exists else Manifest()
                if not create:
                    Gallery(folder, manifest)
                IndexFiles(folder).sweep(manifest)
                yield Writer(folder, manifest)
            finally:
                staging.settle(folder)
                if not (folder / MANIFEST).exists():
                    (folder / LOCK).unlink(missing_ok=True)
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()
