"""Timing, memory and the record of results."""

import argparse
import json
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gpuiris
from gpuiris.core.threads import usable_cores

RESULTS = Path(__file__).with_name("results")


@dataclass(frozen=True)
class Timing:
    """`cpu_seconds` is the time of all the command's threads, which a busy machine changes far
    less than it does `seconds`. `private_gb` is the peak of its processes, without mapped files."""

    seconds: float
    cpu_seconds: float
    private_gb: float


def _private_bytes(process: Any) -> int:
    import psutil

    try:
        memories = [member.memory_info() for member in (process, *process.children(recursive=True))]
    except psutil.NoSuchProcess:
        return 0
    return sum(memory.rss - memory.shared for memory in memories)


def _cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cpu_seconds(action: Callable[[], object]) -> float:
    """Of all this process's threads."""
    started = time.process_time()
    action()
    return time.process_time() - started


def flags(options: dict[str, float] | None = None, **keywords: Any) -> list[str]:
    """A verb's keywords as its command's options."""
    return [f"--set={name}={value}" for name, value in (options or {}).items()] + [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in keywords.items()
    ]


def command(*arguments: Any, environment: dict[str, str] | None = None) -> Timing:
    """Run `gpuiris` as a user would, start-up included."""
    import psutil

    line = [sys.executable, "-m", "gpuiris", *map(str, arguments)]
    started, used_before, peak = time.perf_counter(), _cpu_seconds_of_children(), 0
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, env=environment)
    while True:
        # Looking at the memory 50 times a second would take 4% of two cores from a long run.
        interval = min(1, max(0.02, (time.perf_counter() - started) / 500))
        try:
            status = process.wait(interval)
            break
        except psutil.TimeoutExpired:
            peak = max(peak, _private_bytes(process))
    if status:
        raise subprocess.CalledProcessError(status, line)
    seconds, used = time.perf_counter() - started, _cpu_seconds_of_children() - used_before
    return Timing(round(seconds, 2), round(used, 2), round(peak / 1e9, 2))


def real_data(description: str | None, results: str) -> tuple["Record", list[Path]]:
    """From the command line: the record, and the real files."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="labelled .npz files")
    parser.add_argument("--output", type=Path, default=RESULTS / results)
    arguments = parser.parse_args()
    return Record(arguments.output), arguments.real


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return {
        "processor": f"{facts.get('model name')}, family {facts.get('cpu family')}",
        "threads": usable_cores(),
        "backends": {name: detail for name, (works, detail) in gpuiris.doctor().items() if works},
        "python": platform.python_version(),
        **{package: version(package) for package in ("numpy", "numba")},
    }


class Record:
    """Rows of raw results, printed and saved as they come, after those that are `kept`."""

    def __init__(self, path: Path, kept: Sequence[dict[str, Any]] = ()) -> None:
        self._path, self._machine = path, machine()
        self._rows = list(kept)

    def add(self, **row: Any) -> None:
        rounded = {k: float(f"{v:.6g}") if isinstance(v, float) else v for k, v in row.items()}
        self._rows.append(rounded)
        print(rounded, flush=True)
        rows = ",\n  ".join(map(json.dumps, self._rows))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.write_text(
            f'{{"machine": {json.dumps(self._machine)},\n "rows": [\n  {rows}\n]}}\n'
        )
