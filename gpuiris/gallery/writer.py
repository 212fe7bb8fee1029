"""Changes to a gallery. Each takes the lock, writes new files, and swaps the manifest last."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuiris.core.errors import GalleryError, InputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.core.records import Labels, Records, among, first_repeat, quoted
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.manifest import MANIFEST, Manifest, SegmentEntry, segment_rows_for
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.store import Store


def _vacant(folder: Path) -> bool:
    return folder.is_dir() and all(p.name == LOCK or p.suffix == PARTIAL for p in folder.iterdir())


def _sweep(folder: Path) -> Manifest:
    """Delete what the manifest does not name: replaced files and a failed writer's leavings."""
    manifest = Manifest.read(folder)
    named = {entry.file for entry in manifest.segments}
    for path in [*folder.glob("segment-*.h5"), *folder.glob(f".*{PARTIAL}")]:
        if path.name not in named:
            path.unlink()
    IndexFiles(folder).sweep(manifest)
    return manifest


class Writer:
    """One change, which takes effect on `commit`. `before` is None for a new gallery."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = Manifest.read(folder)
        self.before = Gallery(folder, self._manifest) if self._manifest.generation else None
        self._entries = list(self._manifest.segments)
        self._pending: list[Records] = []
        self._added: list[tuple[str, Array]] = []

    @property
    def end(self) -> int:
        """The enrolment number of the next record."""
        return self._manifest.end + sum(len(ids) for _, ids in self._added)

    def _store(self, position: int, records: Records) -> None:
        templates, labels = records.templates, records.labels
        arrays = {
            "codes": templates.codes,
            "masks": templates.masks,
            "valid_bits": templates.valid_bits,
            "ids": labels.ids,
            "subjects": labels.subjects,
            "eyes": labels.eyes,
        }
        first = position * self._manifest.segment_rows
        store = Store(arrays, {"first_number": first, "columns": templates.columns})
        entry = SegmentEntry(store.digest, len(records), int(np.count_nonzero(labels.ids != b"")))
        store.write(self._folder / entry.file)
        self._entries[position : position + 1] = [entry]

    def _flush(self) -> None:
        if self._pending:
            self._store(len(self._entries), Records.join(self._pending))
            self._pending = []

    def append(self, records: Records, origin: str) -> None:
        """`origin` names the records' file in messages."""
        if not len(records):
            return
        if not self._manifest.segment_rows:
            geometry = records.templates.geometry
            shape = (geometry.rows, geometry.columns, segment_rows_for(geometry))
            self._manifest = replace(
                self._manifest, rows=shape[0], columns=shape[1], segment_rows=shape[2]
            )
        size = self._manifest.segment_rows
        if self.before is not None and not self._added and self.end % size:
            self._entries.pop()
            self._pending = [self.before.records(len(self._entries))]
        room = size - self.end % size
        self._added.append((origin, records.labels.ids[:room]))
        self._pending.append(records[:room])
        if len(records) >= room:
            self._flush()
            self.append(records[room:], origin)

    def remove(self, ids: Array) -> None:
        """Blank these records' rows. Their enrolment numbers are never used again."""
        assert self.before is not None
        ids = np.unique(ids)
        gone = {
            position: rows
            for position, segment in enumerate(self.before.segments())
            if len(rows := np.flatnonzero(among(segment.labels().ids, ids)))
        }
        found = [self.before.segment(position).labels(rows).ids for position, rows in gone.items()]
        for missing in np.setdiff1d(ids, np.concatenate([ids[:0], *found]))[:1]:
            raise InputError(
                f"{self._folder} has no record {quoted(missing)}; nothing was removed."
            )
        for position, rows in gone.items():
            old = self.before.records(position)
            arrays = (old.templates.codes, old.templates.masks, *vars(old.labels).values())
            codes, masks, *labels = map(np.array, arrays)
            for array in (codes, masks, *labels):
                array[rows] = array.dtype.type()
            self._store(
                position, Records(Templates(codes, masks, old.templates.columns), Labels(*labels))
            )

    def _check_ids(self) -> None:
        ids = np.concatenate([ids for _, ids in self._added])
        ids.sort()
        repeat, where = first_repeat(ids), "stands more than once in the input"
        for segment in self.before.segments() if self.before is not None and repeat is None else ():
            enrolled = segment.labels().ids
            for known in enrolled[among(enrolled, ids)][:1]:
                repeat, where = bytes(known), f"is already in {self._folder}"
            if repeat is not None:
                break
        if repeat is not None:
            origins = dict.fromkeys(origin for origin, own in self._added if (own == repeat).any())
            raise InputError(
                f"{', '.join(origins)}: the id {quoted(repeat)} {where}. "
                "Give each record its own id; for files in different folders, use --id-from path."
            )

    def commit(self, encoder: str | None = None) -> None:
        manifest = self._manifest
        if self._added:
            self._check_ids()
            self._flush()
            history = (*manifest.history, (self.end, secrets.token_hex(8)))
            manifest = replace(manifest, history=history, encoder=manifest.encoder or encoder)
        if tuple(self._entries) != manifest.segments:
            generation = manifest.generation + 1
            replace(manifest, generation=generation, segments=tuple(self._entries)).write(
                self._folder
            )


@contextmanager
def writing(folder: Path, create: bool = False) -> Iterator[Writer]:
    """Yield the gallery's only writer. Unless it commits, the gallery stays as it was."""
    made = create and not folder.exists()
    if not create:
        Gallery(folder)
    elif not (made or (folder / MANIFEST).exists() or _vacant(folder)):
        raise GalleryError(f"{folder} exists and is not a gallery. Choose a new or empty folder.")
    make_folder(folder)
    try:
        with locked(folder):
            try:
                # With a manifest from the start, segments without one are never leavings.
                if not (folder / MANIFEST).exists():
                    Manifest().write(folder)
                _sweep(folder)
                yield Writer(folder)
            finally:
                if not (folder / MANIFEST).exists() or _sweep(folder).generation == 0:
                    (folder / MANIFEST).unlink(missing_ok=True)
                    (folder / LOCK).unlink()
    finally:
        if made:
            with suppress(OSError):
                folder.rmdir()
