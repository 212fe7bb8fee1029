"""A whole job on generated data: enrol, de-duplicate with each method, and compare."""

from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.dedup import dedup
from gpuiris.api.enroll import enroll
from gpuiris.api.evaluate import evaluate
from gpuiris.api.index import index
from gpuiris.api.synth import synth
from gpuiris.api.verbs import verb
from gpuiris.core.errors import OutputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.formats.tables import Table
from gpuiris.methods import METHODS, USUAL_METHODS

MAX_LABELLED = 3000


def _dedup_with(
    method: str, folder: Path, planted: set[tuple[str, str]], backend: str | None
) -> dict[str, Any]:
    log.info(f"De-duplicating with --method {method}")
    if METHODS[method].indexed:
        index(folder / "gallery", method, backend=backend)
    run = dedup(folder / "gallery", folder / method, method=method, backend=backend)
    found = set(zip(run.duplicates.subject_a, run.duplicates.subject_b, strict=True))
    return {
        "method": method,
        "planted": len(planted),
        "found": len(found & planted),
        "false": len(found - planted),
        "workload": run.summary["workload"]["fraction"],
        "seconds": run.summary["search_seconds"],
    }


@verb
def demo(folder: PathLike, count: int = 20_000, backend: str | None = None) -> Table:
    """Fill the new `folder`, and return one row for each method. Seconds leave out indexing."""
    folder = Path(folder)
    refuse_inside_gallery(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OutputError(f"{folder} is in use. Name a new or empty folder.")
    log.info(f"Making and enrolling {count:,} templates; 1% of the subjects are enrolled twice.")
    labels = synth(folder / "templates.npz", count=count, duplicates=0.01)
    planted = {
        (person, subject)
        for person, subject in zip(labels["people"], labels["subjects"], strict=True)
        if person != subject
    }
    enroll(folder / "gallery", folder / "templates.npz")
    rows = [_dedup_with(method, folder, planted, backend) for method in USUAL_METHODS]
    log.info("Evaluating the methods on labelled captures of other people")
    results = evaluate(
        synth(count=min(count, MAX_LABELLED), captures=3, duplicates=0, seed=1),
        distractors=folder / "templates.npz",
        output=folder / "evaluation",
        backend=backend,
    )
    log.info(" ".join([results["finding"]["headline"], *results["finding"]["reasons"]]))
    return Table(**{name: np.array([row[name] for row in rows]) for name in rows[0]})
