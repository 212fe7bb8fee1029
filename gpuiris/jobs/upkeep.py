"""The verbs that change or describe a gallery: `enroll`, `remove` and `info`."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.errors import InputError
from gpuiris.files import PathLike
from gpuiris.formats.inputs import Input
from gpuiris.formats.values import read_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.manifest import FORMAT
from gpuiris.gallery.writer import writing
from gpuiris.jobs.intake import Intake
from gpuiris.jobs.settings import require_number
from gpuiris.progress import track


@dataclass(frozen=True)
class Enrolment:
    """`templates` is the gallery's new size. `skipped` holds each failed id and its cause."""

    enrolled: int
    templates: int
    skipped: list[tuple[str, str]]


def enroll(
    gallery: PathLike,
    *inputs: Input,
    encoder: str | None = None,
    skip_bad: bool = False,
    allow_mismatch: bool = False,
    min_valid: float = 0.0,
) -> Enrolment:
    """Create `gallery` or append to it, all or nothing.

    An input is a file, a folder, a mapping with the arrays of our `.npz` format, or bare codes.
    Records whose share of valid bits is not above `min_valid` are left out, and listed.
    """
    require_number("min_valid", min_valid, 0, 1)
    with writing(Path(gallery), create=True) as writer:
        before, start = writer.before, writer.end
        intake = Intake(inputs, before, encoder, skip_bad, allow_mismatch)
        for origin, records in intake.read(start):
            shares = records.templates.valid_bits / records.templates.geometry.bits
            usable = shares > min_valid
            for row in np.flatnonzero(~usable & (shares > 0)):
                cause = f"only {shares[row]:.1%} of its bits are valid"
                intake.skipped.append((records.labels.ids[row].decode(), cause))
            writer.append(records if usable.all() else records[usable], origin)
        enrolled = writer.end - start
        if before is None and not enrolled:
            raise InputError("The input holds no usable record, so no gallery was created.")
        writer.commit(intake.encoder)
    return Enrolment(enrolled, enrolled + len(before or ()), intake.skipped)


def remove(gallery: PathLike, ids: Iterable[str | int] | str) -> int:
    """Erase these records from the segments and the indexes, all or none; return how many."""
    labels = np.unique(read_labels("ids", [ids] if isinstance(ids, str) else ids))
    with writing(Path(gallery)) as writer:
        writer.remove(labels)
        writer.commit()
    return len(labels)


def info(gallery: PathLike, verify: bool = False) -> dict[str, Any]:
    """Describe a gallery; with `verify`, check every checksum first."""
    opened = Gallery(gallery)
    manifest, side_files = opened.manifest, opened.sides.files()
    if verify:
        with track("Verifying", len(manifest.segments) + len(side_files), "files") as advance:
            for segment in opened.segments():
                segment.store.verify()
                advance(1)
            for path in side_files:
                if store := opened.sides.load(path):
                    store.verify()
                advance(1)
    kinds = [path.name.split("-")[0] for path in side_files]
    return {
        "templates": len(opened),
        "removed": opened.end - len(opened),
        "rows": manifest.rows,
        "columns": manifest.columns,
        "encoder": manifest.encoder,
        "segments": len(manifest.segments),
        "side_files": {kind: kinds.count(kind) for kind in dict.fromkeys(kinds)},
        "format": FORMAT,
        "generation": manifest.generation,
        "verified": verify,
    }
