"""`dedup`: finds the matching pairs within a gallery, and the subjects that they link."""

from collections.abc import Mapping
from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.gallery import Gallery
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.linkage.dedup.run import Run
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.rule import Rule
from gpuiris.search.settings import Settings
from gpuiris.search.setup import opened


@verb
def dedup(
    gallery: PathLike | Gallery,
    output: PathLike | None = None,
    *,
    since: PathLike | None = None,
    eyes: str | None = None,
    same_side: bool | None = None,
    evasion: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    parquet: bool = False,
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
) -> Deduplication:
    """Compare every record with every other.

    With `output`, the run keeps its checkpoint and writes its tables and review page in that
    folder; with `parquet`, the tables as Parquet too. With `since`, an earlier run's folder, only
    the records enrolled after that run are searched, and the tables cover the whole gallery.

    Two subjects are duplicates if either of their eyes matches. By default they are for review if
    the two match only "together"; with `eyes` of "either", each eye is judged alone, and with
    "both" a duplicate needs two. With `same_side`, a left eye that matches a right one does not
    count. With `evasion`, each eye is also searched upside down and mirrored, as `admit` does.

    The keywords from `method` on are the fields of `Settings`. One that is left out comes from
    the run that is resumed or built on, and else has its default.
    """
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
    run = Run(
        settings=settings,
        rule=Rule(eyes, same_side, evasion=evasion or None),
        gallery=opened(gallery),
        provenance=Provenance.of([since]),
        output=None if output is None else RunFolder(Path(output)),
        earlier=None if since is None else RunFolder(Path(since)),
        resume=resume,
        overwrite=overwrite,
        parquet=parquet,
    )
    return run.execute()
