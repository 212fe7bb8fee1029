"""`show`: one subject's records and history, and why a run flagged them."""

from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import as_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.register import Register
from gpuiris.linkage.results import subject_file
from gpuiris.linkage.results.folder import RunFolder


@verb
def show(
    gallery: PathLike | Gallery, subject: str | int, *, run: PathLike | None = None
) -> dict[str, Any]:
    """A subject's enrolled `records`, their `history` and the `marks` on them; the `held` captures
    and the `applications` under that name; and the `attempts` of other applicants who matched.

    With `run`, the folder of a `dedup`, `recluster` or `admit`, also that run's decision, its
    evidence and its settings.
    """
    register, name = Register.latest(gallery), str(subject)
    snapshot = register.gallery
    enrolled = snapshot.records_of(as_labels([name]))
    held = register.find_held("names", as_labels([name]))
    numbers = np.append(enrolled, held)
    marks = subject_file.marks_on(register, numbers, name)
    found = None if run is None else subject_file.found_by(RunFolder(Path(run)), snapshot, name)
    if not (len(numbers) or marks or (found and (found["decision"] or found["duplicates"]))):
        raise InputError(f"{snapshot.path} has no subject {name!r}.")
    applications, attempts = subject_file.applications_of(register, numbers)
    return {
        "subject": name,
        "records": subject_file.records_of(snapshot, enrolled),
        "history": subject_file.history_of(snapshot, enrolled),
        "marks": marks,
        "run": found,
        "held": subject_file.records_of(register.records, held),
        "applications": applications,
        "attempts": attempts,
    }
