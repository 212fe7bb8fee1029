"""The results of `admit` and `cases`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuiris.core.records import Labels
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.store import Store
from gpuiris.linkage.admission import casefile as reasons
from gpuiris.linkage.admission.casefile import Casefile
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.results.writing import review_content, write_results
from gpuiris.search.checkpoint import ADMISSION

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
    more = {"application": applications, "applied": applied(casefile, applications)}
    return Table(**table.columns, **more, advice=advice)


def write_admission(
    folder: RunFolder,
    casefile: Casefile,
    applications: Array,
    tables: Mapping[str, Table],
    summary: dict[str, Any],
    record: Mapping[str, Any],
    given: Iterable[tuple[Array, Labels]] = (),
) -> None:
    """`tables` are about these `applications`. So that an erasure can find a person in them under
    any name, each label is stored with a record's number: those of the casefile, and those `given`.
    """
    numbers = casefile.records.numbers
    named = [(numbers, casefile.records.whole.labels(numbers)), *given]
    labels = Labels.join([labels for _, labels in named])
    arrays = {"numbers": np.concatenate([numbers for numbers, _ in named])}
    arrays |= {"ids": labels.ids, "names": labels.names, "applications": applications}
    Store(arrays).write(folder.state / ADMISSION)
    subjects = np.unique(casefile.subjects_of(applications))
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
    write_results(folder, {f"{name}.csv": [table] for name, table in tables.items()}, content)
