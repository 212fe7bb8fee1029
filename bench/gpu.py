"""On a machine with a GPU: its tests, compute-sanitizer and the benchmark, in under eight minutes.

Needs neither dask nor real data. Each stage has a time limit, and results are saved as they come.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gpuiris
from bench.harness import RESULTS, Record
from gpuiris.backends import choose

ROOT = Path(__file__).parents[1]
TEST_SECONDS, SANITIZER_SECONDS, BENCHMARK_SECONDS = 170, 40, 170
SELF_CHECK = "from gpuiris.backends import choose; choose('cuda')"


def _passes(line: list[str], seconds: int) -> bool | None:
    """None if it ran out of time."""
    environment = os.environ | {"GPUIRIS_NEED_GPU": "1"}
    try:
        return subprocess.run(line, cwd=ROOT, env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        return None


def check(record: Record) -> bool:
    files = ["tests/test_backends.py", "tests/test_cuda.py"]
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
        print(choose(arguments.backend)[1])
    except gpuiris.GpuirisError as error:
        sys.exit(str(error))
    record = Record(arguments.output)
    passed = arguments.backend != "cuda" or check(record)
    benchmark(record, arguments.backend, arguments.templates, arguments.probes)
    sys.exit(0 if passed else "A check failed or ran out of time.")


if __name__ == "__main__":
    main()
