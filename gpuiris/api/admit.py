"""`admit`: decides on each applicant, and enrols the new ones."""

from collections.abc import Mapping
from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_choice
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions
from gpuiris.gallery import Gallery
from gpuiris.linkage.admission.admitting import Admission, Admitting
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.rule import DEFAULT_EYES, EYE_RULES
from gpuiris.search.settings import Settings


@verb
def admit(
    gallery: PathLike | Gallery,
    *inputs: Input,
    output: PathLike | None = None,
    labels: PathLike | None = None,
    eyes: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    allow_erased: bool = False,
    format: str | None = None,
    id_from: str = "stem",
    encoder: str | None = None,
    allow_mismatch: bool = False,
    method: str | None = None,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
    recall: float | None = None,
    options: Mapping[str, float] | None = None,
    audit: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Admission:
    """Search a batch against the enrolled, the held and itself, and enrol the people who are new.

    Each person is `new`, a `duplicate`, for `review`, or for `recapture`. Every eye is also
    searched upside down and, where the encoder's mirror is known, mirrored. The gallery keeps
    whoever is held back, and searches later applicants against them. With `dry_run` it does not
    change. An application that comes again gets its standing decision. One whose person has been
    erased is left out, unless `allow_erased`.

    Inputs are given as to `enroll`, and `eyes` as to `dedup`.
    The keywords from `method` on are the fields of `Settings`.
    """
    require_choice("eyes", eyes or DEFAULT_EYES, EYE_RULES)
    settings = Settings.from_keywords(
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=options,
        audit=audit,
        workers=workers,
        scheduler=scheduler,
    )
    admitting = Admitting(
        gallery=gallery if isinstance(gallery, Gallery) else Path(gallery),
        inputs=inputs,
        reading=InputOptions(
            format, id_from, labels, encoder, skip_bad=True, allow_mismatch=allow_mismatch
        ),
        settings=settings,
        provenance=Provenance.of([*inputs, labels]),
        output=None if output is None else RunFolder(Path(output)),
        dry_run=dry_run,
        overwrite=overwrite,
        allow_erased=allow_erased,
        eyes=eyes or DEFAULT_EYES,
    )
    return admitting.execute()
