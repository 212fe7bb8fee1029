"""The results of `admit` and `cases`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from gpuiris.core.columns import Columns
from gpuiris.core.errors import GalleryError
from gpuiris.core.records import Labels
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.gallery.store import Store
from gpuiris.gallery.stored_file import StoredFile
from gpuiris.linkage.admission import casefile as reasons
from gpuiris.linkage.admission.casefile import Casefile
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.results.writing import review_content, write_results
from gpuiris.search.checkpoint import ADMISSION, Checkpoint

# What to do about a held applicant: by the reason, and else by the decision.
ADVICE = {
    reasons.NAME_TAKEN: "Admit the same captures again under another name.",
    reasons.ID_TAKEN: "Admit the same captures again under other ids.",
    reasons.ID_TWICE: "Give each capture its own id, and admit them again.",
    reasons.RETURNING: "Mark the pair same. To add the captures to the subject, use enroll.",
    reasons.MATCHED_ERASED: "If this person may be enrolled, repeat admit with --allow-erased.",
    reasons.NO_LONGER_HELD: "Run decide, or repeat admit, to enrol the applicant.",
    b"recapture": "Capture the person again, and admit them under the same name.",
    b"with candidate": "Mark the applicant's pairs, and give the saved marks to decide.",
    b"without candidate": "Admit each person's captures under a name of their own.",
}
NOTHING_TO_DO = "Nothing is left to do: a reviewer has confirmed the duplicate."


def applied(casefile: Casefile, applications: Array) -> Array:
    """The time of each application, as text."""
    times = casefile.register.applications.time[applications].astype("datetime64[s]")
    return np.strings.add(np.datetime_as_string(times), "+00:00")


def _held_table(casefile: Casefile, subjects: Array) -> Table:
    table, applications = casefile.decisions_of(subjects), casefile.applications(subjects)
    kinds = np.where(table.candidate != "", b"with candidate", b"without candidate")
    kinds = np.where(table.decision == "recapture", b"recapture", kinds).tolist()
    given = zip(casefile.standing(subjects).reason.tolist(), kinds, strict=True)
    advice = np.array([ADVICE.get(reason, ADVICE[kind]) for reason, kind in given], object)
    advice[casefile.register.applications.state[applications] == State.CLOSED] = NOTHING_TO_DO
    more = {"application": applications, "applied": applied(casefile, applications)}
    return Table(**table.columns, **more, advice=advice)


@dataclass(frozen=True)
class StoredLabels(Columns):
    """Each label in a folder's results, with a record's number and its application, so that an
    erasure finds a person there under any name."""

    numbers: Array
    owners: Array
    ids: Array
    names: Array

    @classmethod
    def of(cls, register: Register, numbers: Array, labels: Labels | None = None) -> Self:
        labels = register.records.labels(numbers) if labels is None else labels
        return cls(numbers, register.application_of(numbers), labels.ids, labels.names)

    @classmethod
    def load(cls, folder: RunFolder, register: Register) -> tuple[Self, Array]:
        """With the application of each row of the decisions."""
        file = StoredFile(folder.state / ADMISSION, "Repeat the command that wrote it.").open()
        stored = cls(*(np.array(file.read(column.name)) for column in fields(cls)))
        if stored.owners.max(initial=0) >= len(register.applications):
            raise GalleryError(f"{folder.path} has applications that the gallery never had.")
        return stored, np.array(file.read("applications"))

    def are_erased(self, register: Register) -> Array:
        erased: Array = np.isin(self.numbers, list(register.journal.erased_people()))
        erased |= (self.owners > 0) & (register.applications.state[self.owners] == State.ERASED)
        return erased


def with_records(register: Register, applications: Array) -> Array:
    """The applications that stand for these, less any that has no record left."""
    return np.unique(register.records_of(np.unique(register.standing(applications)))[1])


def write_admission(
    folder: RunFolder,
    casefile: Casefile,
    applications: Array,
    tables: Mapping[str, Table],
    summary: dict[str, Any],
    record: Mapping[str, Any],
    given: Iterable[StoredLabels] = (),
) -> None:
    """`tables` are about these `applications`. Besides the casefile's labels, they have those
    that are `given`."""
    register = casefile.register
    labels = StoredLabels.join([StoredLabels.of(register, casefile.records.numbers), *given])
    _, once = np.unique(np.rec.fromarrays(list(labels.columns().values())), return_index=True)
    arrays = labels[once].columns() | {"applications": applications}

    def save_checkpoint(state: Path) -> None:
        Checkpoint(state, record).save()
        Store(arrays, {"stamp": register.gallery.stamp}).write(state / ADMISSION)

    subjects = np.unique(casefile.subjects_of(with_records(register, applications)))
    held = _held_table(casefile, subjects[casefile.held[subjects]])
    status = tables.get("status")
    content = review_content(
        casefile,
        folder,
        record,
        summary,
        held=[held],
        inconclusive=lambda: (
            [] if status is None else [status.where(status.status == "inconclusive")]
        ),
    )
    files = {f"{name}.csv": [table] for name, table in tables.items()}
    write_results(folder, files, content, save_checkpoint=save_checkpoint)
