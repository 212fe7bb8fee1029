"""Rebuilds a series of segments from all the versions of them that a folder holds.

A record's id and bits never change, so any version that passes its checksums supplies them. Its
labels come from the newest. It is gone if any version, or the journal, shows that it was removed.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from gpuiris.core.errors import GalleryError
from gpuiris.core.missing import without_missing
from gpuiris.core.records import Labels, Records, texts
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.gallery.manifest import HELD_SERIES, Manifest, Origin, SegmentEntry
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.salvage import SuspectFile
from gpuiris.gallery.segment import write_segment
from gpuiris.gallery.staging import STAGING
from gpuiris.gallery.survey import Losses, Survey, foreign

FIXED, LABELS = ("ids", "codes", "masks"), ("subjects", "eyes")
UNKNOWN = -1  # in place of an age


def geometry_of(file: SuspectFile) -> Geometry:
    return Geometry(file.shapes["codes"][1], file.note["columns"])


def _rows(file: SuspectFile) -> int:
    return file.shapes["ids"][0]


class _Merged:
    """One segment. `ages` has the age of the version that each value came from. `intact` is the
    newest version, for as long as it is flawless and holds just what this does."""

    def __init__(self, rows: int, geometry: Geometry) -> None:
        blank, self._geometry = Records.blank(rows, geometry), geometry
        self.columns = {"codes": blank.templates.codes, "masks": blank.templates.masks}
        self.columns |= vars(blank.labels)
        self.ages = {name: np.full(rows, UNKNOWN) for name in self.columns}
        self.removed = np.zeros(rows, bool)
        self.intact: SuspectFile | None = None
        self.damaged: list[str] = []

    def add(self, file: SuspectFile, age: int) -> None:
        """Versions are added oldest first."""
        found, removed = file.read(), self.removed[: _rows(file)]
        arrays, trusted = found.arrays, found.trusted
        if file.origin is None:
            arrays["subjects"] = without_missing(arrays["subjects"])
        no_bits = trusted["masks"] & ~arrays["masks"].any(axis=(1, 2))
        blank = np.where(trusted["ids"], arrays["ids"] == b"", no_bits)
        # Only the files of format 1 may come out of order.
        if file.origin and (removed & trusted["ids"] & ~blank).any():
            raise foreign(file.path)
        removed |= blank
        for name, column in self.columns.items():
            rows = np.flatnonzero(trusted[name] & ~removed)
            both = rows[self.ages[name][rows] != UNKNOWN]
            if name in FIXED and (column[both] != arrays[name][both]).any():
                raise foreign(file.path)
            self.columns[name] = column.astype(np.result_type(column, arrays[name]), copy=False)
            self.columns[name][rows], self.ages[name][rows] = arrays[name][rows], age
        self.intact = file if found.flawless and np.array_equal(blank, self.removed) else None
        if not all(rows.all() for rows in trusted.values()):
            self.damaged.append(file.path.name)

    def remove(self, rows: Array) -> None:
        if not self.removed[rows].all():
            self.removed[rows], self.intact = True, None

    def lacking(self, names: tuple[str, ...]) -> Array:
        """The rows of the records of which no version supplies one of these columns."""
        unknown = np.any([self.ages[name] == UNKNOWN for name in names], axis=0)
        return np.flatnonzero(unknown & ~self.removed)

    def forget_label(self, name: str, rows: Array) -> None:
        column = self.columns[name]
        column[rows], self.ages[name][rows] = column.dtype.type(), UNKNOWN

    def labels(self) -> Labels:
        return Labels(*(self.columns[name] for name in ("ids", *LABELS)))

    def records(self) -> Records:
        templates = Templates(self.columns["codes"], self.columns["masks"], self._geometry.columns)
        return Records(templates, self.labels()).blanked(np.flatnonzero(self.removed))


class SeriesRepair:
    """`known` gives the gallery's shape. New files are staged, with this `origin`."""

    def __init__(
        self, survey: Survey, known: Manifest, series: str, origin: Origin, losses: Losses
    ) -> None:
        self._survey, self._series, self._origin, self._losses = survey, series, origin, losses
        self._entries, self._is_held = known.series(series), series == HELD_SERIES
        self._geometry = Geometry(known.rows, known.columns)
        self._base = HELD if self._is_held else 0
        self.segment_rows = known.held_segment_rows if self._is_held else known.segment_rows
        self._versions: dict[int, list[SuspectFile]] = defaultdict(list)
        for file in survey.of_kind(series):
            position, misaligned = divmod(file.note["first_number"], self.segment_rows)
            if misaligned or geometry_of(file) != self._geometry or _rows(file) > self.segment_rows:
                raise foreign(file.path)
            self._versions[position].append(file)
        self.count = max(len(self._entries), max(self._versions, default=-1) + 1)
        entries = survey.journal.entries
        self._removed = np.array(survey.journal.removed(), np.int64)
        relabelled = [(old[0], entry.generation) for entry in entries for old in entry.relabelled]
        self._relabelled = np.array(relabelled, np.int64).reshape(-1, 2).T

    def age(self, position: int) -> int:
        return max((self._survey.age(file.name) for file in self._versions[position]), default=0)

    def rebuild(self, advance: Callable[[int], None]) -> list[SegmentEntry]:
        entries = []
        for position in range(self.count):
            entries.append(self._segment(position))
            advance(1)
        return entries

    def _segment(self, position: int) -> SegmentEntry:
        versions, first = self._versions[position], position * self.segment_rows
        entry = self._entries[position] if position < len(self._entries) else None
        rows = self.segment_rows
        if position == self.count - 1:
            rows = max([entry.rows if entry else 0, *map(_rows, versions)])
        merged = _Merged(rows, self._geometry)
        for file in versions:
            merged.add(file, self._survey.age(file.name))
        if entry and not self._has_version_of(entry, position, merged):
            self._losses.causes.append(self._survey.absence(entry.file))
        removed = self._removed - self._base - first
        merged.remove(removed[(removed >= 0) & (removed < rows)])
        self._give_up_records(merged, first)
        self._give_up_labels(merged, position)
        # Which held captures were removed, the register says.
        if entry and not self._is_held and (~merged.removed[: entry.rows]).sum() > entry.live:
            raise GalleryError(
                f"{versions[-1].path} holds records that were removed later, and nothing says "
                f"which. Restore {entry.file}, or move that file out and pass --drop-missing. "
                "Nothing was changed."
            )
        if merged.intact:
            live = int(np.count_nonzero(~merged.removed))
            return SegmentEntry(merged.intact.digest, rows, live, self._series)
        staged = self._survey.folder / STAGING
        return write_segment(staged, first, merged.records(), self._origin, self._series)

    def _has_version_of(self, entry: SegmentEntry, position: int, merged: _Merged) -> bool:
        """Whether a version is at least as new as the manifest's `entry`."""
        known, versions = self._survey.known, self._versions[position]
        if versions and self.age(position) >= known.generation:
            return True
        rows = max(map(_rows, versions), default=0)
        if known.format > 1 or rows < entry.rows:
            return False
        # A segment of format 1 has no date. But it changes only by growing, and by losing records.
        live = int(np.count_nonzero(~merged.removed[: entry.rows]))
        return live < entry.live or (live == entry.live and rows > entry.rows)

    def _give_up_records(self, merged: _Merged, first: int) -> None:
        if not len(rows := merged.lacking(FIXED)):
            return
        losses, labels = self._losses, merged.labels()[rows]
        kind = "held captures" if self._is_held else "records"
        span = f"numbered between {first + rows[0]:,} and {first + rows[-1]:,}"
        fault = f"are damaged in {merged.damaged[-1]}" if merged.damaged else "are in no file"
        losses.causes.append(f"{len(rows):,} {kind}, {span}, {fault}.")
        losses.numbers |= set((self._base + first + rows).tolist())
        names = labels.names if self._is_held else labels.ids
        (losses.applicants if self._is_held else losses.ids).extend(texts(names[names != b""]))
        merged.remove(rows)

    def _give_up_labels(self, merged: _Merged, position: int) -> None:
        """A label that was corrected after the newest readable version must not come back."""
        survey, losses, first = self._survey, self._losses, position * self.segment_rows
        rows, generations = self._relabelled - np.array([[self._base + first], [0]])
        within = (rows >= 0) & (rows < len(merged.removed))
        rows, generations = rows[within], generations[within]
        for name in LABELS:
            merged.forget_label(name, rows[merged.ages[name][rows] < generations])
        rows = merged.lacking(LABELS)
        if len(rows) and self._is_held:  # an application is kept whole, or not at all
            merged.ages["codes"][rows] = UNKNOWN
            self._give_up_records(merged, first)
        elif len(rows):
            merged.intact = None
            losses.unlabelled += texts(merged.labels().ids[rows])
            losses.causes.append(f"The labels of {len(rows):,} records are in no readable file.")
        ages = np.array([merged.ages[name][~merged.removed] for name in LABELS])
        oldest = int(ages[ages != UNKNOWN].min(initial=self.age(position)))
        if merged.damaged and oldest < self.age(position) and not survey.journal_covers(oldest):
            losses.causes.append(
                f"{merged.damaged[-1]} is damaged, and an older file's labels may be out of date."
            )
