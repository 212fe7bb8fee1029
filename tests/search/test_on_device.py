"""Whole searches on the CUDA backend: on the emulator, alone and under dask, and on a GPU."""

from contextlib import nullcontext
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import emulated, real_gpu
from helpers import part, people

import gpuiris
from gpuiris import backends
from gpuiris.search import runners

SHAPE = {"rows": 16, "columns": 128}
SETTINGS = {"threshold": 0.3, "max_shift": 4}


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, here, monkeypatch):
    """The backend that `cuda` gives, and a gallery with a few heavy masks. Its first segment is
    large enough to tune a screen on."""
    backend, attempt = emulated() if request.param == "emulated" else real_gpu(), backends.attempt
    monkeypatch.setattr(
        backends, "attempt", lambda name: backend if name == "cuda" else attempt(name)
    )
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 256)
    monkeypatch.setattr("gpuiris.search.tasks.BATCH_PROBES", 16)
    arrays = people(330, captures=2, **SHAPE)
    arrays["masks"][7::50] &= np.arange(128) < 40
    gpuiris.enroll("g", arrays)
    return backend


def results(folder, method, **where):
    options = {"bloom": {"selected": 2, "leaves": 4}}.get(method)
    if method == "first":
        method, options = "bloom", {"selected": 2, "leaves": 4, "first": 1, "vote": 1}
    settings = {"method": method, "options": options, **SETTINGS, **where}
    probes = part(people(330, captures=2, visit=1, **SHAPE), slice(40))
    probes["masks"][5] &= np.arange(128) < 40
    summaries = [
        gpuiris.dedup("g", folder, **settings).summary,
        gpuiris.identify("g", probes, output=f"{folder}/all.csv", **settings).summary,
        gpuiris.identify("g", probes, output=f"{folder}/top.csv", top=2, **settings).summary,
    ]
    tables = {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}
    assert len(tables["pairs.csv"]) > 5000 and len(tables["all.csv"]) > 2000
    return tables, [summary["workload"] for summary in summaries]


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom", "first"])
def test_the_tables_and_the_work_are_the_cpus(method, device):
    expected = results("cpu", method, backend="cpu")
    assert ("screened_pairs" in expected[1][0]) == (method == "cascade")
    # The device builds the index for itself. A real one also has time to calibrate and tune.
    for path in Path("g/index").glob(f"{method}-*" if device.device.name == "emulator" else "*.h5"):
        path.unlink()
    assert results("cuda", method, backend="cuda") == expected


def test_a_gallery_larger_than_the_device_under_dask(device):
    distributed = pytest.importorskip("distributed")
    expected = results("cpu", "cascade", backend="cpu")
    device.card.memory.resident_bytes = 30_000
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, processes=False, memory_limit=0, **options) as local:
        found = results("dask", "cascade", backend="cuda", scheduler=local.scheduler_address)
    assert found == expected and device.device.name in Path("dask/summary.json").read_text()


def test_a_long_search_takes_every_gpu_and_a_short_one_does_not(device, monkeypatch, caplog):
    pytest.importorskip("distributed")
    started = []

    def cluster(setup, workers):
        started.append(workers)
        return nullcontext(runners.LocalRunner("two workers"))

    monkeypatch.setattr(runners, "visible_gpus", lambda: ["0", "1"])
    monkeypatch.setattr("gpuiris.search.dask_runner.dask_runner", cluster)
    gpuiris.dedup("g", backend="cpu", **SETTINGS)
    probes = people(2, **SHAPE)
    short = gpuiris.identify("g", probes, **SETTINGS)
    monkeypatch.setattr(runners, "EVERY_GPU_FROM_SECONDS", 0)
    long = gpuiris.identify("g", probes, **SETTINGS)
    assert started == [2] and list(long.hits) == list(short.hits)
    assert long.summary["backend"] == "two workers" != short.summary["backend"]
    monkeypatch.setattr(
        "gpuiris.search.dask_runner.dask_runner", Mock(side_effect=OSError("no port"))
    )
    assert list(gpuiris.identify("g", probes, **SETTINGS).hits) == list(short.hits)
    assert "Only one GPU is used" in caplog.text


def test_the_limit_on_matches_is_that_of_the_batches_before_they_were_joined(device, monkeypatch):
    expected = list(gpuiris.dedup("g", backend="cpu", **SETTINGS).pairs)
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 20)
    assert list(gpuiris.dedup("g", backend="cuda", **SETTINGS).pairs) == expected
