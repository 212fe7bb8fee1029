"""Writes a gallery's marks, with what `repair` needs to place them if the journal is lost."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpuiris.gallery.documents import read_document, write_document
from gpuiris.gallery.manifest import Origin
from gpuiris.gallery.marks import Mark


def write_marks_file(
    folder: Path,
    marks: Sequence[Mark],
    heirs: Mapping[int, int],
    origin: Origin,
    present: Path | None = None,
) -> str | None:
    """Returns the file's name, which is that of `present` if it says the same; or None for no
    marks. `heirs` is as in the journal."""
    if not marks:
        return None
    numbers = {number for mark in marks for number in (*mark.a.numbers, *mark.b.numbers)}
    content = {
        "marks": [mark.to_json() for mark in marks],
        "heirs": [[number, heirs[number]] for number in sorted(numbers) if number in heirs],
    }
    stored = read_document(present) if present else None
    # Format 2 stored a list.
    same = isinstance(stored, dict) and json.dumps(stored) == json.dumps(stored | content)
    if present and same:
        return present.name
    return write_document(folder, "marks", content | {"origin": origin})
