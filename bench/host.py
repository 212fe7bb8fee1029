"""The host's share of a search on a GPU, measured without one.

The real `cuda` backend drives a stand-in device whose kernels do nothing. The gallery is one
synthetic segment, repeated. Times are processor time over all threads, so they are the same on any
number of cores, and they leave out calibration, tuning and indexing.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import gpuiris
from bench.standin import StandIn
from gpuiris.backends.cuda import CudaBackend
from gpuiris.backends.cuda.device import Device
from gpuiris.core.templates import Templates
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Workload
from gpuiris.methods.sieve.basis import SpectrumIndex
from gpuiris.search.batching import MAX_JOINED_PROBES
from gpuiris.search.indexing import build_indexes, index_paths
from gpuiris.search.probe_files import FiledProbes
from gpuiris.search.runners import LocalRunner, Runner, find_hits, find_pairs
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ranges_of_probes, ranges_of_records
from gpuiris.signals.distractors import splice

THRESHOLD = 0.3547
SIEVE_THRESHOLD, SIEVE_SCALE = 0.333, 7.5  # the sieve is for a larger gallery: 30 million
HEAVY_SHARE = 8e-4  # of the masks, as among the IITD templates
SOURCES = 2048
WORKERS = 8  # in the case of an identification
BUDGET = {
    "host_seconds_per_1e12_pairs": 1.0,
    "waits_per_1e12_pairs": 20,
    "uploaded_over_needed": 1.5,
}


def _segment(folder: Path, rows: int) -> Gallery:
    arrays = gpuiris.synth(count=SOURCES, duplicates=0, seed=5)
    templates = splice(Templates(arrays["codes"], arrays["masks"], int(arrays["columns"])), rows, 0)
    templates.masks[:: round(1 / HEAVY_SHARE), :, 14:] = 0
    with patch("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", rows):
        gpuiris.enroll(
            folder,
            {
                "codes": templates.codes,
                "masks": templates.masks,
                "columns": np.array(templates.columns),
            },
        )
    return Gallery(folder)


def _repeated(segment: Gallery, count: int) -> Gallery:
    entries = segment.manifest.segments * max(1, round(count / segment.end))
    return Gallery(segment.path, replace(segment.manifest, segments=entries))


@contextmanager
def _on_stand_in(setup: Setup, workers: int = 0) -> Iterator[Runner]:
    """In this process, or on so many dask `workers`, which share the one stand-in. Kernels that do
    nothing would fail their checks, so those are skipped."""
    with ExitStack() as stack:
        stack.enter_context(patch("gpuiris.backends.cuda.route_checks.is_right", lambda *_: True))
        if not workers:
            yield LocalRunner("")
            return
        from distributed import Client, LocalCluster

        from gpuiris.search.dask_runner import DaskRunner

        # The workers are threads of this process, so their time and the scheduler's are counted.
        stack.enter_context(patch("gpuiris.search.worker.choose", lambda _: (setup.backend, "")))
        stack.enter_context(patch("gpuiris.search.worker._snapshot", lambda _: setup.gallery))
        options: dict[str, Any] = {"host": "127.0.0.1", "protocol": "tcp", "memory_limit": 0}
        options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
        cluster = LocalCluster(n_workers=workers, threads_per_worker=1, processes=False, **options)
        client = Client(stack.enter_context(cluster), set_as_default=False)
        yield DaskRunner(stack.enter_context(client), setup, local=True)


def measure(
    tuned: Setup, count: int, memory_share: float | None = None, workers: int = 0
) -> dict[str, float]:
    """With a `memory_share`, only that share of the index can be resident, and no templates."""
    cupy, gallery = StandIn(), _repeated(tuned.gallery, count)
    backend = CudaBackend(Device(cupy), {})
    setup = replace(tuned, gallery=gallery, backend=backend)
    if memory_share:
        backend.card.memory.resident_bytes = int(memory_share * _index_bytes(setup))
    with _on_stand_in(setup, workers) as runner:
        started = time.process_time()
        find_pairs(setup, runner)
        seconds = time.process_time() - started - cupy.stand_in_seconds
    return _figures(setup, cupy, seconds, gallery.end * (gallery.end - 1) // 2)


def measure_identify(tuned: Setup, count: int, probe_count: int, filed: bool) -> dict[str, float]:
    """Probes that are not in the gallery, which the driver must get to its workers. They are
    `filed`, as those of `identify` and `admit` are, or else in memory."""
    cupy, gallery = StandIn(), _repeated(tuned.gallery, count)
    setup = replace(tuned, gallery=gallery, backend=CudaBackend(Device(cupy), {}))
    probes = gallery.templates(np.arange(probe_count) % tuned.gallery.end)
    if filed:
        probes = FiledProbes.write([probes], gallery.geometry)
    with _on_stand_in(setup, WORKERS) as runner:
        batches = ranges_of_probes(gallery, probes)
        driver_started = _driver_seconds(runner)
        started = time.process_time() - cupy.stand_in_seconds
        for _ in runner.run(setup, batches, lambda pairs: None):
            pass
        seconds = time.process_time() - cupy.stand_in_seconds - started
        driver_seconds = _driver_seconds(runner) - driver_started
    figures = _figures(setup, cupy, seconds, probe_count * gallery.end, probe_count)
    return figures | {"driver_microseconds_per_probe": round(1e6 * driver_seconds / probe_count, 2)}


def measure_sieve(segment: Gallery, count: int) -> dict[str, float]:
    """A whole de-duplication of `count` records, with the sizes that it gets."""
    settings = gpuiris.Settings(method="sieve", threshold=SIEVE_THRESHOLD, backend="cpu")
    tuned = Setup.make(segment, settings).for_search(Workload(count, count, enrolled=True))
    build_indexes(segment, tuned.method, tuned.backend)
    cupy, gallery = StandIn(), _repeated(segment, count)
    gallery.derived("basis", lambda: SpectrumIndex.of(segment))  # that of the stored index
    setup = replace(tuned, gallery=gallery, backend=CudaBackend(Device(cupy), {}))
    with _on_stand_in(setup) as runner:
        started = time.process_time()
        for _ in runner.run(setup, ranges_of_records(gallery), lambda pairs: None):
            pass
        seconds = time.process_time() - started - cupy.stand_in_seconds
    return {
        "templates": gallery.end,
        "host_seconds": round(seconds, 1),
        "waits": cupy.waits,
        "launches": cupy.launches,
        "uploaded_gb": round(cupy.uploaded_bytes / 1e9, 1),
    }


def _driver_seconds(runner: Any) -> float:
    """The processor time that more workers cannot share: this thread's and the scheduler's."""
    on_scheduler: float = runner.client.run_on_scheduler(lambda: time.thread_time())
    return time.thread_time() + on_scheduler


def _index_bytes(setup: Setup) -> int:
    return sum(path.stat().st_size for path in index_paths(setup.gallery, setup.method))


def _figures(
    setup: Setup, cupy: StandIn, seconds: float, pairs: int, probe_count: int = 0
) -> dict[str, float]:
    gallery, trillions = setup.gallery, pairs / 1e12
    needed = _index_bytes(setup) + 2 * (gallery.end + probe_count) * gallery.geometry.code_bytes
    return {
        "host_seconds_per_1e12_pairs": round(seconds / trillions, 3),
        "waits_per_1e12_pairs": round(cupy.waits / trillions, 1),
        "uploaded_over_needed": round(cupy.uploaded_bytes / needed, 3),
        "launches_per_1e12_pairs": round(cupy.launches / trillions),
    }


def one_probe(tuned: Setup, count: int) -> dict[str, float]:
    """The host's part of a search for one probe, in a gallery that is resident."""
    cupy, gallery = StandIn(), _repeated(tuned.gallery, count)
    setup = replace(tuned, gallery=gallery, backend=CudaBackend(Device(cupy), {}))
    probe, seconds = gallery.templates(np.array([1])), []
    with _on_stand_in(setup) as runner:
        for _ in range(21):
            waits, started = cupy.waits, time.process_time() - cupy.stand_in_seconds
            find_hits(setup, probe, runner)
            seconds.append(time.process_time() - cupy.stand_in_seconds - started)
    return {
        "host_milliseconds": round(1e3 * statistics.median(seconds), 2),
        "waits": cupy.waits - waits,
    }


