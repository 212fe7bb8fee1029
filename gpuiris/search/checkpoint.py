"""What a run has found so far, in parts that each cover a range of probes."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuiris.core.errors import OutputError
from gpuiris.core.files import PARTIAL, make_folder
from gpuiris.core.scores import Hits
from gpuiris.core.templates import chunks
from gpuiris.gallery.store import MappedStore, Store

FORMAT = 1
RECORD = "record.h5"
SAVE_SECONDS = 3.0
PART_HITS = 1 << 20
COLUMNS = tuple(Hits.__dataclass_fields__)


class Checkpoint:
    """Probes before `done` are finished. Without a `folder`, everything stays in memory."""

    def __init__(self, folder: Path | None, record: Mapping[str, Any]) -> None:
        self.folder, self.record = folder, record
        self.done = self._saved = 0
        self.work: Counter[str] = Counter()
        self._parts: list[Path] = []
        self._unsaved: list[Hits] = []
        self._last_save = time.monotonic()

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint | None":
        if not (folder / RECORD).exists():
            return None
        note = MappedStore(folder / RECORD, "Start the run afresh with --overwrite.").note
        if note["format"] > FORMAT:
            raise OutputError(f"{folder} was written by a newer gpuiris. Upgrade gpuiris.")
        checkpoint = cls(folder, note["record"])
        while (path := folder / f"part-{checkpoint.done}.h5").exists():
            note = _open_part(path).note
            checkpoint._parts.append(path)
            checkpoint.done = checkpoint._saved = note["stop"]
            checkpoint.work = Counter(note["work"])
        return checkpoint

    @staticmethod
    def clear(folder: Path) -> None:
        """Delete a checkpoint's own files, and the folder if that leaves it empty."""
        for path in [folder / RECORD, *folder.glob("part-*.h5"), *folder.glob(f".*{PARTIAL}")]:
            path.unlink(missing_ok=True)
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()

    def add(self, stop: int, hits: Hits, work: Mapping[str, int]) -> None:
        self._unsaved.append(hits)
        self.done = stop
        self.work.update(work)
        if (
            time.monotonic() - self._last_save > SAVE_SECONDS
            or sum(map(len, self._unsaved)) > PART_HITS
        ):
            self.save()

    def save(self) -> None:
        if self.folder is None:
            return
        if not (self.folder / RECORD).exists():
            self.clear(self.folder)
            make_folder(self.folder)
            Store({}, {"format": FORMAT, "record": self.record}).write(self.folder / RECORD)
        if self.done > self._saved:
            path = self.folder / f"part-{self._saved}.h5"
            arrays = dict(zip(COLUMNS, Hits.join(self._unsaved).columns(), strict=True))
            Store(arrays, {"stop": self.done, "work": self.work}).write(path)
            self._parts.append(path)
            self._unsaved, self._saved = [], self.done
        self._last_save = time.monotonic()

    def parts(self) -> Iterator[tuple[int, Hits]]:
        """Each part's `stop` and hits, in order."""
        for store in map(_open_part, self._parts):
            yield store.note["stop"], Hits(*map(store.read, COLUMNS))
        if self.done > self._saved:
            yield self.done, Hits.join(self._unsaved)

    def hits(self) -> Iterator[Hits]:
        """All hits in order, in pieces of bounded size."""
        for _, hits in self.parts():
            yield from (hits[chunk] for chunk in chunks(len(hits), PART_HITS))


def _open_part(path: Path) -> MappedStore:
    return MappedStore(path, "Delete it and use --resume; the run repeats from there.")
