"""`compare`: explains one pair of templates."""

from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.backends import choose
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import as_labels
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Templates
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, read_records
from gpuiris.gallery import Gallery
from gpuiris.linkage.evidence.doubts import DOUBTS, doubts_by_grade
from gpuiris.linkage.evidence.pictures import agreeing_bits, picture
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.methods.base import Goal
from gpuiris.search.artefacts import Grader
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, opened
from gpuiris.search.threshold import last_run_threshold


def _enrolled(gallery: Gallery, record_id: str) -> Templates:
    numbers = gallery.find("ids", as_labels([record_id]))
    if not len(numbers):
        raise InputError(f"{gallery.path} has no record {record_id!r}.")
    return gallery.templates(numbers)


def _read(source: Input, format: str | None) -> Templates:
    return read_records([source], InputOptions(format), most=1).templates


def _scores_by_shift(probe: Templates, other: Templates, scoring: Scoring) -> dict[int, float]:
    scores = {}
    for shift in sorted(scoring.shifts.tolist()):
        agreeing, valid = agreeing_bits(probe, other, shift)
        if valid.any():
            scores[shift] = float(scoring.score((valid & ~agreeing).sum(), valid.sum()))
    return scores


def _as_the_run_judged(
    gallery: Gallery, settings: Settings, run: PathLike | None
) -> tuple[Settings, float]:
    if run is not None:
        record = RunFolder(Path(run)).finished_checkpoint(gallery).record
        kept = {name: record["settings"][name] for name in ("max_shift", "score")}
        if settings.first_conflict(kept) or settings.given & {"threshold", "fpir"}:
            raise InputError("--run sets the scoring and the threshold. Leave those options out.")
        return settings.inheriting(kept), record["threshold"]["value"]
    if settings.threshold is not None:
        return settings, float(settings.threshold)
    if not settings.given & {"threshold", "fpir"} and (
        latest := last_run_threshold(gallery, settings.scoring(gallery.geometry))
    ):
        return settings, latest
    return settings, Setup.make(gallery, settings).threshold.value


@verb
def compare(
    probe: Input,
    other: Input,
    gallery: PathLike | Gallery | None = None,
    format: str | None = None,
    *,
    run: PathLike | None = None,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
) -> dict[str, Any]:
    """Two inputs of one template each; or two ids in `gallery`.

    Two ids are judged as the de-duplication in the folder `run` judged them. Without `run`,
    `threshold` or `fpir`, the threshold is the one that the gallery's latest run derived.
    """
    settings = Settings.from_keywords(
        backend=backend, max_shift=max_shift, score=score, threshold=threshold, fpir=fpir
    )
    if gallery is None:
        if run is not None:
            raise InputError("--run needs the run's gallery, and two ids in it.")
        first, second = _read(probe, format), _read(other, format)
        if first.geometry != second.geometry:
            raise InputError("Give two inputs of one template each, and of one geometry.")
    else:
        snapshot = opened(gallery)
        first, second = _enrolled(snapshot, str(probe)), _enrolled(snapshot, str(other))
        settings, threshold = _as_the_run_judged(snapshot, settings, run)
    scoring = settings.scoring(first.geometry)
    reference, _ = choose("numpy")
    hits = reference.score_pairs(
        first, second, np.zeros((2, 1), int), scoring, np.array([NO_MIN_KEY])
    )
    if not len(hits):
        return {"score": None, "threshold": threshold, "match": False, "doubt": None}
    match = None
    if threshold is not None:
        match = bool(hits.rank_key(scoring)[0] >= scoring.min_key(threshold))
    doubt = None
    if match and threshold is not None and gallery is not None:
        grader = Grader(snapshot, Goal(scoring, threshold))
        grade = grader.grades(hits, first.__getitem__, second.__getitem__)
        doubt = DOUBTS[doubts_by_grade(grade)[0]].decode() or None
    return {
        **{name: column.item() for name, column in hits.described(scoring).items()},
        "threshold": threshold,
        "match": match,
        "doubt": doubt,
        "by_shift": _scores_by_shift(first, second, scoring),
        "picture": picture(first, second, int(hits.shift[0])),
    }
