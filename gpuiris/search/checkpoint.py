"""What a run has found so far, in parts that each cover a range of probes."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import OutputError
from gpuiris.core.files import PARTIAL, make_folder
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery.store import Store
from gpuiris.gallery.stored_file import OpenFile, StoredFile

FORMAT = 3  # formats 1 and 2 keep their marks in other ways, and format 1 has no COVERAGE file
RECORD = "record.h5"
COVERAGE = "coverage.h5"
ADMISSION = "admission.h5"  # `admit` keeps its labels here, and has no parts
SAVE_SECONDS = 3.0
PART_HITS = 1 << 20
COLUMNS = tuple(Hits.__dataclass_fields__)
START_AFRESH = "Start the run afresh with --overwrite."


class Checkpoint:
    """The probes before `done` are finished. Without a `folder`, everything stays in memory.

    `record` holds all that the results depend on. `uncovered` lists the enrolment numbers that
    were removed at any time while the run searched, so that their pairs may be missing.
    `set_aside` lists those that belong to a crowd, and did not search.
    """

    def __init__(self, folder: Path | None, record: Mapping[str, Any]) -> None:
        self.folder, self.record, self.format = folder, record, FORMAT
        self.done = 0
        self.work: Counter[str] = Counter()
        self.uncovered: Array = np.empty(0, np.int64)
        self.set_aside: Array = np.empty(0, np.int64)
        self._saved = 0  # the probes before this are in files
        self._part_paths: list[Path] = []
        self._unsaved: list[Hits] = []
        self._last_save = time.monotonic()

    @classmethod
    def load(cls, folder: Path) -> Checkpoint | None:
        if not (folder / RECORD).exists():
            return None
        note = StoredFile(folder / RECORD, START_AFRESH).note
        if note["format"] > FORMAT:
            raise OutputError(f"{folder} was written by a newer gpuiris. Upgrade gpuiris.")
        checkpoint = cls(folder, note["record"])
        checkpoint.format = note["format"]
        if checkpoint.format > 1 or (folder / COVERAGE).exists():
            coverage = StoredFile(folder / COVERAGE, START_AFRESH).open()
            checkpoint.uncovered = np.array(coverage.read("uncovered"))
            checkpoint.set_aside = np.array(coverage.read("set_aside"))
        while (path := folder / f"part-{checkpoint.done}.h5").exists():
            note = _open_part(path).note
            checkpoint._part_paths.append(path)
            checkpoint.done = checkpoint._saved = note["stop"]
            checkpoint.work = Counter(note["work"])
        return checkpoint

    @staticmethod
    def files(folder: Path) -> list[Path]:
        named = filter(Path.exists, (folder / name for name in (RECORD, COVERAGE, ADMISSION)))
        return [*named, *folder.glob("part-*.h5")]

    @staticmethod
    def clear(folder: Path) -> None:
        """Delete a checkpoint's own files, and the folder if that leaves it empty."""
        for path in [*Checkpoint.files(folder), *folder.glob(f".*{PARTIAL}")]:
            path.unlink(missing_ok=True)
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()

    def set_record(self, record: Mapping[str, Any]) -> None:
        """Replace the record, and keep the parts."""
        self.record, self.format = record, FORMAT
        if self.folder and (self.folder / RECORD).exists():
            self._write_record(self.folder)

    def _write_record(self, folder: Path) -> None:
        self._write_coverage(folder)
        Store({}, {"format": FORMAT, "record": self.record}).write(folder / RECORD)

    def set_uncovered(self, numbers: Array) -> None:
        if not np.array_equal(numbers, self.uncovered):
            self.uncovered = numbers
            if self.folder and (self.folder / RECORD).exists():
                self._write_coverage(self.folder)

    def _write_coverage(self, folder: Path) -> None:
        Store({"uncovered": self.uncovered, "set_aside": self.set_aside}).write(folder / COVERAGE)

    def add(self, stop: int, hits: Hits, work: Mapping[str, int]) -> None:
        """Record that the probes up to `stop` are finished, and save if that is due."""
        self._unsaved.append(hits)
        self.done = stop
        self.work.update(work)
        overdue = time.monotonic() - self._last_save > SAVE_SECONDS
        if overdue or sum(map(len, self._unsaved)) > PART_HITS:
            self.save()

    def save(self) -> None:
        if self.folder is None:
            return
        if not (self.folder / RECORD).exists():
            self.clear(self.folder)
            make_folder(self.folder)
            self._write_record(self.folder)
        if self.done > self._saved:
            path = self.folder / f"part-{self._saved}.h5"
            _write_part(path, Hits.join(self._unsaved), {"stop": self.done, "work": self.work})
            self._part_paths.append(path)
            self._unsaved, self._saved = [], self.done
        self._last_save = time.monotonic()

    def parts(self) -> Iterator[tuple[int, Hits]]:
        """Each part's `stop` and hits, in order."""
        for part in map(_open_part, self._part_paths):
            yield part.note["stop"], Hits(*map(part.read, COLUMNS))
        if self.done > self._saved:
            yield self.done, Hits.join(self._unsaved)

    def hits(self) -> Iterator[Hits]:
        """All hits in order, in pieces of bounded size."""
        for _, hits in self.parts():
            for chunk in chunks(len(hits), PART_HITS):
                yield hits[chunk]

    def revise(self, revised: Callable[[range, Hits], Hits | None]) -> None:
        """Replace each part's hits with `revised(its probes, its hits)`, unless that is None."""
        self.save()
        start = 0
        for path in self._part_paths:
            part = _open_part(path)
            hits = revised(range(start, part.note["stop"]), Hits(*map(part.read, COLUMNS)))
            if hits is not None:
                _write_part(path, hits, part.note)
            start = part.note["stop"]
        if self.done > start:
            hits = revised(range(start, self.done), Hits.join(self._unsaved))
            if hits is not None:
                self._unsaved = [hits]


def _write_part(path: Path, hits: Hits, note: Any) -> None:
    Store(dict(zip(COLUMNS, hits.columns(), strict=True)), note).write(path)


def _open_part(path: Path) -> OpenFile:
    return StoredFile(path, "Delete it and use --resume; the run repeats from there.").open()
