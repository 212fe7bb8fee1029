"""On a machine with a GPU: tuning, tests, compute-sanitizer and a benchmark.

Needs neither dask nor real data. Each stage has a time limit, and results are saved as they come.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.harness import RESULTS, Record
from gpuiris.backends import attempt, choose
from gpuiris.backends.cuda import FULL, CudaBackend, selfcheck
from gpuiris.backends.cuda.launch import Device
from gpuiris.backends.cuda.tiles import MEASURED, Tile, remember
from gpuiris.backends.protocol import LEVELS, Patterns
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array, Geometry, Templates

ROOT = Path(__file__).parents[1]
TUNING_SECONDS, TEST_SECONDS, SANITIZER_SECONDS, BENCHMARK_SECONDS = 80, 150, 40, 110
SELF_CHECK = "from gpuiris.backends import choose; choose('cuda')"


def _passes(line: list[str], seconds: int) -> bool | None:
    """None if it ran out of time."""
    environment = os.environ | {"GPUIRIS_NEED_GPU": "1"}
    try:
        return subprocess.run(line, cwd=ROOT, env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        return None


def _median_seconds(call: Callable[[], Any]) -> float:
    """After a call that compiles and uploads. Each call ends by waiting for the device."""
    return statistics.median(timeit.repeat(call, number=1, repeat=6)[1:])


def tune(record: Record, device: Device, rows: int = 1 << 16, probes: int = 2048) -> Tile:
    """Check and time each tile that the card can run, and make the best one its usual tile."""
    deadline, random = time.monotonic() + TUNING_SECONDS, np.random.default_rng(0)
    scoring, groups = Scoring(Geometry(20, 512)), 7

    def noise(*shape: int) -> Array:
        return random.integers(0, 256, shape, np.uint8)

    # No pair of these passes, so the time is the filters' own.
    own, gallery = (
        Templates(noise(n, 20, 64), np.full((n, 20, 64), 0xFF, np.uint8), 512)
        for n in (probes, rows)
    )
    scan = (own, gallery, slice(0, rows), scoring, np.full(probes, scoring.min_key(0.05)))
    patterns = Patterns(*noise(3, groups * probes, 512))
    cuts = np.zeros((2, groups * probes, LEVELS), np.int32)
    screen = (patterns, noise(rows, 512), noise(rows) % LEVELS, cuts)
    costs: dict[Tile, float] = {}
    for tile in device.tiles:
        if time.monotonic() > deadline:
            break
        backend = CudaBackend(Device(device.cupy, tile))
        if fault := selfcheck.first_fault(backend):
            record.add(task="tile", tile=tile._asdict(), fault=fault)
            continue
        seconds = {
            "full": _median_seconds(partial(backend.scan, *scan, FULL)),
            "bound": _median_seconds(partial(backend.scan, *scan, 3)),
            "screen": _median_seconds(partial(backend.screen, *screen)),
        }
        costs[tile] = statistics.geometric_mean(seconds.values())
        rates = {f"{name}_pairs_per_second": rows * probes / s for name, s in seconds.items()}
        record.add(task="tile", tile=tile._asdict(), fault=None, cost=costs[tile], **rates)
    best = min(costs, key=costs.__getitem__)
    remember(device.name, best)
    return best


def check(record: Record) -> bool:
    files = ["tests/backends"]
    stages = {"tests": ([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], TEST_SECONDS)}
    for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
        line = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        stages[tool] = [*line, sys.executable, "-c", SELF_CHECK], SANITIZER_SECONDS
    outcomes = {name: _passes(*stage) for name, stage in stages.items()}
    record.add(task="checks", **outcomes)
    return all(outcomes.values())


def benchmark(record: Record, backend: str, templates: int, probes: int) -> None:
    deadline = time.monotonic() + BENCHMARK_SECONDS
    arrays = gpuiris.synth(count=probes, visit=1, seed=5, duplicates=0)
    with tempfile.TemporaryDirectory() as folder:
        gpuiris.enroll(folder, gpuiris.synth(count=templates, seed=5, duplicates=0))
        gallery, true = gpuiris.Gallery(folder), 0
        runs: list[dict[str, Any]] = [
            {"method": name} for name in ("exhaustive", "cascade", "bloom")
        ]
        for settings in [*runs, *(run | {"top": 10} for run in runs)]:
            if time.monotonic() > deadline:
                break
            # The first search indexes, compiles and fills the device's memory.
            first, again = (
                gpuiris.identify(gallery, arrays, backend=backend, **settings) for _ in range(2)
            )
            summary, matches = again.summary, int(again.hits.match.sum())
            true = true or matches
            record.add(
                **settings,
                templates=templates,
                probes=probes,
                pairs_per_second=templates * probes / summary["search_seconds"],
                seconds=summary["seconds"],
                first_seconds=first.summary["seconds"],
                recall=matches / true,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--templates", type=int, default=1 << 19)
    parser.add_argument("--probes", type=int, default=4096)
    parser.add_argument("--backend", default="cuda", help="another one skips the checks")
    parser.add_argument("--output", type=Path, default=RESULTS / "gpu.json")
    arguments = parser.parse_args()
    try:
        backend, note = choose(arguments.backend)
    except gpuiris.GpuirisError as error:
        sys.exit(str(error))
    record = Record(arguments.output)
    print(note)
    if isinstance(backend, CudaBackend):
        print(f"Wrote {tune(record, backend.device)} to {MEASURED}.")
        attempt.cache_clear()
    passed = arguments.backend != "cuda" or check(record)
    benchmark(record, arguments.backend, arguments.templates, arguments.probes)
    sys.exit(0 if passed else "A check failed or ran out of time.")


if __name__ == "__main__":
    main()
