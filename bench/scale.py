"""Time and memory of whole commands on synthetic galleries."""

import argparse
import base64
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record, command
from gpuiris.core.templates import Templates

SEED = 77


def _run(record: Record, task: str, *arguments: Any, **facts: Any) -> None:
    record.add(task=task, **facts, **asdict(command(*arguments)))


def _gallery(name: str, count: int) -> None:
    command("synth", f"{name}.npz", "--count", count, "--seed", SEED)
    command("enroll", name, f"{name}.npz")


def _probes(count: int) -> str:
    command("synth", f"p{count}.npz", "--count", count, "--seed", SEED, "--visit", 1, "--overwrite")
    return f"p{count}.npz"


def dedup(record: Record) -> None:
    """From a cold gallery: calibration, tuning and indexing are all in the time."""
    for count in (75_000, 150_000, 300_000):
        _gallery(f"g{count}", count)
        timing = command("dedup", f"g{count}", "-o", f"r{count}", "--method", "cascade")
        with np.load(f"g{count}.npz") as labels:
            planted = {
                pair
                for pair in zip(labels["people"], labels["subjects"], strict=True)
                if len(set(pair)) == 2
            }
        lines = Path(f"r{count}/duplicates.csv").read_text().splitlines()[1:]
        found = {tuple(line.split(",")[:2]) for line in lines}
        summary = json.loads(Path(f"r{count}/summary.json").read_text())
        record.add(
            task="dedup",
            templates=count,
            **asdict(timing),
            search_seconds=summary["search_seconds"],
            planted=len(planted),
            found=len(found & planted),
            false=len(found - planted),
            expected_false=summary["expected_false_pairs"],
        )


def workers(record: Record) -> None:
    _gallery("g", 40_000)
    command("identify", "g", _probes(16), "-o", "h.csv")
    one_core = os.environ | {"NUMBA_NUM_THREADS": "1"}
    for name, options, environment in (
        ("one single-core worker", ["--workers", 1], one_core),
        ("two single-core workers", ["--workers", 2], os.environ | {"NUMBA_NUM_THREADS": "2"}),
        ("two threads in process", [], os.environ | {"NUMBA_NUM_THREADS": "2"}),
    ):
        timing = command("dedup", "g", "-o", name, *options, environment=environment)
        searching = json.loads(Path(name, "summary.json").read_text())["search_seconds"]
        facts = asdict(timing) | {"search_seconds": searching}
        record.add(task="exhaustive dedup", templates=40_000, on=name, **facts)


def formats(record: Record) -> None:
    """Enrolment of open-iris's records as JSON Lines."""
    arrays = gpuiris.synth(count=10_000, rows=64, columns=256, seed=SEED)
    templates = Templates(arrays["codes"], arrays["masks"], 256)
    bits = (planes.reshape(-1, 4, 16, 256).transpose(0, 2, 3, 1) for planes in templates.unpack())
    texts = (
        [base64.b64encode(np.packbits(one).data).decode() for one in planes] for planes in bits
    )
    lines = [
        json.dumps({"iris_codes": code, "mask_codes": mask})
        for code, mask in zip(*texts, strict=True)
    ]
    Path("t.jsonl").write_text("\n".join(lines * 10))
    _run(record, "enroll JSON Lines", "enroll", "g", "t.jsonl", templates=10 * len(lines))


PARTS: dict[str, Callable[[Record], None]] = {
    part.__name__: part for part in (dedup, workers, formats)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for results")
    arguments = parser.parse_args()
    for part in arguments.parts:
        record = Record(arguments.output.absolute() / f"{part}.json")
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            PARTS[part](record)


if __name__ == "__main__":
    main()
