"""`enroll`: creates a gallery or appends to it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import MAX_LABEL_BYTES, UNKNOWN_EYE, Labels, Records, texts
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.sources import GallerySource
from gpuiris.gallery.register import Register
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.collisions import (
    InputRange,
    refuse_collisions,
    refuse_other_spellings,
    refuse_strangers,
)
from gpuiris.linkage.marks.people import with_evidence

WAS_ERASED = "its person has been erased; to enrol it all the same, pass --allow-erased"


@dataclass(frozen=True)
class Enrolment:
    """`templates` is the gallery's new size. `skipped` holds each failed id and its cause, and
    `ignored` each file that looks like a template and was not read. Of the records enrolled,
    `replaced` took the place of an older one, and `unmasked` came with no mask."""

    enrolled: int
    templates: int
    skipped: list[tuple[str, str]]
    replaced: int = 0
    unmasked: int = 0
    ignored: list[tuple[str, str]] = field(default_factory=list)


def _prefixed(labels: Labels, prefix: str) -> Labels:
    text = prefix.encode()
    ids = np.strings.add(text, labels.ids)
    subjects = np.where(labels.subjects != b"", np.strings.add(text, labels.subjects), b"")
    if max(np.strings.str_len(each).max(initial=0) for each in (ids, subjects)) > MAX_LABEL_BYTES:
        raise InputError(f"With --prefix a label is over {MAX_LABEL_BYTES} bytes. Shorten it.")
    return Labels(ids, subjects, labels.eyes)


def _append(
    writer: Writer, intake: Intake, min_valid: float, prefix: str, allow_erased: bool
) -> list[InputRange]:
    """Append the usable records, and return where they came from."""
    sources = [] if writer.before is None else [InputRange("the gallery", 0)]
    previous, loose_files = None, False
    register = None if writer.before is None or allow_erased else Register(writer.before)
    for origin, records in intake.read(writer.end):
        if intake.reading is not previous:
            # Files that each hold one person's captures belong together.
            one_person = bool((records.labels.subjects == records.labels.subjects[:1]).all())
            is_gallery = isinstance(intake.reading, GallerySource)
            if is_gallery or not (one_person and loose_files):
                sources.append(InputRange(origin, writer.end, is_gallery))
            previous, loose_files = intake.reading, one_person and not is_gallery
        shares = records.templates.valid_bits / records.templates.geometry.bits
        usable = shares > min_valid
        for row in np.flatnonzero(~usable & (shares > 0)):
            cause = f"only {shares[row]:.1%} of its bits are valid"
            intake.skipped.append((records.labels.ids[row].decode(), cause))
        if register and (erased := register.was_erased(records.templates)).any():
            erased = usable & np.isin(records.labels.names, records.labels.names[erased])
            intake.skipped += [(name, WAS_ERASED) for name in texts(records.labels.ids[erased])]
            usable &= ~erased
        if prefix:
            records = Records(records.templates, _prefixed(records.labels, prefix))
        writer.append(records if usable.all() else records[usable], origin)
    for record_id, cause in intake.misfits[:1]:
        raise InputError(
            f"The record {record_id!r} {cause}. Correct it or leave it out; if it does belong, "
            "pass --allow-mismatch."
        )
    return sources


def _replace_older(writer: Writer, first_new: int, same_subjects: bool) -> int:
    """Remove the records whose ids have come again. A new one inherits the labels that it lacks."""
    if writer.before is None:
        return 0
    ids = writer.added_ids()
    older = writer.before.find("ids", ids)
    old, order = writer.before.labels(older), np.argsort(ids)
    newer = first_new + order[np.searchsorted(ids[order], old.ids)]
    preview = writer.preview()
    if not same_subjects:
        refuse_strangers(writer.before, older, preview, newer)
    if len(older) and writer.before.manifest.marks:  # while the records that were marked are there
        writer.register.marks = with_evidence(writer.register.marks, writer.register)
    new = preview.labels(newer)
    subjects = np.where(new.subjects != b"", new.subjects, old.subjects)
    eyes = np.where(new.eyes != UNKNOWN_EYE, new.eyes, old.eyes)
    lacking = (subjects != new.subjects) | (eyes != new.eyes)
    writer.relabel(newer[lacking], subjects[lacking], eyes[lacking])
    writer.remove(older, np.where(subjects == old.subjects, newer, -1))
    return len(older)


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
    replace: bool = False,
    prefix: str = "",
    same_subjects: bool = False,
    allow_erased: bool = False,
) -> Enrolment:
    """Create `gallery` or append to it, all or nothing.

    An input is a file, a folder, another gallery, a mapping with the arrays of our `.npz` format,
    bare codes, or open-iris's templates. `labels` is a table of `id`, `subject` and `eye`.
    Records whose share of valid bits is not above `min_valid` are left out, and listed.
    So are the very captures of a person who has been erased, unless `allow_erased`.

    With `replace`, a record takes the place of the enrolled one that has its id. `prefix` goes in
    front of every id and subject. Subjects' names that collide between sources are refused,
    and so is a replacement that does not match its subject's usable captures, unless
    `same_subjects` says that they are the same people.
    """
    require_number("min_valid", min_valid, 0, 1)
    options = InputOptions(format, id_from, labels, encoder, skip_bad, allow_mismatch)
    with writing(Path(gallery), create=True) as writer:
        before, first_new = writer.before, writer.end
        intake = Intake(inputs, before, options)
        sources = _append(writer, intake, min_valid, prefix, allow_erased)
        enrolled = writer.end - first_new
        if before is None and not enrolled:
            raise InputError("The input holds no usable record, so no gallery was created.")
        replaced = _replace_older(writer, first_new, same_subjects) if replace and enrolled else 0
        if enrolled and len(sources) > 1 and not same_subjects:
            refuse_collisions(writer.preview(), sources, first_new)
        if enrolled and before is not None and not allow_mismatch:
            refuse_other_spellings(writer.preview(), first_new)
        counts = {"enrolled": enrolled, "replaced": replaced, "skipped": len(intake.skipped)}
        writer.commit("enroll", Provenance.of([*inputs, labels]), counts, intake.encoder)
    templates = len(before or ()) + enrolled - replaced
    return Enrolment(enrolled, templates, intake.skipped, replaced, intake.unmasked, intake.ignored)
