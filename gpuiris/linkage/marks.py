"""A reviewer's decisions on pairs of subjects."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels, among
from gpuiris.core.templates import Array
from gpuiris.formats.sheets import read_sheet
from gpuiris.linkage.subjects import Subjects

# The enrolment numbers of a record of each subject, and whether they are the same person.
Mark: TypeAlias = tuple[int, int, bool]


def read_marks(path: Path, labels: Labels) -> list[Mark]:
    """Subjects go by name. The columns `id_a` and `id_b` settle it where a name is not enough."""
    rows = [
        (line, row)
        for line, row in read_sheet(path, ("subject_a", "subject_b", "mark"))
        if row["mark"]
    ]
    wanted = np.unique(np.array([text.encode() for _, row in rows for text in row.values()], "S"))
    names = np.where(labels.subjects != b"", labels.subjects, labels.ids)
    records: dict[str, list[int]] = {}
    for number in np.flatnonzero(among(np.strings.strip(names), wanted) & (names != b"")).tolist():
        records.setdefault(names[number].decode().strip(), []).append(number)

    def record(line: int, row: dict[str, str], side: str) -> int:
        name, own_id = row[f"subject_{side}"], row.get(f"id_{side}", "")
        numbers = records.get(name, [])
        numbers = [n for n in numbers if labels.ids[n].decode().strip() == own_id] or numbers
        if len({labels.subjects[number] or number for number in numbers}) != 1:
            cause = (
                f"is ambiguous. Give id_{side}"
                if numbers
                else "is not in the gallery. Keep names as text, with their zeros"
            )
            raise InputError(f"{path}, line {line}: the subject {name!r} {cause}.")
        return numbers[0]

    for line, row in rows:
        if row["mark"].lower() not in ("same", "different"):
            raise InputError(
                f"{path}, line {line}: a mark is same or different, not {row['mark']!r}."
            )
    return [
        (record(line, row, "a"), record(line, row, "b"), row["mark"].lower() == "same")
        for line, row in rows
    ]


def marked_subjects(marks: Sequence[Mark], subjects: Subjects) -> tuple[Array, Array]:
    """The (2, count) subjects marked the same, and those marked different. The last mark counts."""
    ids, size = subjects.labels.ids, len(subjects.of)
    latest = {
        tuple(sorted(subjects.of[[a, b]])): same
        for a, b, same in marks
        if max(a, b) < size and ids[a] and ids[b]
    }
    pairs = np.array(list(latest), np.int64).reshape(-1, 2)
    same = np.array(list(latest.values()), bool)
    return pairs[same].T, pairs[~same].T
