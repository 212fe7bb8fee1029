"""Changes to a gallery. A writer holds the lock, stages new files, and commits them together."""

import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.erasure import Redactor
from gpuiris.core.errors import GalleryError, InputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import EYE_NAMES, Labels, Records, first_repeat, quoted, texts
from gpuiris.core.templates import Array
from gpuiris.gallery import register_tables, staging, state_files
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.job_step import RUNNING_STEP
from gpuiris.gallery.journal import Entry, Journal
from gpuiris.gallery.manifest import (
    ENROLLED_SERIES,
    FORMAT,
    HELD_SERIES,
    MANIFEST,
    Manifest,
    Origin,
    segment_rows_for,
)
from gpuiris.gallery.marks import marks_without
from gpuiris.gallery.marks_file import write_marks_file
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.register import Register
from gpuiris.gallery.segment import OpenFiles
from gpuiris.gallery.segment_writer import SegmentWriter

# A reader that clears up after a killed writer holds the lock for a moment.
LOCK_WAIT_SECONDS = 0.5


class Writer:
    """One change, which takes effect on `commit`. `before` is None for a new gallery.

    Append first, and then remove or relabel. What is done to `register` is committed too.
    """

    def __init__(self, folder: Path, manifest: Manifest, opened: Gallery | None = None) -> None:
        self._folder, self._manifest = folder, manifest
        self._staging = folder / staging.STAGING
        self.before = None
        if manifest.generation:
            self.before = Gallery(folder, manifest) if opened is None else opened.latest().pinned()
        self._origin = (manifest.generation + 1, secrets.token_hex(8))
        self._enrolled = SegmentWriter(
            folder, ENROLLED_SERIES, manifest.segments, manifest.segment_rows, self._file_origin
        )
        self._added_ids: list[tuple[str, Array]] = []
        self._removed: dict[int, int] = {}  # each record's heir
        self._relabelled: list[list[object]] = []
        self._renamed: dict[str, str] = {}
        self._erased_ids: set[str] = set()
        self._erased_subjects: set[str] = set()
        self._erasure = False
        self._step = RUNNING_STEP.get()
        self.compared = manifest.compared

    @property
    def end(self) -> int:
        """The enrolment number of the next record."""
        return self._enrolled.end

    @property
    def scratch(self) -> Path:
        """A folder that goes with this change, even if the process is killed."""
        return self._staging / "scratch"

    @cached_property
    def register(self) -> Register:
        assert self.before is not None
        return Register(self.before)

    def _file_origin(self) -> Origin:
        has_register = bool(self._manifest.register or self._manifest.marks)
        if not has_register and "register" in vars(self):
            has_register = self._has_tables() or bool(self.register.marks)
        return Origin(*self._origin, has_register)

    def _has_tables(self) -> bool:
        return len(self.register.applications) > 1 or bool(len(self.register.tombstones))

    # The kinds of change

    def append(self, records: Records, origin: str) -> None:
        """`origin` names the records' file in messages."""
        if not len(records):
            return
        if not self._manifest.segment_rows:
            geometry = records.templates.geometry
            self._enrolled.segment_rows = segment_rows_for(geometry)
            self._manifest = replace(
                self._manifest,
                rows=geometry.rows,
                columns=geometry.columns,
                segment_rows=self._enrolled.segment_rows,
            )
        self._enrolled.append(records)
        self._added_ids.append((origin, records.labels.ids))

    def added_ids(self) -> Array:
        """The ids appended so far, in order of enrolment number."""
        return np.concatenate([Labels.blank(0).ids, *(ids for _, ids in self._added_ids)])

    def remove(self, numbers: Array, heirs: Array) -> None:
        """Blank these records' rows. Their enrolment numbers are never used again.

        Each has one of `heirs`: the number of a record of the same subject that stays, or -1.
        """
        self._enrolled.blank(numbers)
        self.compared = max(0, self.compared - len(numbers))
        self._removed |= dict(zip(numbers.tolist(), heirs.tolist(), strict=True))

    def forget(self, ids: Iterable[str], subjects: Iterable[str], whole_people: bool) -> None:
        """Take these names out of the marks and the journal. With `whole_people`, the records that
        this change removes are those of people who are erased, and their marks go too."""
        self._erasure = whole_people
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

        self._enrolled.edit(numbers, edit)

    def rename(self, new_names: dict[str, str]) -> None:
        """Note that whole subjects have been relabelled."""
        self._renamed = new_names

    def preview(self) -> Gallery:
        """The records as this change has left them so far."""
        manifest = replace(
            self._manifest, generation=self._origin[0], segments=self._enrolled.written()
        )
        return Gallery(self._folder, manifest, OpenFiles(self._folder.absolute(), self._staging))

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

    def _entry(
        self,
        command: str,
        provenance: Provenance,
        counts: Mapping[str, int],
        admission: dict[str, Any] | None,
    ) -> Entry:
        return Entry(
            *self._origin,
            command,
            provenance.time,
            provenance.user,
            provenance.inputs,
            counts=dict(counts),
            enrolled=(self._manifest.end, self.end),
            removed=list(self._removed),
            heirs=list(self._removed.values()),
            erasure=self._erasure,
            relabelled=self._relabelled,
            renamed=self._renamed,
            admission=admission,
            step=self._step.identity if self._step else None,
        )

    def _forget(self, journal: Journal) -> Journal:
        """`journal` ends with this change."""
        register, subjects = self.register, self._erased_subjects
        redactor = Redactor(self._erased_ids | subjects)
        erased, heirs = journal.erased_people(), journal.heirs()
        register.marks = marks_without(register.marks, erased, heirs, subjects, redactor)
        register.redact(redactor)
        return journal.without(set(self._removed), subjects, redactor)

    def _with_register(self, manifest: Manifest, journal: Journal) -> Manifest:
        """Stage the held captures, the register's tables and the marks."""
        register, origin = self.register, self._file_origin()
        held = SegmentWriter(
            self._folder, HELD_SERIES, manifest.held, manifest.held_segment_rows, self._file_origin
        )
        held.append(register.holding)
        held.blank(np.array(list(register.departed), np.int64) - HELD)
        files = manifest.register
        if self._has_tables():
            tables = (register.captures, register.matches, register.rulings, register.tombstones)
            files = register_tables.write_files(
                self._staging, tables, register.applications, register.search, files, origin
            )
        present = self._folder / manifest.marks if manifest.marks else None
        marks = write_marks_file(self._staging, register.marks, journal.heirs(), origin, present)
        return replace(manifest, held=held.written(), register=files, marks=marks)

    def commit(
        self,
        command: str = "enroll",
        provenance: Provenance | None = None,
        counts: Mapping[str, int] | None = None,
        encoder: str | None = None,
        admission: dict[str, Any] | None = None,
    ) -> None:
        """Make the change, and enter it in the journal. If nothing has changed, do nothing."""
        before = manifest = self._manifest
        erasing = bool(self._erased_ids or self._erased_subjects or self._erasure)
        changing = bool(self._added_ids) or self._enrolled.written() != before.segments
        # The marks of format 2 go by name, and must get their numbers before any name changes.
        may_migrate = changing and before.marks and not before.register
        new_heirs = self._removed and before.marks  # the file of marks has a copy of theirs
        with_register = erasing or may_migrate or new_heirs or "register" in vars(self)
        if with_register:
            self.register.close_gaps()
            self.append(self.register.enrolling, "the applications")
            self._removed |= self.register.departed
        if self._added_ids:
            self._check_ids()
            history = (*before.history, (self.end, self._origin[1]))
            manifest = replace(manifest, history=history, encoder=before.encoder or encoder)
        entry = self._entry(command, provenance or Provenance.of([]), counts or {}, admission)
        earlier = () if self.before is None else self.before.journal().entries
        journal = Journal((*earlier, entry))
        make_folder(self._staging)
        if erasing:
            journal = self._forget(journal)
        if with_register:
            manifest = self._with_register(manifest, journal)
        manifest = replace(manifest, segments=self._enrolled.written())
        if manifest == before and not erasing:
            return
        manifest = replace(
            manifest, generation=self._origin[0], compared=self.compared, format=FORMAT
        )
        manifest = replace(manifest, journal=journal.write(self._staging, manifest))
        if self._step and self.before is None:
            self._step.save_progress()
        staging.commit(self._folder, manifest)


