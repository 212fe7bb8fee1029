"""The small JSON file that says what a gallery holds."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.files import write_json
from gpuiris.core.templates import Geometry
from gpuiris.gallery.store import fingerprint

FORMAT = 3
MANIFEST = "manifest.json"
JOURNALS = f"journal-{'[0-9a-f]' * 32}.json"
RESTORE = "Restore that file from a backup, or run `gpuiris repair`."

MAX_SEGMENT_ROWS = 1 << 16
MAX_SEGMENT_BYTES = 1 << 28
MAX_HELD_SEGMENT_ROWS = 1 << 13  # held records often leave, and each time their file is rewritten

# The two series of segments. Their files' names start with these words.
ENROLLED_SERIES, HELD_SERIES = "segment", "held"

# Names one enrolment: the count of enrolment numbers after it, and a random token.
Stamp: TypeAlias = tuple[int, str]


class Origin(NamedTuple):
    """Which change wrote a file. It is for `repair`, and no digest of a segment covers it.

    `has_register` says that the gallery then had applications, marks or erased captures. `part` is
    a register file's place among those.
    """

    generation: int
    token: str
    has_register: bool = False
    part: int = 0


def segment_rows_for(geometry: Geometry) -> int:
    """The largest power of two within both limits on a segment."""
    fitting = MAX_SEGMENT_BYTES // (2 * geometry.code_bytes)
    return min(MAX_SEGMENT_ROWS, 1 << fitting.bit_length() - 1)


@dataclass(frozen=True)
class SegmentEntry:
    """`rows` counts enrolment numbers, and `live` the records not removed."""

    digest: str
    rows: int
    live: int
    series: str = ENROLLED_SERIES

    @property
    def file(self) -> str:
        return f"{self.series}-{self.digest}.h5"


@dataclass(frozen=True)
class Manifest:
    """Segment i holds the enrolment numbers from i * segment_rows on, without gaps.

    `generation` counts the changes. `history` has a stamp for each enrolment, which tells a
    gallery from a copy that has since been given other records. `journal`, `marks` and `register`
    are the names of those files, and `held` has the segments of held applicants' captures.
    `compared` is how many records the latest applicants were compared with, less those removed
    since. Earlier formats lack some of these fields, and are otherwise the same.
    """

    generation: int = 0
    rows: int = 0
    columns: int = 0
    encoder: str | None = None
    segment_rows: int = 0
    segments: tuple[SegmentEntry, ...] = ()
    history: tuple[Stamp, ...] = ()
    journal: str | None = None
    marks: str | None = None
    held: tuple[SegmentEntry, ...] = ()
    register: tuple[str, ...] = ()
    compared: int = 0
    format: int = FORMAT

    @property
    def held_segment_rows(self) -> int:
        return min(self.segment_rows, MAX_HELD_SEGMENT_ROWS)

    def series(self, name: str) -> tuple[SegmentEntry, ...]:
        return self.held if name == HELD_SERIES else self.segments

    @cached_property
    def end(self) -> int:
        """The next enrolment number."""
        return sum(entry.rows for entry in self.segments)

    @cached_property
    def live(self) -> int:
        return sum(entry.live for entry in self.segments)

    @cached_property
    def files(self) -> frozenset[str]:
        """The names of all the files that make up the gallery, but for the manifest itself."""
        documents = (name for name in (self.journal, self.marks) if name)
        segments = (entry.file for entry in (*self.segments, *self.held))
        return frozenset([*segments, *documents, *self.register])

    @cached_property
    def content(self) -> str:
        """A name for the records that the gallery holds."""
        return self.content_of_first(len(self.segments))

    def content_of_first(self, segments: int) -> str:
        return fingerprint([entry.digest for entry in self.segments[:segments]])

    @cached_property
    def contents(self) -> frozenset[str]:
        """The names of each segment, of the first 1, 2, 4, ... together, and of the whole."""
        powers = range(len(self.segments).bit_length())
        leading = (self.content_of_first(1 << power) for power in powers)
        segments = (entry.digest for entry in (*self.segments, *self.held))
        return frozenset([self.content, *leading, *segments])

    def to_json(self) -> dict[str, Any]:
        stored = {field.name: getattr(self, field.name) for field in fields(self)}
        return stored | {name: list(map(vars, stored[name])) for name in ("segments", "held")}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Manifest:
        return replace(
            cls(**stored),
            segments=tuple(SegmentEntry(**entry) for entry in stored["segments"]),
            held=tuple(SegmentEntry(**entry) for entry in stored.get("held", ())),
            register=tuple(stored.get("register", ())),
            history=tuple(map(tuple, stored["history"])),
        )

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        try:
            return _parse((folder / MANIFEST).read_bytes(), folder)
        except (FileNotFoundError, NotADirectoryError):
            if any(folder.glob("segment-*.h5")) or any(folder.glob(JOURNALS)):
                raise DamagedFileError(
                    f"{folder / MANIFEST} is missing. {repair_advice(folder)}"
                ) from None
            raise not_a_gallery(folder) from None

    def write(self, folder: Path) -> None:
        stored = self.to_json()
        write_json(folder / MANIFEST, stored | {"checksum": fingerprint(stored)})


@lru_cache(maxsize=4)  # a search reads the manifest often, and a large one is slow to parse
def _parse(text: bytes, folder: Path) -> Manifest:
    try:
        stored = json.loads(text)
        version = int(stored["format"])
        if version > FORMAT:
            raise GalleryError(
                f"{folder} has gallery format {version}, and this gpuiris reads up to "
                f"{FORMAT}. Upgrade gpuiris."
            )
        if stored.pop("checksum") != fingerprint(stored):
            raise ValueError("it fails its checksum")
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedFileError(
            f"{folder / MANIFEST} is damaged ({error}). {repair_advice(folder)}"
        ) from error
    return Manifest.from_json(stored)


def repair_advice(folder: Path) -> str:
    return f"Run `gpuiris repair {folder}`, which rebuilds the gallery from its files."


def not_a_gallery(folder: Path) -> GalleryError:
    return GalleryError(f"{folder} is not a gallery. Check the path, or create it with `enroll`.")
