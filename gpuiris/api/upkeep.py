"""The verbs that change or describe a gallery: `enroll`, `remove`, `info` and `export`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.checks import require_number
from gpuiris.core.errors import GalleryError, InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.core.records import EYE_NAMES, as_text
from gpuiris.core.templates import Array
from gpuiris.formats.containers import write_npz
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import Intake
from gpuiris.formats.outputs import claim_archive
from gpuiris.formats.values import read_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.manifest import FORMAT
from gpuiris.gallery.writer import writing


@dataclass(frozen=True)
class Enrolment:
    """`templates` is the gallery's new size. `skipped` holds each failed id and its cause."""

    enrolled: int
    templates: int
    skipped: list[tuple[str, str]]


def enroll(
    gallery: PathLike,
    *inputs: Input,
    format: str | None = None,
    id_from: str = "stem",
    labels: PathLike | None = None,
    encoder: str | None = None,
    skip_bad: bool = False,
    allow_mismatch: bool = False,
    min_valid: float = 0.0,
) -> Enrolment:
    """Create `gallery` or append to it, all or nothing.

    An input is a file, a folder, a mapping with the arrays of our `.npz` format, bare codes,
    or open-iris's templates. `labels` is a table of `id`, `subject` and `eye`.
    Records whose share of valid bits is not above `min_valid` are left out, and listed.
    """
    require_number("min_valid", min_valid, 0, 1)
    with writing(Path(gallery), create=True) as writer:
        before, start = writer.before, writer.end
        intake = Intake(inputs, before, encoder, skip_bad, allow_mismatch, format, id_from, labels)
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
    manifest, side_files = opened.manifest, opened.index_files.files()
    if verify:
        with track("Verifying", len(manifest.segments) + len(side_files), "files") as advance:
            for segment in opened.segments():
                segment.store.verify()
                advance(1)
            for path in side_files:
                if store := opened.index_files.load(path):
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


def export(gallery: PathLike, output: PathLike, overwrite: bool = False) -> int:
    """Write every record to a `.npz` file that `enroll` and `numpy.load` read; return how many."""
    opened = Gallery(gallery)
    claim_archive(Path(output), overwrite)
    labels = opened.labels()
    live = labels.ids != b""

    def chunks(name: str) -> Iterator[Array]:
        for segment in opened.segments():
            own = live[segment.first : segment.first + len(segment)]
            if not segment.valid_bits[own].all():
                raise GalleryError("A record was removed during the export. Export again.")
            yield getattr(segment.templates(), name)[own]

    texts = {"ids": labels.ids, "subjects": labels.subjects, "eyes": EYE_NAMES[labels.eyes]}
    arrays: dict[str, Any] = {name: chunks(name) for name in ("codes", "masks")}
    arrays |= {
        name: as_text(text[live]).astype(f"U{text.itemsize}") for name, text in texts.items()
    }
    arrays |= {
        "columns": np.array(opened.geometry.columns),
        "encoder": np.array(opened.manifest.encoder or ""),
    }
    write_npz(Path(output), int(live.sum()), arrays)
    return int(live.sum())
