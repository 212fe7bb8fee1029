"""Chooses among the files of marks in a folder, and keeps the marks on people who are left."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from gpuiris.core.errors import GalleryError
from gpuiris.core.templates import Array
from gpuiris.gallery.documents import write_document
from gpuiris.gallery.manifest import FORMAT, Origin
from gpuiris.gallery.marks import Mark, MarkedSubject
from gpuiris.gallery.marks_file import write_marks_file
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.staging import STAGING
from gpuiris.gallery.survey import Losses, MarksFile, Survey, listed


class MarksRepair:
    """The newest file of marks. Each later one holds all that still counts of the others."""

    def __init__(self, survey: Survey, losses: Losses) -> None:
        self._survey, self._losses = survey, losses
        self._file = file = self._undated() or self._newest()
        numbered = file.content if file and file.origin else {"marks": [], "heirs": []}
        self._marks = [Mark.from_json(mark) for mark in numbered["marks"]]
        self.heirs: dict[int, int] = dict(numbered["heirs"])

    def _newest(self) -> MarksFile | None:
        survey, known = self._survey, self._survey.known
        newest = survey.marks[-1] if survey.marks else None
        if newest and survey.age(newest.name) >= max(known.generation, 1):
            return newest
        if not known.marks:
            return None
        cause = survey.absence(known.marks)
        if newest:
            cause += f" The marks of {newest.name} are older: give `decide` the later tables again."
        self._losses.causes.append(cause)
        return newest

    def _undated(self) -> MarksFile | None:
        """A file of format 2 that may be newer than the one which the manifest names."""
        survey = self._survey
        if (survey.known.generation and survey.known.format == FORMAT) or any(
            file.origin for file in survey.marks
        ):
            return None
        named = [file.content for file in survey.marks if file.name == survey.known.marks]
        current = {repr(mark) for content in named for mark in content}
        files = [
            file
            for file in survey.marks
            if not survey.age(file.name) and not current.issuperset(map(repr, file.content))
        ]
        if len(files) > 1:
            raise GalleryError(
                f"Nothing says which of {listed([file.name for file in files])} in "
                f"{survey.folder} has the latest marks. Move the older files out, and repair "
                "again. Nothing was changed."
            )
        for file in files:
            self._losses.causes.append(
                f"Nothing says whether {file.name} has the latest marks. If it is older, move it "
                "out of the folder; --drop-missing takes it for the latest."
            )
        return files[0] if files else None

    def numbers_given_out(self) -> Array:
        ends = (end for mark in self._marks for end in (mark.a, mark.b))
        numbers = [number for end in ends for number in end.numbers]
        return np.array([*numbers, *self.heirs.values()], np.int64)

    def _standing(self, marks: Iterable[Mark], heirs: Mapping[int, int], age: int) -> list[Mark]:
        """An outdated file may hold the marks, and the names, of people who have been erased."""
        survey = self._survey
        later = (entry for entry in survey.journal.entries if entry.generation > age)
        outdated = not survey.journal_covers(age) or any(entry.removed for entry in later)
        given_up = {number for number in self._losses.numbers if number >= HELD}

        def stands(subject: MarkedSubject) -> bool:
            if any(heirs.get(number, number) >= 0 for number in subject.numbers):
                return True
            last_known = (self.heirs.get(number, number) for number in subject.numbers)
            return not outdated and given_up.isdisjoint(last_known)

        kept = [mark for mark in marks if stands(mark.a) and stands(mark.b)]
        return [replace(mark, note="") for mark in kept] if outdated else kept

    def write(self, heirs: Mapping[int, int], has_register: bool, origin: Origin) -> str | None:
        """`heirs` has, for each record that is gone, the one that now stands for it, or -1."""
        file, staged = self._file, self._survey.folder / STAGING
        if file is None:
            return None
        if file.origin is None:
            # Their applicants have no numbers, and would be entered in the register twice.
            if has_register:
                self._give_up(len(file.content))
                return None
            return write_document(staged, "marks", file.content)
        marks = self._standing(self._marks, heirs, self._survey.age(file.name))
        self._give_up(len(self._marks) - len(marks))
        return write_marks_file(staged, marks, heirs, origin)

    def _give_up(self, count: int) -> None:
        if count:
            self._losses.marks = count
            self._losses.causes.append(f"{count:,} marks are about people who cannot be found.")
