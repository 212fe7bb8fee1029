"""`recluster`: a finished run's results again, with no search."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.core.provenance import Provenance
from gpuiris.gallery import Gallery
from gpuiris.gallery.register import Register
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.linkage.dedup.run import Run
from gpuiris.linkage.marks.sheets import read_marks
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.rule import Rule
from gpuiris.search.settings import Settings
from gpuiris.search.setup import opened


@verb
def recluster(
    gallery: PathLike | Gallery,
    run: PathLike,
    output: PathLike | None = None,
    *,
    threshold: float | None = None,
    marks: PathLike | Sequence[PathLike] | None = None,
    eyes: str | None = None,
    same_side: bool | None = None,
    overwrite: bool = False,
    parquet: bool = False,
) -> Deduplication:
    """A finished run's tables at a stricter threshold, by another rule, or with more marks.

    `marks` is one or more of the tables that the review page saves. The new run keeps them, and
    so do the runs that build on it.
    """
    snapshot = opened(gallery)
    sheets = [marks] if isinstance(marks, str | os.PathLike) else list(marks or ())
    read = read_marks(sheets, Register.latest(snapshot), [])
    for note in read.skipped:
        log.warning(f"Skipped {note}")
    again = Run(
        gallery=snapshot,
        settings=Settings.from_keywords(threshold=threshold),
        rule=Rule(eyes, same_side, tuple(read.marks)),
        provenance=Provenance.of([run, *sheets]),
        output=None if output is None else RunFolder(Path(output)),
        earlier=RunFolder(Path(run)),
        searching=False,
        overwrite=overwrite,
        parquet=parquet,
    )
    return again.execute()
