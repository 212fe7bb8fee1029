"""Stages the changes to one series of segments: the enrolled records, or the held ones."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gpuiris.core.files import make_folder
from gpuiris.core.records import Records
from gpuiris.core.templates import Array
from gpuiris.gallery.manifest import Origin, SegmentEntry
from gpuiris.gallery.segment import OpenFiles, read_segment, write_segment
from gpuiris.gallery.staging import STAGING


class SegmentWriter:
    """`end` is the next record's number in the `series`. `origin` names the change."""

    def __init__(
        self,
        folder: Path,
        series: str,
        entries: Sequence[SegmentEntry],
        rows: int,
        origin: Callable[[], Origin],
    ) -> None:
        self._folder, self._series, self._origin = folder, series, origin
        self.segment_rows = rows
        self._entries = list(entries)
        self.end = sum(entry.rows for entry in entries)
        self._unwritten: list[Records] = []  # of the last segment

    def _write(self, position: int, records: Records) -> None:
        staged, first = self._folder / STAGING, position * self.segment_rows
        make_folder(staged)
        entry = write_segment(staged, first, records, self._origin(), self._series)
        self._entries[position : position + 1] = [entry]

    def _read(self, position: int) -> Records:
        """A segment's records as this change has left them so far."""
        files = OpenFiles(self._folder, self._folder / STAGING)
        return read_segment(files.segment(self._entries[position]).open())

    def written(self) -> tuple[SegmentEntry, ...]:
        """All the segments, once those that are still in memory have been written."""
        if self._unwritten:
            self._write(len(self._entries), Records.join(self._unwritten))
            self._unwritten = []
        return tuple(self._entries)

    def append(self, records: Records) -> None:
        while len(records):
            if self.end % self.segment_rows and not self._unwritten:  # the last segment has room
                self._unwritten = [self._read(len(self._entries) - 1)]
                self._entries.pop()
            room = self.segment_rows - self.end % self.segment_rows
            fitting, records = records[:room], records[room:]
            self._unwritten.append(fitting)
            self.end += len(fitting)
            if len(fitting) == room:
                self.written()

    def edit(self, numbers: Array, edit: Callable[[Records, Array, Array], Records]) -> None:
        """Rewrite each segment as `edit(its records, rows, those rows' indexes in numbers)`."""
        self.written()
        positions, rows = np.divmod(numbers, self.segment_rows)
        for position in np.unique(positions).tolist():
            indexes = np.flatnonzero(positions == position)
            self._write(position, edit(self._read(position), rows[indexes], indexes))

    def blank(self, numbers: Array) -> None:
        self.edit(numbers, lambda records, rows, _: records.blanked(rows))
