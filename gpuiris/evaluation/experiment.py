"""Runs every system on every split, and gathers what `results.json` holds."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from gpuiris.backends.protocol import Backend
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.core.progress import log, track
from gpuiris.core.templates import Templates
from gpuiris.core.version import VERSION
from gpuiris.evaluation import identification, verification, workload
from gpuiris.evaluation.answers import Answers
from gpuiris.evaluation.custom import check_gallery_size
from gpuiris.evaluation.dataset import LabelledSet
from gpuiris.evaluation.entries import MethodEntry
from gpuiris.evaluation.eye_rules import people_missed
from gpuiris.evaluation.finding import conclude
from gpuiris.evaluation.identification import Searches
from gpuiris.evaluation.label_errors import LabelErrors
from gpuiris.evaluation.splits import NO_MATE, Split, make_splits, pair_eyes
from gpuiris.evaluation.systems import StoredEyes
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, local_backend
from gpuiris.search.threshold import Threshold, calibrate
from gpuiris.signals.distractors import splice

MAX_ENROLLED, MAX_SPLITS = 2_200_000, 100
MAX_SPLICED_BYTES = 8 << 30
MAX_STORED = 2 * MAX_ENROLLED  # templates in all the splits' galleries
# An experiment of MANY_PAIRS gets fewer splits: each is precise already, and takes long.
USUAL_SPLITS, FEW_SPLITS, MANY_PAIRS = 4, 2, 5_000_000

Results = dict[str, Any]


@dataclass(frozen=True)
class Design:
    """How the labelled data is used. Each field is the option of that name."""

    enrolled: int | None
    merge_labels: bool
    splits: int | None
    seed: int

    def __post_init__(self) -> None:
        require_number("seed", self.seed, 0, 1 << 31, whole=True)
        if self.enrolled is not None:
            require_number("enrolled", self.enrolled, 2, MAX_ENROLLED, whole=True)
        if self.splits is not None:
            require_number("splits", self.splits, 1, MAX_SPLITS, whole=True)


@dataclass(frozen=True)
class StoredSplits:
    """The splits and their stored `galleries`. `resized` holds the first split's gallery cut down
    or filled up to other sizes, to show how the time grows."""

    splits: list[Split]
    galleries: list[StoredEyes]
    resized: list[StoredEyes]

    @classmethod
    def store(cls, splits: list[Split], folder: Path, backend: Backend) -> "StoredSplits":
        galleries = [
            StoredEyes.store(split.gallery(), folder / f"split-{number}")
            for number, split in enumerate(splits)
        ]
        first, templates = galleries[0], splits[0].dataset.records.templates
        resized = [
            StoredEyes.store(first.eyes(size), folder / f"first-{size}")
            for size in workload.smaller_sizes(len(first))
        ]
        if size := workload.enlarged_size(len(first), templates.geometry, backend):
            filled = [
                Templates.join([eye, splice(templates, size - len(first), seed=side)])
                for side, eye in enumerate(first.eyes())
            ]
            resized.append(StoredEyes.store(filled, folder / "enlarged"))
        return cls(splits, galleries, resized)


@dataclass(frozen=True)
class SystemRun:
    """What one system returned on each split, and its `cost` on the first."""

    settings: dict[str, Any]
    threshold: float
    cost: Results
    answers: list[Answers]


def _run(
    entry: MethodEntry, setup: Setup, stored: StoredSplits, advance: Callable[[int], None]
) -> SystemRun:
    system, run = entry.system(setup), None
    for split, gallery in zip(stored.splits, stored.galleries, strict=True):
        build = system.build(gallery)
        system.train(split.training())
        answers = system.answer(split.probes(), split.mates)
        if run is None:
            cost = workload.measure(system, split, gallery, stored.resized)
            cost |= {"build_seconds": build.seconds, "index_bytes": build.index_bytes}
            run = SystemRun(system.settings, system.threshold, cost, [])
        run.answers.append(answers)
        advance(1)
    assert run is not None
    return run


def _searches(splits: Sequence[Split], run: SystemRun, baseline: SystemRun) -> list[Searches]:
    return [
        Searches(
            answers,
            person=split.dataset.person[split.probe_rows[0]],
            mated=split.mates != NO_MATE,
            baseline_matched=exhaustive.mate_accepted,
            enrolled=len(split.gallery_order),
        )
        for split, answers, exhaustive in zip(splits, run.answers, baseline.answers, strict=True)
    ]


def _description(entry: MethodEntry, settings: dict[str, Any]) -> str:
    if records := settings.get("sifts_from"):
        return f"{entry.description} By its model, that pays in a dedup of {records:,} or more."
    return entry.description


def _row(
    entry: MethodEntry, splits: Sequence[Split], run: SystemRun, baseline: SystemRun
) -> Results:
    searches = _searches(splits, run, baseline)
    rates = identification.figures(searches, run.threshold)
    if entry.both_eyes:
        rates["irex"] = {"one_eye": None, "two_eyes": rates["irex"]}
    else:
        paired = [
            one_eye.either_eye(split.two_eye_searches())
            for one_eye, split in zip(searches, splits, strict=True)
        ]
        two_eyes = identification.either_eye_figures(paired)
        rates["irex"] = {"one_eye": rates["irex"], "two_eyes": two_eyes}
    if run is baseline:
        rates["matches_lost_interval"] = [0.0, 0.0]
    curve, baseline_curve = (workload.cost_curve(each.cost) for each in (run, baseline))
    units = [unit for unit in ("bits", "seconds") if curve[0][unit] is not None]
    return {
        "method": entry.method,
        "label": entry.label,
        "description": _description(entry, run.settings),
        "settings": run.settings,
        "both_eyes": entry.both_eyes,
        "thesis_mode": entry.thesis_mode,
        "speed_up": run.cost["probes_per_second"] / baseline.cost["probes_per_second"],
        "pays_from": {
            unit: workload.pays_from(curve, baseline_curve, unit)
            for unit in (() if run is baseline else units)
        },
        **rates,
        **run.cost,
    }


def _failures_to_enrol(dataset: LabelledSet) -> Results:
    """With two eyes, a capture fails only if both of them do."""
    records = dataset.records
    failed = records.templates.valid_bits == 0
    pairs = pair_eyes(records, np.arange(len(records)))
    return {
        "count": int(failed.sum()),
        "rate": float(failed.mean()),
        "two_eye_rate": float(failed[pairs].all(axis=0).mean()) if pairs.size else None,
        "ids": [name.decode() for name in records.labels.ids[failed]],
    }


def _distractors(templates: Templates, given: Templates | None, design: Design) -> Templates:
    """The `given` distractors. Without any, `--enrolled` has them spliced from `templates`."""
    if given is not None:
        if given.geometry != templates.geometry:
            raise InputError(
                f"The distractors are {given.geometry}, but the input is {templates.geometry}."
            )
        return given
    if design.enrolled is None:
        return templates[:0]
    most = MAX_SPLICED_BYTES // (2 * templates.geometry.code_bytes)
    if design.enrolled > most:
        raise InputError(f"At most {most:,} distractors of {templates.geometry} can be made.")
    return splice(templates, design.enrolled, design.seed)


def _split_count(design: Design, labelled: int, enrolled: int) -> int:
    count = design.splits or (USUAL_SPLITS if labelled * enrolled < MANY_PAIRS else FEW_SPLITS)
    if count * enrolled > MAX_STORED:
        raise InputError(
            f"{count} splits of {enrolled:,} enrolled are over {MAX_STORED:,} templates in all. "
            "Pass fewer --splits."
        )
    return count


def _setup(enrolled: StoredEyes, labelled: LabelErrors, spliced: bool, settings: Settings) -> Setup:
    """Exhaustive search of the first split's gallery. Its threshold serves every split."""
    gallery = enrolled.stored[0]
    if not spliced:
        return Setup.make(gallery, settings)
    # Spliced distractors share sectors with each other, though with no probe, so their own scores
    # would give too strict a threshold.
    scoring = settings.scoring(gallery.geometry)
    calibration = calibrate(labelled.gallery, local_backend(settings)[0], scoring)
    threshold = Threshold.derive(calibration, len(gallery), settings, "the input")
    return Setup.make(gallery, settings, threshold=threshold)


