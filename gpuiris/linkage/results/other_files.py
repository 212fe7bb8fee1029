"""The files that people have put in a run's folder. Tables of marks are scrubbed, however they were
saved. Any other file is only searched."""

import codecs
import csv
import io
import zipfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np

from gpuiris.core.erasure import ERASED
from gpuiris.core.errors import InputError
from gpuiris.core.files import LOCK, drafts_pattern, replacing
from gpuiris.core.records import MAX_LABEL_BYTES
from gpuiris.core.subject_names import loose_spellings
from gpuiris.formats.blame import blamed
from gpuiris.formats.sheets import find_header
from gpuiris.formats.tables import unescaped
from gpuiris.gallery.marks import MARKS
from gpuiris.linkage.results.erased import ID_COLUMNS, SUBJECT_COLUMNS, Erased, LivingLabels

MARK_COLUMNS = ("subject_a", "subject_b", "mark")
ENCODINGS = ("utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le")  # the last is NumPy's
HEADER_BYTES, READ_BYTES = 1 << 16, 1 << 22
ANY_BYTES = "surrogateescape"  # what cannot be decoded is written back as it was


def _encoding(content: bytes) -> str:
    for mark, encoding in ((codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")):
        if content.startswith(mark):
            return encoding
    return "utf-8" if content.decode(errors="ignore").encode() == content else "cp1252"


@lru_cache(1 << 16)
def _loose(name: str) -> bytes:
    return bytes(loose_spellings(np.array([name.encode(errors=ANY_BYTES)]))[0])


def _streams(path: Path) -> Iterator[IO[bytes]]:
    """The file, or each of its members: a workbook is an archive."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as stream:
            yield stream
        return
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as unpacked:
                yield unpacked


class OtherFiles:
    """`met` gathers the erased labels that were found."""

    def __init__(self, erased: Erased, living: LivingLabels) -> None:
        self._erased, self._living = erased, living
        self._by_spelling = {_loose(name): name for name in erased.names}
        self.met: set[str] = set()

    def _erased_name(self, cell: str) -> str | None:
        """A spreadsheet may have dropped the zeros of a number."""
        if cell in self._erased.names:
            return cell
        name = self._by_spelling.get(_loose(cell))
        return name if name and self._living.unused(Erased(subjects={cell})).names else None

    def _scrubbed_row(self, header: list[str], cells: list[str]) -> list[str] | None:
        """None if the mark is on an erased person."""
        erased, labels = self._erased, [unescaped(cell.strip()) for cell in cells]
        row = dict(zip(header, labels, strict=False))
        names = {self._erased_name(row.get(column, "")) or "" for column in MARK_COLUMNS[:2]} - {""}
        if len(cells) > len(header) and row["mark"].lower() not in ("", *MARKS):
            names |= erased.redactor.found_in(",".join(cells))  # its cells have shifted
        self.met |= names
        if names:
            return None
        scrubbed = []
        columns = [*header, *["note"] * len(cells)]
        for column, cell, label in zip(columns, cells, labels, strict=False):
            if column in ID_COLUMNS:
                cell = ERASED if label in erased.ids else cell
            elif column not in SUBJECT_COLUMNS:
                cell = (erased.redactor if column == "note" else erased.distinctive).redact(cell)
            scrubbed.append(cell)
        return scrubbed

    def _scrubbed_sheet(self, text: str) -> str:
        """Each line that need not change stays exactly as it is."""
        lines = io.StringIO(text, newline="").readlines()
        top = (line.removeprefix("\N{BYTE ORDER MARK}") for line in lines)
        start, delimiter, header = find_header(top, MARK_COLUMNS)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        output, done = io.StringIO(newline=""), start
        writer = csv.writer(output, delimiter=delimiter)
        output.writelines(
            [*self._erased.distinctive.redact_all(lines[: start - 1]), lines[start - 1]]
        )
        for cells in reader:
            scrubbed = self._scrubbed_row(header, cells)
            if scrubbed == cells:
                output.writelines(lines[done : start + reader.line_num])
            elif scrubbed:
                writer.writerow(scrubbed)
            done = start + reader.line_num
        return output.getvalue()

    def _scrub_sheet(self, path: Path) -> bool:
        """False if it cannot be read as a table of marks."""
        with path.open("rb") as stream:
            content = stream.read(HEADER_BYTES)
            top = content.replace(b"\0", b"").lower()
            if b"subject" not in top or b"mark" not in top:
                return False
            content += stream.read()
        encoding = _encoding(content)
        try:
            text = content.decode(encoding, ANY_BYTES)
            scrubbed = self._scrubbed_sheet(text)
        except (ValueError, csv.Error):
            return False
        if scrubbed != text:
            with replacing(path.resolve()) as draft:
                draft.write_bytes(scrubbed.encode(encoding, ANY_BYTES))
        elif encoding == "cp1252" and not all(map(str.isascii, self._erased.names)):
            raise InputError(f"{path} may name them in another code page. Save it as UTF-8.")
        return True

    def _labels_in(self, path: Path) -> set[str]:
        found, erased = set(), self._erased
        for stream in _streams(path):
            content = b""
            while more := stream.read(READ_BYTES):
                content = content[-4 * MAX_LABEL_BYTES :] + more
                for text in (content.decode(encoding, "replace") for encoding in ENCODINGS):
                    redactor = erased.redactor if "subject_a" in text else erased.distinctive
                    found |= redactor.found_in(text)
        return found

    def _scrub_file(self, path: Path) -> None:
        if path.match(drafts_pattern("*")):
            path.unlink()
            return
        if not self._scrub_sheet(path):
            with blamed(path, "It could not be searched for the erased names."):
                found = self._labels_in(path)
            self.met |= found
            if found:
                raise InputError(f"{path} names someone who is erased. Edit it, or delete it.")
        if self._erased.distinctive.found_in(path.name):
            raise InputError(f"{path} has an erased name in its own. Rename it.")

    def scrub(self, folder: Path, passed_over: set[Path]) -> list[str]:
        """Say what is wrong with each file in `folder` that could not be cleaned."""
        faults = []
        for path in sorted(set(folder.iterdir()) - passed_over - {folder / LOCK}):
            try:
                if path.is_dir() and not path.is_symlink():
                    faults += self.scrub(path, passed_over)
                elif path.is_file():
                    self._scrub_file(path)
            except (InputError, PermissionError) as error:
                faults.append(str(error))
        return faults
