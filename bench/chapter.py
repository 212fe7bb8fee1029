"""Proenca and Neves's tables: gamma and tau over a method's parameter, and break-even sizes."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, command, cpu_seconds
from gpuiris.core.templates import Templates
from gpuiris.evaluation.workload import pays_from
from gpuiris.methods import METHODS
from gpuiris.methods.shortlist import Shortlist
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup

PARAMETERS: dict[str, list[str]] = {
    "beacon": [f"collisions={n}" for n in (0, 1, 2, 3, 4)]
    + [f"bits=8,collisions={n}" for n in (3, 4, 5, 6, 7)],
    "wavelet": [f"residual={x}" for x in (1.2, 1.25, 1.28, 1.3, 1.32, 1.34, 1.36, 1.38, 1.4)],
    "kmeans": [f"share={x}" for x in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)],
    "bwt": [f"share={x / 10}" for x in range(2, 10)],
    "bloom": [f"selected={n}" for n in (2, 8, 64)] + ["leaves=2,selected=13", "leaves=2,share=1"],
}
SETS: dict[str, dict[str, Any]] = {
    "clean": {},
    "hard": {"hard": True},
    "very poor": {"hard": True, "noise": 1.7},
}
BUILT, PROBES = 100_000, 128
PARTS = ["separation", "turnaround"]
SIZES = (200, 2000, 10_000, BUILT)


def separation(record: Record, name: str, labelled: Any, **options: Any) -> None:
    methods = [
        f"{method}:{parameter}"
        for method, parameters in PARAMETERS.items()
        for parameter in parameters
    ]
    results = gpuiris.evaluate(labelled, methods=methods, splits=1, **options)
    codes = results["verification"]["codes"]
    record.add(set=name, split=results["split"], eer=codes["eer"], d_prime=codes["d_prime"])
    for result in results["methods"][1:]:
        rates = {key: result[key] for key in ("hit_rate", "penetration_rate", "gamma", "tau")}
        record.add(set=name, method=result["method"], label=result["label"], **rates)


def _seconds_per_probe(work: Callable[[], object]) -> float:
    """CPU seconds, after a pass that warms up."""
    work()
    return cpu_seconds(work) / PROBES


def _break_even(seconds: list[float], baseline: list[float]) -> dict[str, Any]:
    def curve(times: list[float]) -> list[dict[str, float]]:
        points = zip(SIZES, times, strict=True)
        return [{"enrolled": size, "seconds": taken} for size, taken in points]

    return pays_from(curve(seconds), curve(baseline), "seconds")


def _one_pair_seconds(gallery: gpuiris.Gallery, probes: Templates) -> float:
    """The time to score one listed pair, as the chapter's model scores its candidates."""
    setup, enrolled = Setup.make(gallery, gpuiris.Settings()), gallery.segment(0).templates()
    pairs = np.indices((PROBES, len(enrolled))).reshape(2, -1)
    scoring, min_keys = setup.goal.scoring, setup.goal.min_keys(PROBES)
    score = partial(setup.backend.score_pairs, probes, enrolled, pairs, scoring, min_keys)
    return _seconds_per_probe(score) / len(enrolled)


def _retrieval(setup: Setup, method: Shortlist, probes: Templates) -> tuple[float, float, float]:
    """The seconds to draw up one shortlist, its hit rate and its penetration rate."""
    indexes = [method.index(segment, setup.backend) for segment in setup.gallery.segments()]
    started = time.process_time()
    lists = [method.shortlist(probes, setup.goal.scoring, index)[0] for index in indexes]
    seconds, listed = (time.process_time() - started) / PROBES, np.hstack(lists)
    return seconds, float(listed.diagonal().mean()), float(listed.mean())  # probe i's mate is row i


def turnaround(record: Record, folder: Path) -> None:
    """At default settings: build times, and the size from which each method pays.

    The chapter's model (equations 14 and 15) scores pairs one by one, and half of them on average.
    """
    arrays = gpuiris.synth(count=BUILT, duplicates=0, seed=907)
    mates = gpuiris.synth(count=PROBES, duplicates=0, seed=907, visit=1)
    probes = Templates(mates["codes"], mates["masks"], 512)
    for size in SIZES:
        first = {name: arrays[name][:size] for name in ("codes", "masks")}
        gpuiris.enroll(folder / str(size), first | {"columns": 512})
    one_pair = _one_pair_seconds(gpuiris.Gallery(folder / str(SIZES[1])), probes)
    # Exhaustive search is the first. For so few probes, the sieve is the cascade.
    methods = {name: kind for name, kind in METHODS.items() if name != "sieve"}
    seconds: dict[str, list[float]] = {name: [] for name in methods}
    for name, kind in methods.items():
        row: dict[str, Any] = {"method": name}
        if kind.indexed:
            row["build"] = vars(command("index", folder / str(BUILT), "--method", name))
        modelled = []
        for size in SIZES:
            setup = Setup.make(gpuiris.Gallery(folder / str(size)), gpuiris.Settings(name))
            seconds[name].append(_seconds_per_probe(partial(find_hits, setup, probes)))
            if isinstance(setup.method, Shortlist):
                retrieval, hit, penetration = _retrieval(setup, setup.method, probes)
                modelled.append(retrieval + (hit * penetration + 1 - hit) * size / 2 * one_pair)
                row |= {"hit_rate": hit, "penetration_rate": penetration}
        row |= {"sizes": SIZES, "seconds": seconds[name]}
        row["measured"] = _break_even(seconds[name], seconds["exhaustive"])
        if modelled:
            row["modelled"] = _break_even(modelled, [size / 2 * one_pair for size in SIZES])
        record.add(**row, one_pair_seconds=one_pair)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS))
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="labelled .npz files")
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for results")
    arguments = parser.parse_args()
    if "separation" in arguments.parts:
        record = Record(arguments.output / "separation.json")
        for path in arguments.real:
            separation(record, path.stem, path, merge_labels=True)
        for name, options in SETS.items():
            separation(
                record,
                name,
                gpuiris.synth(count=2000, captures=2, duplicates=0, seed=908, **options),
            )
    if "turnaround" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            turnaround(Record(arguments.output / "turnaround.json"), Path(folder))


if __name__ == "__main__":
    main()
