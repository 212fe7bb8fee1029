"""Labelled templates, and the temporary galleries that an evaluation makes of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.progress import log
from gpuiris.core.records import EYE_NAMES, Records, quoted
from gpuiris.core.templates import Array
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake

MAX_LABELLED = 200_000


@dataclass(frozen=True)
class LabelledSet:
    """`person` and `eye` number each record's person and eye, from 0.

    They follow the labels, unless label errors have been merged.
    """

    records: Records
    person: Array
    eye: Array

    @classmethod
    def from_labels(cls, records: Records) -> "LabelledSet":
        labels = records.labels
        unlabelled = labels.ids[labels.subjects == b""]
        if len(unlabelled):
            raise InputError(
                f"Record {quoted(unlabelled[0])} has no subject. To be evaluated, "
                "every record needs one and, if both are there, its side: pass --labels."
            )
        person = np.unique(labels.subjects, return_inverse=True)[1]
        eye = np.unique(len(EYE_NAMES) * person + labels.eyes, return_inverse=True)[1]
        return cls(records, person, eye)


def read_dataset(inputs: Iterable[Input], options: InputOptions) -> LabelledSet:
    """A failed encoding stays in, with an empty mask, so that the error rates count it."""
    intake = Intake(inputs, None, replace(options, skip_bad=True, allow_mismatch=True))
    for path, cause in intake.ignored:
        log.warning(f"Passed over {path}: {cause}.")
    if not 0 < intake.count <= MAX_LABELLED:
        raise InputError(
            f"The input has {intake.count:,} records; give from 1 to {MAX_LABELLED:,}."
        )
    records = Records.join([chunk for _, chunk in intake.read(0)])
    if not records.templates.valid_bits.any():
        raise InputError("Every template has an empty mask or a blank code. Encode them again.")
    return LabelledSet.from_labels(records)
