"""Rebuilds a gallery's manifest from the files in its folder.

The folder may hold several versions of a segment, from different dates. A record that any of them
holds is kept, unless any of them, or the journal, shows that it was removed.
"""

import secrets
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.files import locked, make_folder, sync
from gpuiris.core.progress import track
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.gallery import staging
from gpuiris.gallery.documents import read_document
from gpuiris.gallery.journal import Entry, Journal
from gpuiris.gallery.manifest import (
    FORMAT,
    MANIFEST,
    Manifest,
    SegmentEntry,
    not_a_gallery,
    segment_rows_for,
)
from gpuiris.gallery.segment import read_segment, write_segment
from gpuiris.gallery.stored_file import StoredFile

REMEDY = "Restore that file from a backup, or move it out of the gallery, and repair again."


@dataclass(frozen=True)
class Repair:
    """`changed` is false if nothing was wrong. `lost` counts the records that were given up."""

    changed: bool
    templates: int
    lost: int = 0


def _generation(file: StoredFile) -> int:
    """Of the change that wrote a segment. Format 1 does not say, and so counts as oldest."""
    return int(file.origin[0]) if file.origin else 0


def _rows(file: StoredFile) -> int:
    return file.arrays["ids"].shape[0]


def _foreign(path: Path) -> GalleryError:
    return GalleryError(
        f"{path} is not of the same gallery as the files beside it: it is from another one, or "
        "from a copy that has been changed in other ways. Move the files that do not belong out "
        "of the folder, and repair again. Nothing was changed."
    )


def _newest_state(folder: Path) -> tuple[Manifest, Journal]:
    """The latest manifest of which there is a copy, and the latest journal."""
    journals = [Journal.read(path) for path in sorted(folder.glob("journal-*.json"))]
    journals.sort(key=lambda pair: pair[1].generation)
    journal, newest = journals[-1] if journals else (Journal(), Manifest())
    tokens = {entry.token for entry in journal.entries}
    for earlier, manifest in journals:
        if earlier.entries[-1].token not in tokens:
            raise _foreign(folder / str(manifest.journal))
    with suppress(DamagedFileError):
        older, newest = sorted([Manifest.read(folder), newest], key=lambda m: m.generation)
        if newest.history[: len(older.history)] != older.history:
            raise _foreign(folder / MANIFEST)
    return newest, journal


