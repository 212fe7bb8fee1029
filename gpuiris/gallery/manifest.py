"""The small JSON file that says what a gallery holds. Swapping it commits a change."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.files import write_json
from gpuiris.core.templates import Geometry
from gpuiris.gallery.store import fingerprint

FORMAT = 1
MANIFEST = "manifest.json"
RESTORE = "Restore it from a backup."

MAX_SEGMENT_ROWS = 1 << 16
MAX_SEGMENT_BYTES = 1 << 28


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

    @property
    def file(self) -> str:
        return f"segment-{self.digest}.h5"


@dataclass(frozen=True)
class Manifest:
    """Segment i holds the enrolment numbers from i * segment_rows on, without gaps.

    `history` has, for each enrolment, the count of numbers after it and a random token, which
    tells a gallery from a copy that has gone its own way. Generation 0 is a gallery being created.
    """

    generation: int = 0
    rows: int = 0
    columns: int = 0
    encoder: str | None = None
    segment_rows: int = 0
    segments: tuple[SegmentEntry, ...] = ()
    history: tuple[tuple[int, str], ...] = ()

    @property
    def end(self) -> int:
        """The next enrolment number."""
        return sum(entry.rows for entry in self.segments)

    @property
    def live(self) -> int:
        return sum(entry.live for entry in self.segments)

    def content(self, segments: int | None = None) -> str:
        """A name for what the gallery holds, or its first `segments` do."""
        return fingerprint([entry.digest for entry in self.segments[:segments]])

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            version = int(stored["format"])
            if version > FORMAT:
                raise GalleryError(
                    f"{folder} has gallery format {version}, and this gpuiris reads up to "
                    f"{FORMAT}. Upgrade gpuiris."
                )
            if stored.pop("checksum") != fingerprint(stored):
                raise ValueError("it fails its checksum")
        except (FileNotFoundError, NotADirectoryError):
            raise not_a_gallery(folder) from None
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(f"{path} is damaged ({error}). {RESTORE}") from error
        del stored["format"]
        stored["segments"] = tuple(SegmentEntry(**entry) for entry in stored["segments"])
        stored["history"] = tuple(map(tuple, stored["history"]))
        return cls(**stored)

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        write_json(folder / MANIFEST, {**content, "checksum": fingerprint(content)})


def not_a_gallery(folder: Path) -> GalleryError:
    return GalleryError(f"{folder} is not a gallery. Check the path, or create it with `enroll`.")
