"""Result tables, and their CSV and Parquet forms."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuiris.core.extras import require
from gpuiris.core.files import replacing
from gpuiris.core.records import as_text
from gpuiris.core.templates import Array, chunks

DECIMALS = 9
# A spreadsheet runs text that starts with one of the first seven as a formula, and may drop a
# leading apostrophe. So CSV gives such text an apostrophe in front, and reading takes it off.
ESCAPED_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "'")


class Table:
    """Equal-length NumPy columns, each an attribute: `table.score`. Missing floats are NaN."""

    def __init__(self, **columns: Array) -> None:
        self.columns: Mapping[str, Array] = {
            name: as_text(column) if column.dtype.kind == "S" else column
            for name, column in columns.items()
        }

    @classmethod
    def join(cls, parts: Iterable[Table]) -> Table:
        """There must be at least one part."""
        tables = list(parts)
        names = tables[0].columns
        return cls(**{name: np.concatenate([t[name] for t in tables]) for name in names})

    def __getattr__(self, name: str) -> Array:
        if name not in vars(self).get("columns", ()):
            raise AttributeError(name)
        return self.columns[name]

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """The rows, as dictionaries of plain values."""
        for row in zip(*(column.tolist() for column in self.columns.values()), strict=True):
            yield dict(zip(self.columns, row, strict=True))

    def where(self, rows: Array) -> Table:
        return Table(**{name: column[rows] for name, column in self.columns.items()})

    def to_arrow(self) -> Any:
        arrow = require("pyarrow", "parquet")
        return arrow.table(
            {
                name: arrow.array(column.astype(object), arrow.string())
                if column.dtype.kind in "TU"
                else arrow.array(column, from_pandas=True)
                for name, column in self.columns.items()
            }
        )

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def __repr__(self) -> str:
        return f"Table({len(self)} rows: {', '.join(self.columns)})"


def unescaped(cell: str) -> str:
    """The text that `write_csv` wrote as `cell`, whether or not a spreadsheet kept the escape."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(ESCAPED_STARTS) else cell


def _cells(column: Array) -> Any:
    if column.dtype == bool:
        return np.array(["false", "true"], object)[column.view(np.uint8)].tolist()
    if column.dtype.kind == "f":
        # Scores repeat, and formatting one costs far more than looking it up.
        values, indexes = np.unique(column, return_inverse=True)
        texts = ["" if math.isnan(x) else repr(x) for x in np.round(values, DECIMALS).tolist()]
        return np.array(texts, object)[indexes].tolist()
    cells = column.tolist()
    if column.dtype.kind in "TU":
        for row in np.flatnonzero(np.isin(column.astype("U1"), ESCAPED_STARTS)):
            cells[row] = "'" + cells[row]
    return cells


def write_csv(path: Path, parts: Iterable[Table]) -> None:
    """Write the header of the first part and the rows of all."""
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        # The csv module quotes a cell that holds a character of its line ending. So it is left
        # with "\r\n", which covers both, and each line's ending is changed to "\n" here.
        writer = csv.writer(SimpleNamespace(write=lambda line: stream.write(line[:-2] + "\n")))
        for index, table in enumerate(parts):
            if index == 0:
                writer.writerow(table.columns)
            for rows in chunks(len(table), 1 << 16):
                cells = (_cells(column[rows]) for column in table.columns.values())
                writer.writerows(zip(*cells, strict=True))


def write_parquet(path: Path, parts: Iterable[Table]) -> None:
    parquet, tables = require("pyarrow.parquet", "parquet"), (part.to_arrow() for part in parts)
    first = next(tables)
    with replacing(path) as draft, parquet.ParquetWriter(draft, first.schema) as writer:
        for table in filter(len, chain([first], tables)):
            writer.write_table(table)


def table_writer(suffix: str) -> Callable[[Path, Iterable[Table]], None]:
    """Fails now, not after the search, if a library is missing."""
    if suffix == ".csv":
        return write_csv
    require("pyarrow.parquet", "parquet")
    return write_parquet


def table_suffix(path: Path) -> str:
    """The format that a table is written in under this name."""
    return ".parquet" if path.suffix.lower() == ".parquet" else ".csv"


def status_path(hits: Path) -> Path:
    """Where the statuses stand that go with a table of hits."""
    return hits.with_name(f"{hits.stem}.status{table_suffix(hits)}")
