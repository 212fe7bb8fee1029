"""A whole job on generated data: enrol, de-duplicate with each method, and compare."""

from pathlib import Path

import numpy as np

from gpuiris.api.dedup import dedup
from gpuiris.api.enroll import enroll
from gpuiris.api.evaluate import evaluate
from gpuiris.api.index import index
from gpuiris.api.synth import synth
from gpuiris.core.errors import OutputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.formats.tables import Table
from gpuiris.methods import METHODS, USUAL_METHODS


def demo(folder: PathLike, count: int = 20_000, backend: str = "auto") -> Table:
    """Fill the new `folder`, and return one row for each method. Seconds leave out indexing."""
    folder = Path(folder)
    refuse_inside_gallery(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OutputError(f"{folder} is in use. Name a new or empty folder.")
    log.info(f"Making and enrolling {count:,} templates; 1% of the subjects are enrolled twice.")
    labels = synth(folder / "templates.npz", count=count, duplicates=0.01)
    planted = {
        pair
        for pair in zip(labels["people"], labels["subjects"], strict=True)
        if pair[0] != pair[1]
    }
    enroll(folder / "gallery", folder / "templates.npz")
    rows = []
    for name in USUAL_METHODS:
        log.info(f"De-duplicating with --method {name}")
        if METHODS[name].indexed:
            index(folder / "gallery", name, backend=backend)
        result = dedup(folder / "gallery", folder / name, method=name, backend=backend)
        found = set(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True))
        summary = result.summary
        work = summary["workload"]["fraction"]
        rows.append(
            (
                name,
                len(planted),
                len(found & planted),
                len(found - planted),
                work,
                summary["search_seconds"],
            )
        )
    log.info("Evaluating the methods on labelled captures of other people")
    labelled = synth(count=min(count, 6000), captures=3, duplicates=0, seed=1)
    evaluate(
        labelled,
        distractors=folder / "templates.npz",
        output=folder / "evaluation",
        backend=backend,
    )
    names = ("method", "planted", "found", "false", "workload", "seconds")
    return Table(**dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)))
