"""What lies in the folder of a gallery that needs repair, and how old each file is.

A file's *age* is the latest generation in which it is known to have been part of the gallery: that
of the change that wrote it, or of a manifest that names it. So a larger age is a newer file.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.gallery import staging
from gpuiris.gallery.journal import Journal
from gpuiris.gallery.manifest import ENROLLED_SERIES, MANIFEST, Manifest, Origin
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.salvage import SuspectFile, salvage_document

MAX_NAMED = 20  # in a message


def listed(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(map(repr, names[:MAX_NAMED])) + more


def foreign(path: Path) -> GalleryError:
    return GalleryError(
        f"{path} is not of the same gallery as the files beside it: it is from another one, or "
        "from a copy that has been changed in other ways. Move the files that do not belong out "
        "of the folder, and repair again. Nothing was changed."
    )


@dataclass
class Losses:
    """Each of the `causes` is a sentence on what cannot be recovered, or cannot be known.

    `numbers` are those of the lost records, enrolled or held. `ids` names the enrolled ones, as far
    as their ids can be read, and `applicants` the held. `unlabelled` names the records that are
    kept without their subject or eye.
    """

    causes: list[str] = field(default_factory=list)
    numbers: set[int] = field(default_factory=set)
    ids: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    applicants: list[str] = field(default_factory=list)
    marks: int = 0

    @property
    def enrolled(self) -> int:
        return sum(number < HELD for number in self.numbers)


@dataclass(frozen=True)
class MarksFile:
    """`content` is a list in format 2, which did not date its marks."""

    name: str
    content: Any
    flawless: bool

    @property
    def origin(self) -> Origin | None:
        return None if isinstance(self.content, list) else Origin(*self.content["origin"])


class Survey:
    """`known` is the latest manifest of which there is a copy, and `journal` the latest journal.
    `newest` is the latest generation that any file shows. It is later than `known` if changes have
    been made whose manifest and journal are both lost."""

    def __init__(self, folder: Path, losses: Losses) -> None:
        self.folder = folder
        self.files: list[SuspectFile] = []
        self.marks: list[MarksFile] = []
        self._unreadable: list[str] = []
        journals = self._read_files()
        self.journal, with_journal = journals[-1] if journals else (Journal(), Manifest())
        self._tokens = {entry.generation: entry.token for entry in self.journal.entries}
        for journal, manifest in journals:
            self._check_token(manifest.generation, journal.entries[-1].token, str(manifest.journal))
        manifests = self._in_one_line([manifest for _, manifest in journals])
        self.known = manifests[-1] if manifests else Manifest()
        self._ages = {name: each.generation for each in manifests for name in each.files}
        self._date_by_origins(with_journal)
        self.newest = max([self.known.generation, *self._ages.values()])
        self.files.sort(key=lambda file: self.age(file.name))
        self.marks.sort(key=lambda file: self.age(file.name))
        for name in self._unreadable:
            if name not in self._ages:
                losses.causes.append(f"{name} cannot be read, and may be newer than the others.")
            elif name == self.known.journal:
                losses.causes.append(f"{name}, the journal, is damaged.")
        if self.newest > self.known.generation and self.has_register:
            losses.causes.append(
                f"The gallery had come to generation {self.newest}, but there is no manifest or "
                f"journal after generation {self.known.generation}. So nothing says whether the "
                "files of applications, marks and erased captures that are here are the latest; "
                "--drop-missing takes them for that."
            )

    def _read_files(self) -> list[tuple[Journal, Manifest]]:
        """Returns the journals, oldest first."""
        journals = []
        for name in sorted(staging.content_files(self.folder)):
            path = self.folder / name
            try:
                if name.startswith("journal-"):
                    journals.append(Journal.from_json(salvage_document(path)[0], name))
                elif name.startswith("marks-"):
                    self.marks.append(MarksFile(name, *salvage_document(path)))
                else:
                    self.files.append(SuspectFile(path))
            except DamagedFileError:
                self._unreadable.append(name)
        return sorted(journals, key=lambda pair: pair[1].generation)

    def _check_token(self, generation: int, token: str, name: str) -> None:
        """Two copies of a gallery that have gone different ways gave a generation two tokens."""
        if self._tokens.setdefault(generation, token) != token:
            raise foreign(self.folder / name)

    def _in_one_line(self, copies: list[Manifest]) -> list[Manifest]:
        """The manifest and the journals' `copies` of it, oldest first."""
        places = [(copy, str(copy.journal)) for copy in copies]
        if (self.folder / MANIFEST).exists():
            with suppress(DamagedFileError):
                places.append((Manifest.read(self.folder), MANIFEST))
        places.sort(key=lambda place: place[0].generation)
        for (older, one), (newer, other) in pairwise(places):
            rivals = older.generation == newer.generation and older.files != newer.files
            if rivals or newer.history[: len(older.history)] != older.history:
                raise foreign(self.folder / (other if other == MANIFEST else one))
        return [manifest for manifest, _ in places]

    def _date_by_origins(self, with_journal: Manifest) -> None:
        files: list[SuspectFile | MarksFile] = [*self.files, *self.marks]
        for file in files:
            # A copy may have written the very same content, and so the same name, at another time.
            is_ours = file.name in with_journal.files
            if file.origin and not (is_ours and file.origin.generation <= with_journal.generation):
                self._check_token(file.origin.generation, file.origin.token, file.name)
                self._ages[file.name] = max(self.age(file.name), file.origin.generation)

    @property
    def has_register(self) -> bool:
        """Whether the gallery has had applications, marks or erased captures."""
        others = staging.content_files(self.folder) | self.known.files
        return any(name.startswith(("held-", "register-", "marks-")) for name in others) or any(
            file.origin and file.origin.has_register for file in self.of_kind(ENROLLED_SERIES)
        )

    def age(self, name: str) -> int:
        """0 for a file of an earlier format that no manifest names."""
        return self._ages.get(name, 0)

    def of_kind(self, kind: str) -> list[SuspectFile]:
        """The readable segments of a series, or the "register" files, oldest first."""
        return [file for file in self.files if file.name.startswith(f"{kind}-")]

    def absence(self, name: str) -> str:
        """Says that a file which the manifest names is not to be had."""
        fault = "cannot be read" if (self.folder / name).exists() else "is missing"
        return f"{name} {fault}, and no newer file stands in for it."

    def journal_covers(self, age: int) -> bool:
        """Whether the journal has every change that was made after this generation."""
        later = sum(entry.generation > age for entry in self.journal.entries)
        return later == self.newest - age