def run_experiment(
    dataset: LabelledSet,
    given_distractors: Templates | None,
    entries: Sequence[MethodEntry],
    design: Design,
    settings: Settings,
) -> Results:
    """`entries` starts with exhaustive search, and then its two-eye form if any row fuses eyes."""
    templates, backend = dataset.records.templates, local_backend(settings)[0]
    given_count = 0 if given_distractors is None else len(given_distractors)
    expected_size = design.enrolled or len(np.unique(dataset.eye)) // 2 + given_count
    split_count = _split_count(design, len(templates), expected_size)
    for entry in entries:
        if entry.is_custom:
            check_gallery_size(entry.label, expected_size, templates.geometry)
    distractors = _distractors(templates, given_distractors, design)

    with tempfile.TemporaryDirectory(prefix="gpuiris-") as scratch:
        label_errors = LabelErrors.find(dataset, settings, Path(scratch, "labelled"))
        listed_errors = label_errors.listed()
        if design.merge_labels:
            dataset = label_errors.merged()
        elif listed_errors:
            log.warning(
                f"Pairs of eyes that match across labels: {len(listed_errors):,}. "
                "See --merge-labels."
            )
        stored = {}
        for both_eyes in sorted({entry.both_eyes for entry in entries}):
            splits = make_splits(
                dataset, distractors, design.enrolled, split_count, design.seed, both_eyes
            )
            stored[both_eyes] = StoredSplits.store(
                splits, Path(scratch, f"eyes-{1 + both_eyes}"), backend
            )
        counts = stored[False].splits[0].counts()
        spliced = given_distractors is None and counts["distractors"] > 0
        setup = _setup(stored[False].galleries[0], label_errors, spliced, settings)
        with track("Evaluating", len(entries) * split_count, "searches") as advance:
            runs = [_run(entry, setup, stored[entry.both_eyes], advance) for entry in entries]
        one_eye = stored[False]
        by_rule = people_missed(setup, one_eye.splits, one_eye.galleries, Path(scratch, "rules"))

    # These matrix products are small, and BLAS's idle threads would spin beside the backend's.
    with threadpool_limits(1, "blas"):
        rows = [
            _row(entry, stored[entry.both_eyes].splits, run, runs[int(entry.both_eyes)])
            for entry, run in zip(entries, runs, strict=True)
        ]
        with_bloom = any(entry.method == "bloom" for entry in entries)
        verified = verification.measure(dataset, backend, setup.goal.scoring, with_bloom)
    suspects = np.unique(dataset.person[label_errors.rows])
    exhaustive = _searches(stored[False].splits, runs[0], runs[0])
    results = {
        "version": VERSION,
        "backend": setup.backend_note,
        "settings": {
            "backend": settings.backend,
            "max_shift": int(settings.max_shift),
            "score": settings.score,
            "threshold": None if settings.threshold is None else float(settings.threshold),
            "fpir": None if settings.fpir is None else float(settings.fpir),
            "seed": int(design.seed),
            "splits": int(split_count),
            "merge_labels": bool(design.merge_labels),
        },
        "data": {
            "templates": len(templates),
            "eyes": len(np.unique(dataset.eye)),
            "subjects": len(np.unique(dataset.person)),
            "geometry": str(templates.geometry),
            "spliced_distractors": spliced,
        },
        "split": counts,
        "both_eyes_split": stored[True].splits[0].counts() if True in stored else None,
        "label_errors": listed_errors,
        "label_check": {
            "threshold": label_errors.threshold,
            "subjects": len(np.unique(dataset.records.labels.subjects[label_errors.rows])),
            "fnir_without_them": identification.fnir_without(exhaustive, suspects),
        },
        "failures_to_enrol": _failures_to_enrol(dataset),
        "eye_rules": by_rule,
        "verification": verified,
        "methods": rows,
    }
    return {"finding": conclude(results)} | results
