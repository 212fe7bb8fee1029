"""On a machine with a GPU: the routes' rates, then every search through the command line.

Galleries are spliced from the IITD files in `--data`, or else from synthetic templates, and need
about 20 GB in `--scratch`. Results are saved as they come, and a part that fails or runs out of
time is recorded as such. `--check` runs the GPU tests and compute-sanitizer instead.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuiris
from bench.galleries import write_gallery
from bench.harness import RESULTS, Record, flags
from bench.recall import THRESHOLDS
from bench.sieve import SIZES as SIEVE_SIZES
from gpuiris.backends import choose
from gpuiris.backends.cuda import CudaBackend
from gpuiris.core.templates import Templates
from gpuiris.signals.distractors import splice

ROOT = Path(__file__).parents[1]
BENCHMARK_SECONDS, TEST_SECONDS, SANITIZER_SECONDS = 450, 240, 90
SELF_CHECK = "from gpuiris.backends import choose; choose('cuda')"
TESTS = ("tests/backends", "tests/search/test_on_device.py")
MILLION = 1 << 20
SMALL_CARD_BYTES = 2 << 30  # leaves less for blocks than the sketches of two million need

PEER_BUILD = "import cuda_iris_matcher; cuda_iris_matcher.get_ops()"
PEER = """
import sys, time, numpy as np, torch, cuda_iris_matcher as peer

DIMS = (16, 256, 2, 2)

def load(path):
    arrays = np.load(path)
    for name in ("codes", "masks"):
        bits = np.unpackbits(arrays[name], axis=-1).reshape(-1, 2, 2, 16, 256)
        bits = np.ascontiguousarray(bits.transpose(0, 3, 4, 1, 2))
        yield peer.pack_theta_major(torch.from_numpy(bits).cuda(), dims=DIMS).clone()

operands, seconds = [*load(sys.argv[1]), *load(sys.argv[2])], []
# Without labels it returns every pair. With these, each match is one of its false matches.
labels = [torch.full((len(operands[2 * i]),), i, dtype=torch.int32).cuda() for i in (0, 1)]
for _ in range(4):
    torch.cuda.synchronize()
    started = time.perf_counter()
    *_, count = peer.masked_hamming_ab_cuda(
        *operands, *labels, match_threshold=0.35, include_flags=peer.INCLUDE_FM, dims=DIMS
    )
    matches = int(count.item())
    seconds.append(time.perf_counter() - started)
print(min(seconds), matches)
"""


@dataclass
class Bench:
    """All sizes are multiplied by `scale`."""

    record: Record
    folder: Path
    data: Path | None
    peer: Path | None
    backend: str
    scale: float
    deadline: float

    def sources(self, name: str) -> Templates:
        if self.data:
            with np.load(self.data / f"iitd-{name}.npz") as real:
                return Templates.pack(real["codes"], real["masks"])
        rows, columns = (64, 256) if name == "open-iris" else (20, 512)
        count = min(2224, self.size(1 << 16))
        arrays = gpuiris.synth(count=count, captures=4, rows=rows, columns=columns, seed=len(name))
        return Templates(arrays["codes"], arrays["masks"], columns)

    def size(self, count: int) -> int:
        return max(16, round(count * self.scale))

    def gallery(self, name: str, count: int) -> Path:
        """Only one is on disk at a time."""
        path = self.folder / "galleries" / f"{name}-{count}"
        if not path.exists():
            shutil.rmtree(path.parent, ignore_errors=True)
            path.parent.mkdir()
            write_gallery(path, self.sources(name), self.size(count))
        return path

    def probes(self, name: str, count: int) -> Templates:
        """Up to an eighth are sources, which have mates; the others are impostors."""
        sources, size = self.sources(name), self.size(count)
        return Templates.join([sources[: size // 8], splice(sources, size, 1)])[:size]

    def run(self, line: list[Any], **environment: str) -> tuple[float, str]:
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, *map(str, line)],
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            env=os.environ | environment,
            timeout=max(1, self.deadline - started),
        )
        return time.monotonic() - started, done.stdout

    def dedup(
        self,
        name: str,
        count: int,
        threshold: float,
        memory_bytes: int = 0,
        method: str = "cascade",
    ) -> None:
        """`command_seconds` includes calibration, tuning, indexing and the tables."""
        gallery, output = self.gallery(name, count), self.folder / "run"
        options = flags(method=method, threshold=threshold, backend=self.backend, overwrite=True)
        limit = {"CUPY_GPU_MEMORY_LIMIT": str(memory_bytes)} if memory_bytes else {}
        seconds = self.run(["-m", "gpuiris", "dedup", gallery, "-o", output, *options], **limit)[0]
        summary = json.loads((output / "summary.json").read_text())
        self.add("dedup", name, summary, seconds, memory_bytes=memory_bytes or None)

    def identify(self, name: str, gallery: Path, probes: Templates, **settings: Any) -> None:
        """Through the API, the second time, when the gallery is resident."""
        held, arrays = gpuiris.Gallery(gallery), _arrays(probes)
        for _ in range(2):
            started = time.monotonic()
            result = gpuiris.identify(held, arrays, backend=self.backend, **settings)
        facts = {"top": settings.get("top"), "matches": int(result.hits.match.sum())}
        self.add("identify", name, result.summary, time.monotonic() - started, **facts)

    def add(
        self, task: str, name: str, summary: dict[str, Any], seconds: float, **facts: Any
    ) -> None:
        pairs = summary["workload"]["pairs"]
        sizes = SIEVE_SIZES if summary["method"] == "sieve" else ("bits", "queries", "wide_bits")
        self.record.add(
            task=task,
            set=name if self.data else f"synthetic {name}",
            method=summary["method"],
            threshold=summary["threshold"],
            pairs=pairs,
            pairs_per_second=pairs / summary["search_seconds"],
            command_seconds=seconds,
            estimated_miss_rate=summary["estimated_misses"]["rate"],
            sizes=[summary["method_settings"].get(key) for key in sizes],
            **facts,
        )


def _arrays(templates: Templates) -> dict[str, Any]:
    return {
        "codes": templates.codes,
        "masks": templates.masks,
        "columns": np.array(templates.columns),
    }


def cascade(bench: Bench) -> None:
    for threshold in (THRESHOLDS["lg"], 0.333, 0.322):
        bench.dedup("lg", 4 * MILLION, threshold)


def sieve(bench: Bench) -> None:
    """To set beside `cascade`'s row for the same gallery and threshold."""
    bench.dedup("lg", 4 * MILLION, 0.333, method="sieve")


