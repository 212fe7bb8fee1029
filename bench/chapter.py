"""Proenca and Neves's tables: gamma and tau over a method's parameter, and break-even sizes."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, command
from gpuiris.core.templates import Templates
from gpuiris.evaluation.workload import pays_from
from gpuiris.methods import METHODS
from gpuiris.methods.shortlist import Shortlist
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ProbeRange, search_segments

PARAMETERS: dict[str, list[str]] = {
    "beacon": [f"collisions={n}" for n in (0, 1, 2, 3, 4)]
    + [f"bits=8,collisions={n}" for n in (3, 4, 5, 6, 7)],
    "wavelet": [f"residual={x}" for x in (1.2, 1.25, 1.28, 1.3, 1.32, 1.34, 1.36, 1.38, 1.4)],
    "kmeans": [f"share={x}" for x in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)],
    "bwt": [f"share={x / 10}" for x in range(2, 10)],
    "bloom": [f"selected={n}" for n in (2, 8, 64)] + ["leaves=2,selected=13", "leaves=2,share=1"],
    "cascade": [f"recall={x}" for x in (0.9, 0.999)],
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
    results = gpuiris.evaluate(labelled, methods=methods, **options)
    codes = results["verification"]["codes"]
    record.add(set=name, split=results["split"], eer=codes["eer"], d_prime=codes["d_prime"])
    for result in results["methods"][1:]:
        rates = {key: result[key] for key in ("hit_rate", "penetration_rate", "gamma", "tau")}
        record.add(set=name, method=result["method"], label=result["label"], **rates)


def _seconds(work: Any, *arguments: Any) -> float:
    """For each probe, after a pass that warms up."""
    work(*arguments)
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) / PROBES


def _crossing(own: list[float], baseline: list[float]) -> dict[str, Any]:
    curves = [
        [{"enrolled": n, "x": x} for n, x in zip(SIZES, c, strict=True)] for c in (own, baseline)
    ]
    return pays_from(curves[0], curves[1], "x")


def turnaround(record: Record, folder: Path) -> None:
    """At default settings: build times, and the size from which each method pays.

    The chapter's model (equations 14 and 15) scores pairs one by one, and half of them on average.
    """
    arrays = gpuiris.synth(count=BUILT, duplicates=0, seed=907)
    mates = gpuiris.synth(count=PROBES, duplicates=0, seed=907, visit=1)
    probes = Templates(mates["codes"], mates["masks"], 512)
    for size in SIZES:
        gpuiris.enroll(
            folder / str(size),
            {name: arrays[name][:size] for name in ("codes", "masks")} | {"columns": 512},
        )
    setup = Setup.make(gpuiris.Gallery(folder / str(SIZES[1])), gpuiris.Settings())
    pairs = np.indices((PROBES, SIZES[1])).reshape(2, -1)
    scoring = (
        probes,
        setup.gallery.segment(0).templates(),
        pairs,
        setup.goal.scoring,
        setup.goal.min_keys(PROBES),
    )
    one_pair, exhaustive = _seconds(setup.backend.score_pairs, *scoring) / SIZES[1], list[float]()
    for name, kind in METHODS.items():
        row: dict[str, Any] = {"method": name}
        if kind.indexed:
            row["build"] = vars(command("index", folder / str(BUILT), "--method", name))
        whole, modelled = [], []
        for size in SIZES:
            setup = Setup.make(gpuiris.Gallery(folder / str(size)), gpuiris.Settings(name))
            gallery, method, batch = setup.gallery, setup.method, ProbeRange(0, PROBES, probes)
            search = (gallery, setup.backend, setup.goal, method, batch, batch.segments(gallery))
            whole.append(_seconds(search_segments, *search))
            if isinstance(method, Shortlist):
                indexes = [method.index(segment, setup.backend) for segment in gallery.segments()]
                started = time.perf_counter()
                listed = np.hstack(
                    [method.shortlist(probes, setup.goal.scoring, own)[0] for own in indexes]
                )
                retrieval = (time.perf_counter() - started) / PROBES
                hit, passed = float(listed.diagonal().mean()), float(listed.mean())
                modelled.append(retrieval + (hit * passed + 1 - hit) * size / 2 * one_pair)
                row |= {"hit_rate": hit, "penetration_rate": passed}
        exhaustive = exhaustive or whole
        row |= {"sizes": SIZES, "seconds": whole, "measured": _crossing(whole, exhaustive)}
        if modelled:
            row["modelled"] = _crossing(modelled, [size / 2 * one_pair for size in SIZES])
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
