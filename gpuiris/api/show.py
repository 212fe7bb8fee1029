"""`show`: one subject's records and history, and why a run flagged them."""

from pathlib import Path
from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import as_labels
from gpuiris.gallery import Gallery
from gpuiris.linkage import subject_file
from gpuiris.linkage.run_folder import RunFolder
from gpuiris.search.setup import opened


@verb
def show(
    gallery: PathLike | Gallery, subject: str | int, *, run: PathLike | None = None
) -> dict[str, Any]:
    """A subject's `records`, their `history` and the `marks` on them.

    With `run`, the folder of a `dedup`, `recluster` or `admit`, also that run's decision, its
    evidence and its settings. An applicant who was never enrolled is found there.
    """
    snapshot, name = opened(gallery), str(subject)
    numbers = snapshot.records_of(as_labels([name]))
    marks = subject_file.marks_on(snapshot, name)
    found = None if run is None else subject_file.found_by(RunFolder(Path(run)), snapshot, name)
    if not (len(numbers) or marks or (found and (found["decision"] or found["duplicates"]))):
        hint = "" if run else " For an applicant, give the folder of `admit` as --run."
        raise InputError(f"{snapshot.path} has no subject {name!r}.{hint}")
    return {
        "subject": name,
        "records": subject_file.records_of(snapshot, numbers),
        "history": subject_file.history_of(snapshot, numbers),
        "marks": marks,
        "run": found,
    }