def other_encoders(bench: Bench) -> None:
    bench.dedup("open-iris", MILLION, THRESHOLDS["open-iris"])
    bench.dedup("qsw", 2 * MILLION, THRESHOLDS["qsw"])


def small_memory(bench: Bench) -> None:
    bench.dedup("qsw", 2 * MILLION, THRESHOLDS["qsw"], SMALL_CARD_BYTES)


def methods(bench: Bench) -> None:
    gallery, threshold = bench.gallery("lg", MILLION), THRESHOLDS["lg"]
    for method, count, top in (
        ("exhaustive", 8192, None),
        ("exhaustive", 2048, 10),
        ("cascade", 1 << 17, None),
        ("cascade", 8192, 10),
        ("bloom", 1 << 15, None),
    ):
        probes = bench.probes("lg", count)
        bench.identify("lg", gallery, probes, method=method, top=top, threshold=threshold)
    held, probe = gpuiris.Gallery(gallery), _arrays(probes[:1])
    for method in ("exhaustive", "cascade", "bloom"):
        search = partial(
            gpuiris.identify, held, probe, method=method, threshold=threshold, backend=bench.backend
        )
        seconds = statistics.median(timeit.repeat(search, number=1, repeat=12)[1:])
        bench.record.add(task="one probe", method=method, templates=len(held), seconds=seconds)


def peer(bench: Bench) -> None:
    """philsippl/cuda-iris-matcher's own case: 64 x 256, shifts of 15, a raw threshold of 0.35."""
    gallery, probes = bench.gallery("open-iris", 1 << 16), bench.probes("open-iris", 8192)
    bench.identify("open-iris", gallery, probes, score="raw", max_shift=15, threshold=0.35)
    if bench.peer:
        held = gpuiris.Gallery(gallery)
        files = bench.folder / "probes.npz", bench.folder / "gallery.npz"
        for file, templates in zip(
            files, (probes, held.templates(np.arange(held.end))), strict=True
        ):
            np.savez(file, **_arrays(templates))
        printed = bench.run(["-c", PEER, *files], PYTHONPATH=str(bench.peer / "src"))[1]
        seconds, matches = printed.split()[-2:]
        rate = len(probes) * held.end / float(seconds)
        bench.record.add(task="peer", pairs_per_second=rate, matches=int(matches))


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part for part in (cascade, sieve, methods, other_encoders, small_memory, peer)
}


def _passes(line: list[str], seconds: int) -> bool | None:
    """None if it ran out of time."""
    environment = os.environ | {"GPUIRIS_NEED_GPU": "1"}
    try:
        return subprocess.run(line, cwd=ROOT, env=environment, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        return None


def check(record: Record) -> bool:
    stages = {"tests": ([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *TESTS], TEST_SECONDS)}
    for tool in ("memcheck", "racecheck") if shutil.which("compute-sanitizer") else ():
        line = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        stages[tool] = [*line, sys.executable, "-c", SELF_CHECK], SANITIZER_SECONDS
    outcomes = {name: _passes(*stage) for name, stage in stages.items()}
    record.add(task="checks", **outcomes)
    return all(outcomes.values())


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--data", type=Path, default=os.environ.get("GPUIRIS_DATA"))
    parser.add_argument("--peer", type=Path, help="a checkout of philsippl/cuda-iris-matcher")
    parser.add_argument("--scratch", type=Path, help="by default, the system's temporary folder")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--seconds", type=float, default=BENCHMARK_SECONDS, help="in all")
    parser.add_argument("--backend", default="cuda")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--output", type=Path, default=RESULTS / "gpu.json")
    arguments = parser.parse_args()
    deadline = started + arguments.seconds
    try:
        backend = choose(arguments.backend)[0]
    except gpuiris.GpuirisError as error:
        sys.exit(str(error))
    record, failed = Record(arguments.output), False
    if isinstance(backend, CudaBackend):
        record.add(task="routes", **backend.card.routes.outcomes)
    if arguments.check:
        sys.exit(0 if check(record) else "A check failed or ran out of time.")
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder, ExitStack() as stack:
        if arguments.peer:  # its extension compiles for a minute, while the first gallery is made
            environment = os.environ | {"PYTHONPATH": str(arguments.peer / "src")}
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", PEER_BUILD], env=environment)
            )
        options = (arguments.data, arguments.peer, arguments.backend, arguments.scale)
        bench = Bench(record, Path(folder), *options, deadline)
        for name in arguments.parts:
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("no time was left")
                PARTS[name](bench)
            except Exception as error:  # the other parts are still worth the card's time
                record.add(task=name, failed=f"{type(error).__name__}: {error}")
                failed = True
    sys.exit("A part failed or ran out of time." if failed else 0)


if __name__ == "__main__":
    main()