def _is_vacant(folder: Path) -> bool:
    """Whether it is empty, but for what a killed first enrolment leaves."""
    names = {path.name for path in folder.iterdir() if path.suffix != PARTIAL}
    return not names or (LOCK in names and names <= {LOCK, staging.STAGING, state_files.FOLDER})


@contextmanager
def writing(gallery: Path | Gallery, create: bool = False) -> Iterator[Writer]:
    """Yield the gallery's only writer. Unless it commits, the gallery stays as it was."""
    opened, folder = (gallery, gallery.path) if isinstance(gallery, Gallery) else (None, gallery)
    made = create and not folder.exists()
    if create and not made and not folder.is_dir():
        raise GalleryError(f"{folder} exists and is not a gallery. Choose a new or empty folder.")
    if not create or (folder / MANIFEST).exists() or staging.content_files(folder):
        staging.current_manifest(folder)
    elif not made and not _is_vacant(folder):
        raise GalleryError(f"{folder} exists and is not a gallery. Choose a new or empty folder.")
    make_folder(folder)
    state = state_files.StateFiles(folder)
    try:
        with locked(folder, LOCK_WAIT_SECONDS):
            staging.settle(folder)
            try:
                exists = (folder / MANIFEST).exists()
                manifest = staging.checked_manifest(folder) if exists else Manifest()
                if not create:
                    Gallery(folder, manifest)
                IndexFiles(folder).sweep(manifest)
                state.sweep()
                state.carry_over()
                yield Writer(folder, manifest, opened)
            finally:
                staging.settle(folder)
                if not (folder / MANIFEST).exists():
                    if not staging.content_files(folder):
                        shutil.rmtree(state.folder, ignore_errors=True)
                    (folder / LOCK).unlink(missing_ok=True)
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()
