"""The pairs that the pages show. Their text and pictures wait in a file until they are in order."""

import pickle
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.linkage.evidence.pictures import cell_text
from gpuiris.linkage.review.content import PairsPiece
from gpuiris.linkage.review.selection import ChosenPairs, PairSelection

DRAWN_AT_ONCE = 2048
SCORE_DECIMALS = 6

TABLE_COLUMNS = (
    *("subject_a", "subject_b", "id_a", "id_b", "score", "shift", "valid_bits"),
    *("other_id_a", "other_id_b", "other_score", "other_shift", "eyes_matched", "swapped"),
    *("matching_pairs", "doubt", "mark", "reviewer", "note", "history", "contradicted"),
    *("application_a", "application_b", "other_unusable", "presented", "evidence"),
)
COLUMNS = (*TABLE_COLUMNS, "picture", "other_picture")

# What is kept in memory of each pair. `start` locates the rest in the file.
FACTS = np.dtype(
    [(name, np.int64) for name in ("section", "a", "b", "valid_bits", "start")]
    + [(name, bool) for name in ("spanning", "matched", "one_eye", "decided", "cleared")]
    + [("questioned", bool), ("contradicted", bool), ("score", np.float64)]
)


def _plain(column: Array) -> Array:
    """JSON has no NaN."""
    if column.dtype.kind != "f":
        return column
    rounded = column.astype(np.float64).round(SCORE_DECIMALS).astype(object)
    rounded[~np.isfinite(column)] = None
    return rounded


class ShownPairs:
    """`facts` has a row of FACTS for each pair. A picture has `picture_rows` rows of cells."""

    def __init__(
        self, pieces: Iterable[PairsPiece], selection: PairSelection, file: IO[bytes]
    ) -> None:
        self._file, self.picture_rows = file, 1
        facts, first_row = [np.empty(0, FACTS)], 0
        for piece in pieces:
            facts.append(self._add(piece, selection.choose(piece.table, first_row)))
            first_row += len(piece.table)
        self.facts = np.concatenate(facts)

    def _add(self, piece: PairsPiece, chosen: ChosenPairs) -> Array:
        table, rows = piece.table, chosen.rows
        facts, mark = np.zeros(len(rows), FACTS), table.mark[rows]
        facts["section"], facts["a"], facts["b"] = chosen.section, chosen.a, chosen.b
        facts["spanning"] = chosen.spanning
        facts["score"] = np.nan_to_num(table.score[rows])
        facts["valid_bits"] = table.valid_bits[rows]
        facts["matched"] = table.matching_pairs[rows] > 0
        facts["one_eye"] = facts["matched"] & (table.eyes_matched[rows] < 2)
        facts["cleared"] = mark == DIFFERENT
        facts["contradicted"] = table.contradicted[rows]
        facts["questioned"] = facts["contradicted"] | (mark == "disputed") | (mark == "reopened")
        facts["decided"] = (facts["cleared"] | (mark == SAME)) & ~facts["contradicted"]
        for chunk in chunks(len(rows), DRAWN_AT_ONCE):
            facts["start"][chunk] = self._write(piece, rows[chunk])
        return facts

    def _write(self, piece: PairsPiece, rows: Array) -> list[int]:
        """Appends each row as a tuple of COLUMNS, and returns where each starts."""
        columns = [_plain(piece.table[name][rows]).tolist() for name in TABLE_COLUMNS]
        for cells in piece.draw(rows):
            self.picture_rows = cells.shape[1]
            columns.append(cell_text(cells.reshape(len(rows), -1)))
        starts = []
        for row in zip(*columns, strict=True):
            starts.append(self._file.tell())
            self._file.write(pickle.dumps(row))
        return starts

    def rows(self, facts: Array) -> list[tuple[Any, ...]]:
        """The pairs that `facts` stand for."""
        rows = []
        for start in facts["start"].tolist():
            self._file.seek(start)
            rows.append(pickle.load(self._file))
        return rows
