"""The record of each change to a gallery: who made it, when, and to which enrolment numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuiris.core.erasure import ERASED, Redactor
from gpuiris.gallery.documents import read_document, write_document
from gpuiris.gallery.manifest import Manifest


@dataclass(frozen=True)
class Entry:
    """One change. Records go by enrolment number, which says nothing once they are erased.

    `token` is random, and stands in each segment that the change wrote. `enrolled` is the first
    number and the one after the last. Each of `removed` has one of `heirs`: another record of its
    subject, or -1. A held capture is removed too when it is enrolled or superseded. `erasure` is
    set where whole people were removed. `relabelled` has a record's number, and its subject and
    eye before the change. `renamed` has the new name of each subject whose records were all
    relabelled alike. `admission` has the numbers that a batch's records got in place of ids.
    `step` is the identity of the job's step that made the change.
    """

    generation: int
    token: str
    command: str
    time: str
    user: str
    inputs: Sequence[str] = ()
    counts: dict[str, int] = field(default_factory=dict)
    enrolled: Sequence[int] = (0, 0)
    removed: Sequence[int] = ()
    heirs: Sequence[int] = ()
    erasure: bool = False
    relabelled: Sequence[Sequence[Any]] = ()
    renamed: dict[str, str] = field(default_factory=dict)
    admission: dict[str, Any] | None = None
    step: str | None = None

    def described(self) -> dict[str, Any]:
        """What users are shown of it."""
        names = ("generation", "time", "user", "command", "inputs", "counts")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class Journal:
    entries: tuple[Entry, ...] = ()

    @classmethod
    def read(cls, path: Path) -> tuple[Journal, Manifest]:
        """A journal, and its copy of the manifest that it was written with."""
        return cls.from_json(read_document(path), path.name)

    @classmethod
    def from_json(cls, stored: dict[str, Any], name: str) -> tuple[Journal, Manifest]:
        journal = cls(tuple(Entry(**entry) for entry in stored["entries"]))
        return journal, replace(Manifest.from_json(stored["manifest"]), journal=name)

    def write(self, folder: Path, manifest: Manifest) -> str:
        """Write it with a copy of `manifest`, for `repair`, and return the file's name."""
        copy = replace(manifest, journal=None).to_json()
        entries = [vars(entry) for entry in self.entries]
        return write_document(folder, "journal", {"manifest": copy, "entries": entries})

    def removed(self) -> list[int]:
        return [number for entry in self.entries for number in entry.removed]

    def heirs(self) -> dict[int, int]:
        """For each removed record, the one that now stands for its subject, or -1."""
        heirs: dict[int, int] = {}
        for entry in reversed(self.entries):
            for number, heir in zip(entry.removed, entry.heirs, strict=True):
                heirs[number] = heirs.get(heir, heir)
        return heirs

    def erased_people(self) -> set[int]:
        """The numbers that belonged to people who have been erased."""
        erased = {number for entry in self.entries if entry.erasure for number in entry.removed}
        for entry in reversed(self.entries):
            inherited = zip(entry.removed, entry.heirs, strict=True)
            erased |= {number for number, heir in inherited if heir in erased}
        return erased

    def former_names(self, subjects: set[str]) -> set[str]:
        """What these subjects were called before they were renamed."""
        names, former = set(subjects), set()
        for entry in reversed(self.entries):
            earlier = {old for old, new in entry.renamed.items() if new in names}
            names = names - set(entry.renamed.values()) | earlier
            former |= earlier
        return former

    def naming_only(self, subjects: set[str], gone: set[int]) -> Journal:
        """For when it is not known who has been erased. With no name of an input, no former name
        but those of these `subjects`, and no earlier label of the records that are `gone`."""
        names = subjects | self.former_names(subjects)
        entries = [
            replace(
                entry,
                inputs=[ERASED] * len(entry.inputs),
                relabelled=[old for old in entry.relabelled if old[0] not in gone],
                renamed={old: new for old, new in entry.renamed.items() if new in names},
            )
            for entry in self.entries
        ]
        return Journal(tuple(entries))

    def without(self, numbers: set[int], subjects: set[str], redactor: Redactor) -> Journal:
        """With no earlier label of these records and subjects, and no erased name in any text."""
        entries = [
            replace(
                entry,
                inputs=redactor.redact_all(entry.inputs),
                relabelled=[
                    [number, ERASED if subject in subjects else subject, eye]
                    for number, subject, eye in entry.relabelled
                    if number not in numbers
                ],
                renamed={
                    old: new for old, new in entry.renamed.items() if not {old, new} & subjects
                },
            )
            for entry in self.entries
        ]
        return Journal(tuple(entries))