def report(count: int, segment_rows: int = 1 << 16) -> dict[str, Any]:
    """The cascade's figures, and under their names those of the other cases."""
    with tempfile.TemporaryDirectory() as folder:
        segment, setups = _segment(Path(folder, "gallery"), segment_rows), {}
        for method in ("cascade", "exhaustive", "bloom"):
            settings = gpuiris.Settings(method=method, threshold=THRESHOLD, backend="cpu")
            setups[method] = setup = Setup.make(segment, settings)
            build_indexes(segment, setup.method, setup.backend)
        cascade, probe_count = setups["cascade"], min(count, 2 * WORKERS * MAX_JOINED_PROBES)
        on_dask: dict[str, Callable[[], dict[str, float]]] = {
            "dask": lambda: measure(cascade, count, workers=1),
            "dask_identify": lambda: measure_identify(cascade, count, probe_count, filed=True),
            "dask_probes_in_memory": lambda: measure_identify(
                cascade, count, probe_count, filed=False
            ),
        }
        return {
            "templates": _repeated(segment, count).end,
            **measure(cascade, count),
            "quarter_memory": measure(cascade, count, memory_share=0.25),
            **{
                name: case() if find_spec("distributed") else None for name, case in on_dask.items()
            },
            "exhaustive": measure(setups["exhaustive"], count),
            "bloom": measure(setups["bloom"], count),
            "sieve": measure_sieve(segment, round(SIEVE_SCALE * count)),
            "one_probe": {name: one_probe(setup, count // 4) for name, setup in setups.items()},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--templates", type=int, default=4_000_000)
    arguments = parser.parse_args()
    figures = report(arguments.templates)
    if arguments.json:
        print(json.dumps(figures, indent=1))
        return
    for name, value in figures.items():
        print(f"{name}: {value}" + (f" (at most {BUDGET[name]})" if name in BUDGET else ""))


if __name__ == "__main__":
    main()
