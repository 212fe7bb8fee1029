"""Tables that people keep in spreadsheets: labels, and a reviewer's marks."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import MAX_LABEL_BYTES, UNKNOWN_EYE, Labels, quoted
from gpuiris.core.subject_names import plain_name
from gpuiris.core.templates import Array
from gpuiris.formats.blame import blamed
from gpuiris.formats.lines import numbered_lines
from gpuiris.formats.tables import unescaped
from gpuiris.formats.values import eye_number

MAX_BYTES = 1 << 31
HEADER_LINES = 30  # the header is sought among these, below any title
DELIMITERS = ",;\t|"
SUBJECT_COLUMNS = ("subject", "subject_id")
EYE_COLUMNS = ("eye", "eye_side")


def _column_name(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().lower())
    return {"ids": "id", "subjects": "subject", "eyes": "eye"}.get(name, name)


def find_header(stream: Iterator[str], needed: Sequence[str]) -> tuple[int, str, list[str]]:
    """Reads up to the header, and returns its line number, its delimiter and its column names."""
    for line_number, line in enumerate(islice(stream, HEADER_LINES), 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [_column_name(cell) for cell in cells]
            if set(needed) <= set(header):
                return line_number, delimiter, header
    raise InputError(f"no line names the columns {', '.join(needed)}. Add that header.")


def _rows(stream: Iterator[str], needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    header_line, delimiter, header = find_header(stream, needed)
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise InputError(f"the column {name!r} stands twice. Delete one.")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    for cells in reader:
        line = header_line + reader.line_num
        texts = [unescaped(cell.strip()) for cell in cells]
        if not any(texts):
            continue
        if any(texts[len(header) :]):
            raise InputError(
                f"line {line} has more cells than the header. Quote any {delimiter!r} in a cell."
            )
        # Tables that were joined end to end repeat the header.
        if _column_name(texts[0]) != header[0] or list(map(_column_name, texts)) != header:
            yield line, dict(zip_longest(header, texts[: len(header)], fillvalue=""))


def read_sheet(path: Path, needed: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that is not empty, with its line number. It may have more columns than `needed`."""
    with blamed(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes. Split it.")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise InputError("it is a workbook. Save its sheet as CSV in UTF-8.")
        with path.open(encoding="utf-8-sig", newline="") as stream:
            try:
                yield from _rows((line for _, line in numbered_lines(stream)), needed)
            except csv.Error as error:
                raise InputError(f"it is not CSV ({error}). Check its quotes.") from None


def _subject_and_eye(row: dict[str, str]) -> tuple[str, int]:
    subject = next((row[name] for name in SUBJECT_COLUMNS if name in row), None)
    eye = next((row[name] for name in EYE_COLUMNS if name in row), None)
    if subject is None and (eye is None or len(row.keys() - {""}) > 2):
        # Among other columns, the subject may stand under a name that is not known here.
        raise InputError(
            "no column is named 'subject'. Name one so, or give only the columns id and eye."
        )
    try:
        subject = plain_name(subject or "")
    except ValueError as error:
        raise InputError(f"{error}.") from None
    if len(subject.encode()) > MAX_LABEL_BYTES or "\0" in subject:
        raise InputError(f"a subject is at most {MAX_LABEL_BYTES} bytes, with no NUL.")
    return subject, eye_number(eye or "")


class LabelTable:
    """A table of `id` with `subject`, `eye` or both. An empty cell changes nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rows: dict[bytes, tuple[str, int]] = {}
        for line, row in read_sheet(path, ("id",)):
            with blamed(f"{path}, line {line}"):
                if not row["id"]:
                    raise InputError("the id is empty. Fill it in, or delete the row.")
                labels = _subject_and_eye(row)
                if self._rows.setdefault(row["id"].encode(), labels) != labels:
                    raise InputError(
                        f"the id {row['id']!r} stands earlier with other labels. Delete one row."
                    )

    @property
    def ids(self) -> Array:
        """The ids that the table lists, sorted."""
        return np.array(sorted(self._rows), "S")

    def _no_row(self, record_id: bytes) -> InputError:
        advice = "Add one."
        for listed in self._rows:
            if listed.lstrip(b"0") == record_id.lstrip(b"0"):
                advice = f"It has {quoted(listed)}: keep the ids as text, with their zeros."
            elif listed == record_id + b".0":
                advice = f"It has {quoted(listed)}: keep the ids as text, not as floats."
            elif listed.startswith(
                (record_id + b".", record_id + b"_code.", record_id + b"_tmpl.")
            ):
                advice = f"It has {quoted(listed)}: an id leaves out the file's ending."
        return InputError(f"{self._path} has no row for the id {quoted(record_id)}. {advice}")

    def apply(self, labels: Labels) -> Labels:
        """As `relabelled`, but every record must have a row."""
        for record_id in labels.ids.tolist():
            if record_id.strip() not in self._rows:
                raise self._no_row(record_id)
        return self.relabelled(labels)

    def relabelled(self, labels: Labels) -> Labels:
        """`labels` with the table's subjects and eyes. Unlisted records stay as they are."""
        unlisted = ("", UNKNOWN_EYE)
        rows = [self._rows.get(record_id.strip(), unlisted) for record_id in labels.ids.tolist()]
        subjects = np.array([subject.encode() for subject, _ in rows], "S")
        eyes = np.array([eye for _, eye in rows], np.uint8)
        return Labels(
            labels.ids,
            np.where(subjects != b"", subjects, labels.subjects),
            np.where(eyes != UNKNOWN_EYE, eyes, labels.eyes),
        )
