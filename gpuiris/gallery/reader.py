"""One snapshot of a gallery, read without a lock."""

from __future__ import annotations

import resource
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.files import PathLike
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Geometry, Rows, Templates
from gpuiris.gallery.index_files import IndexFiles
from gpuiris.gallery.manifest import RESTORE, Manifest, SegmentEntry, not_a_gallery
from gpuiris.gallery.store import MappedStore, Store, fingerprint


class Segment:
    """The records numbered `first` to `first + len(self)`. A removed one has no valid bit or id."""

    def __init__(self, gallery: Gallery, position: int, entry: SegmentEntry, rows: int) -> None:
        self.first = position * gallery.manifest.segment_rows
        self.store = MappedStore(gallery.path / entry.file, RESTORE, entry.digest)
        self._index_files, self._entry, self._rows = gallery.index_files, entry, rows
        self._indexes: dict[Path, Store] = {}
        codes, masks = (self.store.read(name, slice(0))[:rows] for name in ("codes", "masks"))
        valid_bits = self.store.read("valid_bits")[:rows]
        self._templates = Templates.counted(codes, masks, gallery.geometry.columns, valid_bits)

    def __len__(self) -> int:
        return self._rows

    @property
    def valid_bits(self) -> Array:
        return self._templates.valid_bits

    def templates(self, rows: Rows = slice(None)) -> Templates:
        """All the templates, of which only `rows` are checked and may be used."""
        self.store.read("codes", rows)
        self.store.read("masks", rows)
        return self._templates

    def labels(self, rows: Rows = slice(None)) -> Labels:
        columns = (self.store.read(name, rows) for name in ("ids", "subjects", "eyes"))
        return Labels(*(column[: self._rows][rows] for column in columns))

    def index(
        self, kind: str, settings: Any, build: Callable[[Templates], dict[str, Any]]
    ) -> Store:
        """This segment's index, from `build(templates)` unless it is stored."""
        path = self._index_files.path(kind, self._entry.digest, settings)
        if path not in self._indexes:
            if self._rows < self._entry.rows:  # the file has grown since the snapshot
                self._indexes[path] = Store(build(self.templates()))
            else:
                built = self._index_files.obtain(path, lambda: (build(self.templates()), None))
                self._indexes[path] = built
        return self._indexes[path]


class Gallery:
    """A gallery as it stood when opened. Later appends are not seen; a removal may be."""

    def __init__(self, path: PathLike, manifest: Manifest | None = None) -> None:
        self.path = Path(path).absolute()
        self.manifest = manifest or Manifest.read(Path(path))
        if self.manifest.generation == 0:
            raise not_a_gallery(Path(path))
        self.geometry = Geometry(self.manifest.rows, self.manifest.columns)
        self.end = self.manifest.end
        self.index_files = IndexFiles(self.path)
        self._open: dict[int, Segment] = {}

    def __len__(self) -> int:
        return self.manifest.live

    def segment(self, position: int) -> Segment:
        if position in self._open:
            return self._open[position]
        entry = self.manifest.segments[position]
        rows = entry.rows
        while True:
            try:
                segment = Segment(self, position, entry, rows)
                break
            except FileNotFoundError:
                # A writer has replaced the file. Its successor holds the same numbers.
                latest = Manifest.read(self.path)
                if not self.continued_by(latest) or latest.segments[position] == entry:
                    raise DamagedFileError(
                        f"{self.path / entry.file} is missing. {RESTORE}"
                    ) from None
                entry = latest.segments[position]
        # Each mapping holds a file descriptor. Past the limit, segments are opened as needed.
        if len(self._open) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 62) // 4:
            self._open[position] = segment
        return segment

    def segments(self) -> Iterator[Segment]:
        return map(self.segment, range(len(self.manifest.segments)))

    def continued_by(self, later: Manifest) -> bool:
        return later.history[: len(self.manifest.history)] == self.manifest.history

    def _gather(self, numbers: Array) -> Iterator[tuple[Segment, Array, Array]]:
        """Each segment that holds some of `numbers`, their rows in it and their places."""
        positions, rows = np.divmod(numbers, self.manifest.segment_rows)
        order = np.argsort(positions, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(positions[order])) + 1):
            if len(places):
                yield self.segment(int(positions[places[0]])), rows[places], places

    def templates(self, numbers: Array) -> Templates:
        shape = (len(numbers), self.geometry.rows, self.geometry.row_bytes)
        codes, masks = np.empty(shape, np.uint8), np.empty(shape, np.uint8)
        for segment, rows, places in self._gather(numbers):
            stored = segment.templates(rows)
            codes[places], masks[places] = stored.codes[rows], stored.masks[rows]
        return Templates(codes, masks, self.geometry.columns)

    def labels(self, numbers: Array | None = None) -> Labels:
        if numbers is None:
            return Labels.join([segment.labels() for segment in self.segments()])
        parts = [(segment.labels(rows), places) for segment, rows, places in self._gather(numbers)]
        order = np.argsort(np.concatenate([numbers[:0], *(places for _, places in parts)]))
        return Labels.join([labels for labels, _ in parts])[order]

    def records(self, position: int) -> Records:
        segment = self.segment(position)
        return Records(segment.templates(), segment.labels())

    def sample(self, count: int, seed: int = 0) -> Templates:
        """Up to `count` records drawn evenly and repeatably, in random order."""
        draws = min(self.end, -(-count * self.end // max(len(self), 1)), 16 * count)
        drawn = self.templates(np.random.default_rng(seed).choice(self.end, draws, replace=False))
        return drawn[np.flatnonzero(drawn.valid_bits)[:count]]

    def remembered(self, kind: str, settings: Any, compute: Callable[[], Any]) -> Any:
        """A JSON value that depends on the gallery's content and `settings`, computed once."""
        path = self.index_files.path(kind, self.manifest.content(), settings)
        return self.index_files.obtain(path, lambda: ({}, compute())).note["value"]

    def settled(self) -> Gallery:
        """The first 1, 2, 4, ... full segments, or all while there is none. What is derived
        from this part outlasts appends, until the gallery doubles."""
        full = self.end // self.manifest.segment_rows
        if not full:
            return self
        entries = self.manifest.segments[: 1 << full.bit_length() - 1]
        return Gallery(self.path, replace(self.manifest, segments=entries))

    @property
    def stamp(self) -> tuple[int, str]:
        """Names this gallery and this range of records, whatever is appended or removed later."""
        return self.manifest.history[-1]

    def as_of(self, stamp: tuple[int, str]) -> Gallery:
        """The records enrolled up to `stamp`, less those that have been removed by now."""
        latest = Manifest.read(self.path)
        if stamp not in latest.history:
            raise GalleryError(
                f"{self.path} is not the gallery that the run was made on. Give that gallery."
            )
        whole, rest = divmod(stamp[0], latest.segment_rows)
        entries = latest.segments[:whole]
        if rest:
            last = latest.segments[whole]
            live = np.count_nonzero(Gallery(self.path, latest).segment(whole).valid_bits[:rest])
            # A digest that names no file sends `segment` to the successor.
            cut = SegmentEntry(fingerprint([last.digest, rest]), rest, int(live))
            entries += (last if rest == last.rows else cut,)
        history = latest.history[: latest.history.index(stamp) + 1]
        manifest = replace(latest, segments=entries, history=history)
        return self if manifest == self.manifest else Gallery(self.path, manifest)
