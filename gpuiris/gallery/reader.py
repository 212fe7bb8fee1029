"""One snapshot of a gallery, read without a lock."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpuiris.core.errors import GalleryError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.core.records import Labels, Records, among
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.gallery.documents import read_document
from gpuiris.gallery.journal import Journal
from gpuiris.gallery.manifest import FORMAT, Manifest, SegmentEntry, Stamp, not_a_gallery
from gpuiris.gallery.marks import Mark
from gpuiris.gallery.named_marks import read_named_marks
from gpuiris.gallery.segment import OpenFiles, Segment
from gpuiris.gallery.staging import current_manifest
from gpuiris.gallery.state_files import StateFiles, is_read_only
from gpuiris.gallery.store import fingerprint

Derived = TypeVar("Derived")


def _scatter(parts: list[tuple[Array, Array]], least_type: DTypeLike) -> Array:
    """One array from parts, each of which is some values and the indexes that they go to."""
    widest = np.result_type(least_type, *{values.dtype for values, _ in parts})
    whole = np.empty(sum(len(values) for values, _ in parts), widest)
    for values, indexes in parts:
        whole[indexes] = values
    return whole


class Gallery:
    """An open gallery. What has been read from it stays checked, and in GPU memory.

    Each search that is given this object sees the gallery as it is when that search begins.
    The object's own methods show the records that there were when it was opened, less perhaps
    some that have been removed. `latest` gives a newer snapshot.
    """

    def __init__(
        self, path: PathLike, manifest: Manifest | None = None, files: OpenFiles | None = None
    ) -> None:
        self.path = Path(path).absolute()
        self.manifest = manifest or current_manifest(Path(path))
        if self.manifest.generation == 0:
            raise not_a_gallery(Path(path))
        self.geometry = Geometry(self.manifest.rows, self.manifest.columns)
        self.end = self.manifest.end
        self._files = files or OpenFiles(self.path)
        self.index_files = self._files.indexes
        self.state = StateFiles(self.path)
        if manifest is None and self.manifest.format < FORMAT:
            with suppress(OSError):  # then it is read where it is
                self.state.carry_over()
        self._segments: dict[int, Segment] = {}
        self._derived: dict[str, Any] = {}
        self._pinned = manifest is not None
        self._newer: Gallery | None = None

    def __len__(self) -> int:
        return self.manifest.live

    @property
    def population(self) -> int:
        """The number of records that a threshold is derived for. It counts those of the latest
        applicants, so that their admission and the same night's de-duplication agree."""
        return max(len(self), self.manifest.compared)

    # Other snapshots. They share this one's open files.

    def _snapshot(self, manifest: Manifest) -> Gallery:
        if self._pinned and manifest == self.manifest:
            return self
        return Gallery(self.path, manifest, self._files)

    def latest(self) -> Gallery:
        """The gallery as it is now."""
        manifest = current_manifest(self.path)
        if self._newer is not None and self._newer.manifest == manifest:
            return self._newer
        self._files.forget_stale(manifest)
        latest = self._snapshot(manifest)
        self._newer = None if latest is self else latest
        return latest

    def pinned(self) -> Gallery:
        """This snapshot, for searches that must not see the records enrolled after it."""
        return Gallery(self.path, self.manifest, self._files)

    def for_search(self) -> Gallery:
        return self.as_of(self.stamp) if self._pinned else self.latest()

    @property
    def stamp(self) -> Stamp:
        """Names this gallery and this range of records, whatever is appended or removed later."""
        return self.manifest.history[-1]

    def as_of(self, stamp: Stamp) -> Gallery:
        """The records enrolled up to `stamp`, less those that have been removed by now."""
        latest = self.latest()
        history = latest.manifest.history
        if stamp == latest.stamp:
            return latest
        if stamp not in history:
            raise GalleryError(
                f"{self.path} is not the gallery that the run was made on, or has been restored "
                "from a backup that is older than the run. Give that gallery, or make a new run."
            )
        full, rest = divmod(stamp[0], latest.manifest.segment_rows)
        entries = latest.manifest.segments[:full]
        if rest:
            last = latest.manifest.segments[full]
            if rest < last.rows:
                # This digest names no file, so the segment is read from its successor, `last`.
                live = np.count_nonzero(latest.segment(full).valid_bits[:rest])
                last = SegmentEntry(fingerprint([last.digest, rest]), rest, int(live))
            entries += (last,)
        history = history[: history.index(stamp) + 1]
        return self._snapshot(replace(latest.manifest, segments=entries, history=history))

    def settled(self) -> Gallery:
        """The first 1, 2, 4, ... full segments, or all while there is none.

        What is derived from this part outlasts appends, until the gallery doubles.
        """
        full = self.end // self.manifest.segment_rows
        if not full:
            return self
        entries = self.manifest.segments[: 1 << full.bit_length() - 1]
        return self._snapshot(replace(self.manifest, segments=entries))

    def held(self) -> Gallery:
        """The held applicants' captures, numbered from 0. They can be read, and searched in this
        process. It has no other snapshots."""
        manifest = self.manifest
        held = replace(manifest, segments=manifest.held, segment_rows=manifest.held_segment_rows)
        return Gallery(self.path, held, self._files)

    # Records

    def segment(self, position: int) -> Segment:
        if position not in self._segments:
            self._segments[position] = Segment(self._files, self.manifest, position)
        return self._segments[position]

    def segments(self) -> Iterator[Segment]:
        return map(self.segment, range(len(self.manifest.segments)))

    def _gather(self, numbers: Array) -> Iterator[tuple[Segment, Array, Array]]:
        """Each segment that holds any of `numbers`, their rows in it, and their indexes."""
        positions, rows = np.divmod(numbers, self.manifest.segment_rows)
        # NumPy sorts small integers by radix, which is many times faster.
        small = positions.astype(np.min_scalar_type(len(self.manifest.segments)))
        order = np.argsort(small, kind="stable")
        for indexes in np.split(order, np.flatnonzero(np.diff(small[order])) + 1):
            if len(indexes):
                yield self.segment(int(positions[indexes[0]])), rows[indexes], indexes

    def templates(self, numbers: Array) -> Templates:
        shape = (len(numbers), self.geometry.rows, self.geometry.row_bytes)
        codes, masks = np.empty(shape, np.uint8), np.empty(shape, np.uint8)
        for segment, rows, indexes in self._gather(numbers):
            stored = segment.templates(rows)
            codes[indexes], masks[indexes] = stored.codes[rows], stored.masks[rows]
        return Templates(codes, masks, self.geometry.columns)

    def valid_bits(self, numbers: Array) -> Array:
        parts = [(segment.valid_bits[rows], at) for segment, rows, at in self._gather(numbers)]
        return _scatter(parts, np.int32)

    def ids(self, numbers: Array) -> Array:
        parts = [(segment.ids(rows), at) for segment, rows, at in self._gather(numbers)]
        return _scatter(parts, "S1")

    def labels(self, numbers: Array | None = None) -> Labels:
        """The labels of these enrolment numbers, or of all."""
        if numbers is None:
            return Labels.join([segment.labels() for segment in self.segments()])
        parts = [(segment.labels(rows), at) for segment, rows, at in self._gather(numbers)]
        return Labels(
            _scatter([(labels.ids, at) for labels, at in parts], "S1"),
            _scatter([(labels.subjects, at) for labels, at in parts], "S1"),
            _scatter([(labels.eyes, at) for labels, at in parts], np.uint8),
        )

    def records(self, position: int) -> Records:
        return self.segment(position).records()

    def find(self, column: str, wanted: Array) -> Array:
        """The numbers, in order, of the records whose label in `column` is among `wanted`."""
        ordered = np.unique(wanted[wanted != b""])
        found = [np.empty(0, np.int64)]
        for segment in self.segments() if len(ordered) else ():
            listed = among(getattr(segment.labels(), column), ordered)
            found.append(segment.first + np.flatnonzero(listed))
        return np.concatenate(found)

    def records_of(self, subjects: Array) -> Array:
        """The numbers, in order, of these subjects' records.

        A record with no subject goes by its id, unless that is also a subject's name.
        """
        named = self.find("subjects", subjects)
        by_id = self.find("ids", np.setdiff1d(subjects, self.labels(named).subjects))
        return np.union1d(named, by_id[self.labels(by_id).subjects == b""])

    def removed(self) -> Array:
        """The enrolment numbers, in order, whose records have been removed."""
        found = [np.empty(0, np.int64)]
        for position, entry in enumerate(self.manifest.segments):
            if entry.live < entry.rows:
                segment = self.segment(position)
                found.append(segment.first + np.flatnonzero(segment.ids() == b""))
        return np.concatenate(found)

    def sample_numbers(self, count: int, seed: int = 0) -> Array:
        """The numbers of up to `count` records, drawn evenly and repeatably, in random order."""
        draws = min(self.end, -(-count * self.end // max(len(self), 1)), 16 * count)
        drawn = np.random.default_rng(seed).choice(self.end, draws, replace=False)
        return drawn[np.flatnonzero(self.valid_bits(drawn))[:count]]

    def sample(self, count: int, seed: int = 0) -> Templates:
        return self.templates(self.sample_numbers(count, seed))

    # The other files

    def derived(self, name: str, compute: Callable[[], Derived]) -> Derived:
        """A small value that depends only on this snapshot, kept in memory for its next search."""
        if name not in self._derived:
            self._derived[name] = compute()
        value: Derived = self._derived[name]
        return value

    def remembered(self, kind: str, settings: Any, compute: Callable[[], Any]) -> Any:
        """A JSON value that depends on the gallery's content and `settings`, computed once."""
        path = self.index_files.path(kind, self.manifest.content, settings)
        return self.index_files.obtain(path, lambda: ({}, compute())).note["value"]

    def retained(self, kind: str, settings: Any) -> Any:
        """The JSON value that `retain` was last given, whatever has changed since; or None."""
        return self.state.read(kind, settings)

    def retain(self, kind: str, settings: Any, value: Any) -> None:
        """As `state.write`, for a search, which goes on even if the gallery cannot be written."""
        try:
            self.state.write(kind, settings, value)
        except OSError as error:
            if not is_read_only(error):
                log.warning(
                    f"Cannot write to {self.state.folder} ({error.strerror}), so later commands "
                    f"will not know this run's {kind!r}."
                )

    def _current_document(self, kind: str, read: Callable[[Path], Any]) -> Any:
        """The journal or the marks as they are now, or None. A writer may replace the file."""
        while name := getattr(current_manifest(self.path), kind):
            try:
                return read(self.path / name)
            except FileNotFoundError:
                continue
        return None

    def journal(self) -> Journal:
        return self._current_document("journal", lambda path: Journal.read(path)[0]) or Journal()

    def marks(self) -> list[Mark]:
        stored = self._current_document("marks", read_document)
        if isinstance(stored, list):
            return read_named_marks(stored, self.latest()).marks
        return [Mark.from_json(mark) for mark in stored["marks"]] if stored else []
