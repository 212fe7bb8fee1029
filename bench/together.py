"""What judging two eyes together gains, what it costs in false pairs, and what in time.

`people` enrols everyone twice under two names, and counts those whom each rule misses. `artefacts`
counts the innocent pairs that match together under the artefacts of `bench.doubts`. `cost` times
`cascade` by each rule, in turn.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.doubts import SHARES, spoiled
from bench.harness import RESULTS, Record
from bench.recall import warped
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery.writer import writing
from gpuiris.signals.distractors import splice

Arrays = dict[str, Any]
RULES = ("either", "together")
KINDS = SHARES | {"narrow lens": 0.1, "mirrored spot": 0.1}
AGAIN = "again-"  # in front of the names and ids of a person's second enrolment


def _pairs(table: gpuiris.Table) -> set[tuple[str, str]]:
    return set(zip(table.subject_a.tolist(), table.subject_b.tolist(), strict=True))


def _two_visits(path: Path, seed: int) -> tuple[Arrays, Arrays]:
    """One capture of each eye of the people who have two of both, and another that is warped."""
    arrays, random = dict(np.load(path)), np.random.default_rng(seed)
    rows = []
    for subject in np.unique(arrays["subjects"]):
        eyes = [
            np.flatnonzero((arrays["subjects"] == subject) & (arrays["eyes"] == e)) for e in "LR"
        ]
        if min(map(len, eyes)) >= 2:
            rows += [random.choice(captures, 2, replace=False) for captures in eyes]
    first, second = ({name: arrays[name][own] for name in arrays} for own in np.array(rows).T)
    second["codes"], second["masks"] = warped(second["codes"], second["masks"], random)
    return first, second


def _count_missed(record: Record, visits: tuple[Arrays, Arrays], fpir: float, **facts: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        gpuiris.enroll(folder, visits[0], allow_mismatch=True)
        first_duplicates = _pairs(gpuiris.dedup(folder, eyes="either").duplicates)
        gpuiris.enroll(folder, visits[1], allow_mismatch=True, prefix=AGAIN)
        # A real file may hold a person under two names.
        known_twice = set(map(frozenset, first_duplicates))
        people = {(name, AGAIN + name) for name in visits[1]["subjects"].astype(str).tolist()}
        for method in ("exhaustive", "cascade"):
            runs = {
                rule: gpuiris.dedup(folder, eyes=rule, method=method, fpir=fpir) for rule in RULES
            }
            found = {
                rule: _pairs(run.duplicates) | _pairs(run.doubtful) for rule, run in runs.items()
            }
            record.add(
                **facts,
                method=method,
                threshold=runs["together"].summary["threshold"],
                people=len(people),
                **{f"missed_{rule}": len(people - found[rule]) for rule in RULES},
                innocent_together=sum(
                    frozenset(name.removeprefix(AGAIN) for name in pair) not in known_twice
                    for pair in found["together"] - found["either"] - people
                ),
            )


def people(record: Record, paths: list[Path], seeds: list[int]) -> None:
    """Real files are too small for the threshold of a million, so `fpir` stands in for the size."""
    for seed in seeds:
        options: Arrays = {"hard": True, "duplicates": 0, "seed": seed, "count": 3000}
        first, second = (gpuiris.synth(visit=visit, **options) for visit in (0, 1))
        second = {name: array[:1000] if np.ndim(array) else array for name, array in second.items()}
        _count_missed(record, (first, second), 1e-4, data="synth --hard", seed=seed)
        for path in paths:
            visits = _two_visits(path, seed)
            fpir = 1e-4 * 2 * len(visits[0]["codes"]) / 1e6
            _count_missed(record, visits, fpir, data=f"{path.stem}, warped", seed=seed)


def _on_both_eyes(arrays: Arrays, kind: str, rows: Array) -> Arrays:
    """The kinds of `bench.doubts`, and two that are too faint for one eye to match on."""
    _, height, width = arrays["codes"].shape
    given = spoiled(arrays, kind, rows)
    if kind == "narrow lens":
        printed = slice(4 * height // 5, None)
        given["codes"][rows, printed] = np.roll(arrays["codes"][0, printed], width // 3, axis=-1)
    if kind == "mirrored spot":
        for eye, start in (("L", 0.1), ("R", 0.72)):
            own = rows[arrays["eyes"][rows] == eye]
            flat = slice(int(start * width), int((start + 0.18) * width))
            given["codes"][own, :, flat], given["masks"][own, :, flat] = False, True
    return given


def artefacts(record: Record, paths: list[Path], seeds: list[int]) -> None:
    """An artefact is on all of a person's captures, so that their two eyes are not independent."""
    for path in paths:
        arrays = dict(np.load(path))
        subjects, true_duplicates = np.unique(arrays["subjects"]), None
        for kind, seed in [("clean", 0), *((kind, seed) for kind in KINDS for seed in seeds)]:
            count = int(KINDS.get(kind, 0) * len(subjects))
            chosen = np.random.default_rng(seed).choice(subjects, count, replace=False)
            given = _on_both_eyes(arrays, kind, np.flatnonzero(np.isin(arrays["subjects"], chosen)))
            with tempfile.TemporaryDirectory() as folder:
                gpuiris.enroll(folder, given, skip_bad=True, allow_mismatch=True)
                run = gpuiris.dedup(folder)
                true_duplicates = true_duplicates or _pairs(run.duplicates)
                together = run.doubtful.where(run.doubtful.matching_pairs == 0)
            record.add(
                file=path.stem,
                kind=kind,
                seed=seed,
                innocent_together=len(_pairs(together) - true_duplicates),
                expected=run.summary["together"]["expected_false_pairs"],
                doubtful=len(run.doubtful),
            )


def cost(record: Record, paths: list[Path], seeds: list[int], size: int) -> None:
    """Among distractors that are labelled as two eyes each. Each run has its index already."""
    for path in paths:
        arrays = np.load(path)
        templates = splice(Templates.pack(arrays["codes"], arrays["masks"]), size, seeds[0])
        numbers = np.arange(size)
        labels = Labels(
            numbers.astype("S"), (numbers // 2).astype("S"), (1 + numbers % 2).astype("u1")
        )
        with tempfile.TemporaryDirectory() as folder:
            with writing(Path(folder), create=True) as writer:
                writer.append(Records(templates, labels), "distractors")
                writer.commit()
            gpuiris.index(folder)
            seconds = {}
            for rule in RULES:
                started = time.process_time()
                summary = gpuiris.dedup(folder, method="cascade", eyes=rule).summary
                seconds[f"cpu_seconds_{rule}"] = time.process_time() - started
        found = summary["counts"]["together"]
        record.add(
            file=path.stem, size=size, **seconds, pairs_together=found, **summary["together"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["people", "artefacts", "cost"])
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="labelled .npz files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[31, 32, 33])
    parser.add_argument("--size", type=int, default=100_000, help="of the gallery, for cost")
    parser.add_argument("--output", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("gpuiris").setLevel(logging.ERROR)
    record = Record(arguments.output or RESULTS / f"together-{arguments.measure}.json")
    if arguments.measure == "cost":
        cost(record, arguments.real, arguments.seeds, arguments.size)
    else:
        measure = people if arguments.measure == "people" else artefacts
        measure(record, arguments.real, arguments.seeds)


if __name__ == "__main__":
    main()
