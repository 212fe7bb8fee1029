"""Runs every system on the split, and gathers what `results.json` holds."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.progress import log, track
from gpuiris.core.templates import Templates
from gpuiris.core.version import VERSION
from gpuiris.evaluation import identification, verification, workload
from gpuiris.evaluation.dataset import Dataset, scratch_gallery
from gpuiris.evaluation.entries import Entry
from gpuiris.evaluation.label_errors import LabelErrors
from gpuiris.evaluation.splits import Split, make_split
from gpuiris.evaluation.systems import Enrolled, System
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup


@dataclass(frozen=True)
class Design:
    """How the labelled data is used. Each field is the option of that name."""

    enrolled: int | None
    merge_labels: bool
    seed: int


def _galleries(split: Split, folder: Path) -> list[Enrolled]:
    """The split's gallery cut to each size that is timed, the whole one last."""
    galleries = []
    for size in workload.timed_sizes(len(split.enrolled[0])):
        eyes = [eye[:size] for eye in split.enrolled]
        stored = scratch_gallery(folder / str(size), eyes[0]) if len(eyes) == 1 else None
        galleries.append(Enrolled(eyes, stored))
    return galleries


def _result(system: System, split: Split, galleries: Sequence[Enrolled]) -> dict[str, Any]:
    build, genuine = system.build(galleries[-1]), split.counts()["genuine"]
    system.train(split.training)
    answers = system.answer(split.probes, split.mates)
    return {
        "settings": system.settings,
        **identification.rates(answers, genuine, len(galleries[-1])),
        "operating_point": identification.operating_point(system.threshold, answers, genuine),
        **workload.measure(system, split, galleries),
        "build_seconds": build.seconds,
        "index_bytes": build.index_bytes,
    }


def run_experiment(
    dataset: Dataset,
    distractors: Templates,
    entries: Sequence[Entry],
    design: Design,
    settings: Settings,
) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="gpuiris-") as scratch:
        label_errors = LabelErrors.find(dataset, settings, Path(scratch, "all"))
        listed_errors = label_errors.listed()
        if design.merge_labels:
            dataset = label_errors.merged()
        elif listed_errors:
            log.warning(
                f"{len(listed_errors)} pairs of eyes match across labels. See --merge-labels."
            )
        splits = {
            both_eyes: make_split(dataset, distractors, design.enrolled, design.seed, both_eyes)
            for both_eyes in {entry.both_eyes for entry in entries}
        }
        galleries = {key: _galleries(split, Path(scratch)) for key, split in splits.items()}
        stored = galleries[False][-1].stored
        assert stored is not None
        setup = Setup.make(stored, settings)
        results: list[dict[str, Any]] = []
        with track("Evaluating", len(entries) + 1, "steps") as advance:
            with_bloom = any(entry.method == "bloom" for entry in entries)
            verified = verification.measure(dataset, setup.backend, setup.goal.scoring, with_bloom)
            advance(1)
            for entry in entries:
                both_eyes = entry.both_eyes
                result = _result(entry.system(setup), splits[both_eyes], galleries[both_eyes])
                names = {"method": entry.method, "label": entry.label, "both_eyes": both_eyes}
                results.append(names | result)
                advance(1)
    for result in results:
        baseline = results[1 if result["both_eyes"] else 0]
        curve, baseline_curve = result["workload"]["by_size"], baseline["workload"]["by_size"]
        result["pays_from"] = {
            unit: workload.pays_from(curve, baseline_curve, unit)
            for unit in (() if result is baseline else ("bits", "seconds"))
        }
    names_shown = ("backend", "max_shift", "score", "threshold", "fpir")
    return {
        "version": VERSION,
        "backend": setup.backend_note,
        "settings": {name: getattr(settings, name) for name in names_shown}
        | {"seed": design.seed, "merge_labels": design.merge_labels},
        "data": {
            "templates": len(dataset.records),
            "eyes": len(np.unique(dataset.eye)),
            "geometry": str(dataset.records.templates.geometry),
        },
        "split": splits[False].counts(),
        "both_eyes_split": splits[True].counts() if True in splits else None,
        "label_errors": listed_errors,
        "verification": verified,
        "methods": results,
    }