class _Rebuild:
    def __init__(self, folder: Path, drop_missing: bool) -> None:
        self.folder, self.drop_missing = folder, drop_missing
        self.known, self.journal = _newest_state(folder)
        self.removed = np.array(self.journal.removed(), np.int64)
        self.lost = 0
        files = [StoredFile(path, REMEDY) for path in sorted(folder.glob("segment-*.h5"))]
        if not files and not self.known.segments:
            raise not_a_gallery(folder)
        generation = max([self.known.generation, *map(_generation, files)]) + 1
        self.origin = (generation, secrets.token_hex(8))
        if not self.known.segment_rows:
            self.known = self._shape_of(files)
        self.geometry = Geometry(self.known.rows, self.known.columns)
        self.versions: dict[int, list[StoredFile]] = defaultdict(list)
        tokens = {entry.generation: entry.token for entry in self.journal.entries}
        for file in sorted(files, key=lambda file: (_generation(file), _rows(file))):
            position, misaligned = divmod(file.note["first_number"], self.known.segment_rows)
            geometry = Geometry(file.arrays["codes"].shape[1], file.note["columns"])
            token = file.origin and file.origin[1]
            diverged = tokens.get(_generation(file), token) != token
            if misaligned or geometry != self.geometry:
                raise _foreign(file.path)
            if diverged and file.path.name not in self.known.files:
                raise _foreign(file.path)
            self.versions[position].append(file)

    def _shape_of(self, files: list[StoredFile]) -> Manifest:
        geometry = Geometry(files[0].arrays["codes"].shape[1], files[0].note["columns"])
        several = any(file.note["first_number"] for file in files)
        size = max(map(_rows, files)) if several else segment_rows_for(geometry)
        return Manifest(rows=geometry.rows, columns=geometry.columns, segment_rows=size)

    def missing(self, what: str) -> None:
        if not self.drop_missing:
            raise GalleryError(
                f"{self.folder} cannot be repaired without loss: {what} is missing, and no newer "
                "file stands in for it. Restore it from a backup and repair again. If there is "
                "no copy, --drop-missing gives up what it held. Nothing was changed."
            )

    def _blank(self, count: int) -> Records:
        shape = (count, self.geometry.rows, self.geometry.row_bytes)
        bits = np.zeros(shape, np.uint8)
        return Records(Templates(bits, bits, self.geometry.columns), Labels.blank(count))

    def _merged(self, versions: list[StoredFile]) -> Records:
        """Later versions give the labels, and every version's removals count."""
        merged = self._blank(0)
        for file in versions:
            records = read_segment(file.open())
            shared = min(len(merged), len(records))
            old, new = merged[:shared], records[:shared]
            gone = (old.labels.ids == b"") | (new.labels.ids == b"")
            same = (old.labels.ids == new.labels.ids) & (
                old.templates.codes == new.templates.codes
            ).all(axis=(1, 2))
            if not (same | gone).all():
                raise _foreign(file.path)
            merged = Records.join([records, merged[shared:]]).blanked(np.flatnonzero(gone))
        return merged

    def _is_superseded(self, entry: SegmentEntry, versions: list[StoredFile]) -> bool:
        """Whether a version is at least as new as `entry`, whose own file is gone."""
        for file in versions:
            if _generation(file) > self.known.generation:
                return True
            if self.known.format == 1 and _rows(file) >= entry.rows:
                # Such a segment changes only by growing, and by losing records.
                live = np.count_nonzero(file.open().read("ids")[: entry.rows] != b"")
                if live < entry.live or (live == entry.live and _rows(file) > entry.rows):
                    return True
        return False

    def segment(self, position: int, is_last: bool) -> SegmentEntry:
        size, versions = self.known.segment_rows, self.versions[position]
        first = position * size
        entry = self.known.segments[position] if position < len(self.known.segments) else None
        names = [file.path.name for file in versions]
        rows = max([entry.rows if entry else 0, *map(_rows, versions)]) if is_last else size
        if entry and names == [entry.file] and entry.rows == rows:
            return entry
        stale = entry and entry.file not in names and not self._is_superseded(entry, versions)
        if entry and stale:
            self.missing(entry.file)
        merged = self._merged(versions)
        absent = rows - len(merged)
        if absent:
            self.missing(f"the segment with the enrolment numbers from {first + len(merged):,}")
        removed: Array = self.removed[(self.removed >= first) & (self.removed < first + rows)]
        self.lost += absent - int(np.count_nonzero(removed >= first + len(merged)))
        merged = Records.join([merged, self._blank(absent)]).blanked(removed - first)
        if entry and np.count_nonzero(merged.labels.ids[: entry.rows] != b"") > entry.live:
            raise GalleryError(
                f"{versions[-1].path} holds records that were removed later, and nothing says "
                f"which. Restore {entry.file}, or move that file out and pass --drop-missing."
            )
        if len(versions) == 1 and not absent and not len(removed):
            live = int(np.count_nonzero(merged.labels.ids != b""))
            return SegmentEntry(versions[0].digest, rows, live)
        return write_segment(self.folder / staging.STAGING, first, merged, self.origin)

    def marks(self) -> str | None:
        """The newest file of marks. Each later file holds all that still counts of the others."""
        found = {path.name for path in self.folder.glob("marks-*.json")}
        if self.known.marks in found:
            read_document(self.folder / str(self.known.marks))
            return self.known.marks
        if self.known.marks or (found and not self.known.generation):
            self.missing(self.known.marks or "the journal that names the current marks")
        return None


def _rebuild(folder: Path, drop_missing: bool) -> Repair:
    rebuild = _Rebuild(folder, drop_missing)
    known, (generation, token) = rebuild.known, rebuild.origin
    count = max(len(known.segments), max(rebuild.versions, default=0) + 1)
    make_folder(folder / staging.STAGING)
    entries = []
    with track("Repairing", count, "segments") as advance:
        for position in range(count):
            entries.append(rebuild.segment(position, position == count - 1))
            advance(1)
    manifest = replace(
        known, generation=generation, segments=tuple(entries), marks=rebuild.marks(), format=FORMAT
    )
    if manifest.end > known.end:
        manifest = replace(manifest, history=(*known.history, (manifest.end, token)))
    by = Provenance.of([])
    counts = {"templates": manifest.live, "lost": rebuild.lost}
    entry = Entry(generation, token, "repair", by.time, by.user, counts=counts)
    journal = Journal((*rebuild.journal.entries, entry))
    manifest = replace(manifest, journal=journal.write(folder / staging.STAGING, manifest))
    staging.commit(folder, manifest)
    return Repair(True, manifest.live, rebuild.lost)


def _unstage(folder: Path) -> None:
    """A committed change that cannot be finished gives its files to the rebuild."""
    staged = folder / staging.STAGING
    for name in staging.content_files(staged):
        if not (folder / name).exists():
            (staged / name).replace(folder / name)
    sync(folder)
    shutil.rmtree(staged)


def repair_gallery(folder: Path, drop_missing: bool) -> Repair:
    if not staging.content_files(folder):
        staging.current_manifest(folder)  # raises, unless a killed first enrolment had committed
    with locked(folder):
        try:
            staging.settle(folder)
        except DamagedFileError:
            _unstage(folder)
        try:
            with suppress(DamagedFileError):
                manifest = staging.checked_manifest(folder)
                if manifest.generation:
                    return Repair(False, manifest.live)
            return _rebuild(folder, drop_missing)
        finally:
            staging.settle(folder)
