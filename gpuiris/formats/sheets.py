"""Tables that people keep in spreadsheets: labels, and a reviewer's marks."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels, quoted
from gpuiris.formats.inputs import blamed
from gpuiris.formats.tables import FORMULA_STARTS
from gpuiris.formats.values import eye_number, read_labels

MAX_BYTES = 1 << 31
HEADER_LINES = 30  # among which the header is sought, below any title
DELIMITERS = ",;\t|"
# What a spreadsheet makes of a long number, after which different ones look alike.
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d\d")


def _name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return {"ids": "id", "subjects": "subject", "eyes": "eye"}.get(name, name)


def _text(cell: str) -> str:
    """Less the apostrophe that keeps a spreadsheet from running it as a formula."""
    cell = cell.strip()
    return cell[1:] if cell[:1] == "'" and cell[1:2] in FORMULA_STARTS else cell


def read_sheet(path: Path, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line number. It may hold more than the `needed`."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    with blamed(path), path.open(encoding="utf-8-sig", newline="") as stream:
        try:
            for skipped, line in enumerate(islice(stream, HEADER_LINES), 1):
                splits = {
                    candidate: next(
                        csv.reader([line], delimiter=candidate, skipinitialspace=True), []
                    )
                    for candidate in DELIMITERS
                }
                headers = {
                    candidate: list(map(_name, cells)) for candidate, cells in splits.items()
                }
                if delimiter := next(
                    (
                        candidate
                        for candidate in DELIMITERS
                        if set(needed) <= set(headers[candidate])
                    ),
                    None,
                ):
                    yield from _rows(stream, delimiter, headers[delimiter], skipped)
                    return
        except csv.Error as error:
            raise InputError(f"it is not CSV ({error}).") from None
        raise InputError(f"no line names the columns {', '.join(needed)}. Add that header.")


def _rows(
    stream: Iterator[str], delimiter: str, header: list[str], skipped: int
) -> Iterator[tuple[int, dict[str, str]]]:
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"the column {name!r} stands twice. Delete one.")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        line, texts = skipped + reader.line_num, list(map(_text, cells))
        if any(texts[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header. Quote any {delimiter!r} in a cell."
            )
        if any(texts) and (_name(texts[0]) != header[0] or list(map(_name, texts)) != header):
            yield line, dict(zip_longest(header, texts[: len(header)], fillvalue=""))


class LabelTable:
    """Subjects and eyes by id. It must list every record, and may list others."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[bytes, tuple[str, int]] = {}
        for line, row in read_sheet(path, ("id", "subject")):
            with blamed(f"{path}, line {line}"):
                if not row["id"]:
                    raise InputError("the id is empty.")
                if _ROUNDED.fullmatch(row["subject"]):
                    raise InputError(
                        f"a spreadsheet rounded the subject to {row['subject']}. Keep it as text."
                    )
                # A no-break space looks like any other, and would make two people of one.
                subject = row["subject"].replace("\N{NO-BREAK SPACE}", " ")
                given = subject, eye_number(row.get("eye", ""))
                if self._rows.setdefault(row["id"].encode(), given) != given:
                    raise InputError(f"the id {row['id']!r} stands earlier with other labels.")

    def _missing(self, name: bytes) -> InputError:
        near = next((key for key in self._rows if key.lstrip(b"0") == name.lstrip(b"0")), None)
        advice = (
            f"It has {quoted(near)}: keep the ids as text, with their zeros."
            if near
            else "Add one."
        )
        return InputError(f"{self._path} has no row for the id {quoted(name)}. {advice}")

    def apply(self, labels: Labels) -> Labels:
        """An empty cell leaves what the input itself says."""
        try:
            subjects, eyes = zip(
                *(self._rows[name.strip()] for name in labels.ids.tolist()), strict=True
            )
        except KeyError as error:
            raise self._missing(error.args[0]) from None
        with blamed(self._path):
            named, sides = read_labels("subject", subjects), np.array(eyes, np.uint8)
        return Labels(
            labels.ids,
            np.where(named != b"", named, labels.subjects),
            np.where(sides, sides, labels.eyes),
        )
