"""`enroll`: creates a gallery or appends to it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.gallery.writer import writing


@dataclass(frozen=True)
class Enrolment:
    """`templates` is the gallery's new size. `skipped` holds each failed id and its cause."""

    enrolled: int
    templates: int
    skipped: list[tuple[str, str]]


@verb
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
        options = InputOptions(format, id_from, labels, encoder, skip_bad, allow_mismatch)
        intake = Intake(inputs, before, options)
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
        counts = {"enrolled": enrolled, "skipped": len(intake.skipped)}
        writer.commit("enroll", Provenance.of([*inputs, labels]), counts, intake.encoder)
    return Enrolment(enrolled, enrolled + len(before or ()), intake.skipped)
