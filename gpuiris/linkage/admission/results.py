"""The tables and pages of `admit`. They are stored whole, so that a person can be taken out."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.erasure import ERASED
from gpuiris.core.files import make_folder, write_json
from gpuiris.core.records import as_labels
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table, rows_of, write_csv
from gpuiris.gallery.store import Store
from gpuiris.gallery.stored_file import StoredFile
from gpuiris.linkage.erased import Erased
from gpuiris.linkage.marks import DIFFERENT
from gpuiris.linkage.review.content import PairsPiece, ReviewContent
from gpuiris.linkage.review.writer import write_review
from gpuiris.linkage.run_folder import ADMIT_TABLES, RunFolder
from gpuiris.search.checkpoint import ADMISSION

TABLES = ("decisions", "status", "pairs", "records")
REVIEW_ONLY = (
    *("other_shift", "cluster", "contradicted", "note", "history"),
    *("application_a", "application_b", "other_unusable", "presented", "evidence"),
)


@dataclass(frozen=True)
class AdmissionResults:
    """`pairs` and `records` are as the review pages want them, with two `pictures` a pair."""

    decisions: Table
    status: Table
    pairs: Table
    records: Table
    pictures: Array
    histogram: Array

    @property
    def duplicates(self) -> Table:
        return rows_of(self.pairs, self.pairs.cluster > 0, (*REVIEW_ONLY, "doubt"))

    @property
    def doubtful(self) -> Table:
        undecided = (self.pairs.cluster == 0) & (self.pairs.mark != DIFFERENT)
        return rows_of(self.pairs, undecided, REVIEW_ONLY)

    def _store(self, path: Path) -> None:
        arrays = {"pictures": self.pictures, "histogram": self.histogram}
        for table in TABLES:
            for name, column in getattr(self, table).columns.items():
                is_text = column.dtype.kind in "TU"
                arrays[f"{table}.{name}"] = as_labels(column.tolist()) if is_text else column
        columns = {table: list(getattr(self, table).columns) for table in TABLES}
        Store(arrays, columns).write(path)

    @classmethod
    def load(cls, folder: RunFolder) -> AdmissionResults:
        stored = StoredFile(folder.state / ADMISSION, "Repeat the command `admit`.").open()
        tables = {
            table: Table(**{name: stored.read(f"{table}.{name}") for name in stored.note[table]})
            for table in TABLES
        }
        return cls(**tables, pictures=stored.read("pictures"), histogram=stored.read("histogram"))

    def write(self, folder: RunFolder, summary: dict[str, Any]) -> None:
        folder.withdraw_results()
        make_folder(folder.state)
        self._store(folder.state / ADMISSION)
        for name in ADMIT_TABLES:
            write_csv(folder.path / f"{name}.csv", [getattr(self, name)])
        piece = PairsPiece(
            self.pairs, lambda rows: (self.pictures[rows, 0], self.pictures[rows, 1])
        )
        inconclusive = rows_of(self.status, self.status.status == "inconclusive", ("status",))
        content = ReviewContent(
            command="admit",
            gallery=summary["gallery"],
            run=str(folder.path.absolute()),
            token=secrets.token_hex(8),
            summary=summary,
            pairs=lambda: [piece],
            records=lambda: [self.records],
            held=list,
            inconclusive=lambda: [inconclusive],
            conflicts=list,
            histogram=self.histogram,
        )
        write_review(folder.path, content)
        write_json(folder.summary, summary)

    def without(self, erased: Erased) -> AdmissionResults:
        """Less the rows that name an erased subject or record."""
        pairs, decisions = self.pairs, self.decisions
        kept = ~erased.in_rows(pairs)
        notes = np.array(erased.redactor.redact_all(pairs.note.tolist()), pairs.note.dtype)
        # The decision on another applicant stands, though its candidate can no longer be named.
        candidate = decisions.candidate.copy()
        candidate[erased.is_subject(candidate)] = ERASED
        decisions = Table(**{**decisions.columns, "candidate": candidate})
        return replace(
            self,
            decisions=rows_of(decisions, ~erased.in_rows(decisions)),
            status=rows_of(self.status, ~erased.in_rows(self.status)),
            pairs=rows_of(Table(**{**pairs.columns, "note": notes}), kept),
            records=rows_of(self.records, ~erased.in_rows(self.records)),
            pictures=self.pictures[kept],
        )
