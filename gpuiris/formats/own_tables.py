"""Reads back the tables that we have written, so that they can be written again less some rows."""

import csv
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.formats.blame import blamed
from gpuiris.formats.tables import Table, table_suffix, unescaped

PIECE_ROWS = 1 << 16
TEXT = np.dtypes.StringDType()
# A negative number starts as a formula does, and must not be escaped when it is written again.
NUMBERS = ("shift", "score", "other_score")


def _csv_pieces(path: Path) -> Iterator[Table]:
    with path.open(encoding="utf-8-sig", newline="") as stream:
        rows = filter(None, csv.reader(stream))
        header = next(rows, [])
        pieces = iter(lambda: list(islice(rows, PIECE_ROWS)), [])
        for piece in chain([next(pieces, [])], pieces):
            cells = np.array(piece, object).reshape(len(piece), len(header)).T
            yield Table(
                **{
                    name: np.array([*map(unescaped, column)], TEXT)
                    if name not in NUMBERS
                    else column
                    for name, column in zip(header, cells, strict=True)
                }
            )


def _parquet_pieces(path: Path) -> Iterator[Table]:
    with require("pyarrow.parquet", "parquet").ParquetFile(path) as file:
        for piece in chain([file.schema_arrow.empty_table()], file.iter_batches(PIECE_ROWS)):
            columns = {name: np.asarray(piece[name]) for name in piece.column_names}
            is_text = {name for name, column in columns.items() if column.dtype == object}
            yield Table(**columns | {name: columns[name].astype(TEXT) for name in is_text})


def read_table(path: Path, needed: Sequence[str]) -> Iterator[Table]:
    """In one or more pieces. Every column of a CSV file comes as text."""
    pieces = _parquet_pieces if table_suffix(path) == ".parquet" else _csv_pieces
    with blamed(path, "It is not as gpuiris wrote it."):
        try:
            for piece in pieces(path):
                if missing := set(needed) - set(piece.columns):
                    raise InputError(f"it lacks the column {min(missing)}.")
                yield piece
        except csv.Error as error:
            raise ValueError(error) from None
