"""Canaries, on a sound backend and on one that drops results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import part, people

import gpuiris
from gpuiris.backends.cpu import CpuBackend
from gpuiris.backends.host import HostBatch
from gpuiris.search import canaries, recall
from gpuiris.search.canaries import CanaryCount, MissedCanariesError
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.runners import LocalRunner
from gpuiris.search.setup import Setup

SHAPE = {"rows": 16, "columns": 256}
SETTINGS = {"threshold": 0.3, "max_shift": 4, "backend": "cpu"}
CASCADE = {"method": "cascade", "options": {"bits": 768}}

pytestmark = pytest.mark.usefixtures("small_calibration")


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    path = tmp_path_factory.mktemp("canaries") / "g"
    gpuiris.enroll(path, people(800, **SHAPE))
    return path


@pytest.fixture(scope="module")
def probes():
    return people(400, visit=1, **SHAPE)


def drop_results(monkeypatch, kept=lambda hits: np.zeros(len(hits), bool)):
    """Searches lose hits, while the primitives that calibrate and tune stay right."""
    prepare = CpuBackend.prepare

    def dropping(search):
        def queue(*arguments):
            found = search(*arguments)()
            return lambda: found._replace(hits=found.hits[kept(found.hits)])

        return queue

    def faulty(backend, request) -> HostBatch:
        batch = prepare(backend, request)
        for name in ("scan", "screen", "search_forests"):
            setattr(batch, name, dropping(getattr(batch, name)))
        return batch

    monkeypatch.setattr(CpuBackend, "prepare", faulty)


def test_canaries_take_half_a_percent_of_the_pairs_from_a_hundred_probes_on(gallery, probes, here):
    planted = [
        gpuiris.identify(gallery, part(probes, slice(count)), **SETTINGS).summary["canaries"]
        for count in (99, 100, 400)
    ]
    assert planted == [{"planted": count, "missed": 0} for count in (0, 1, 2)]
    gpuiris.dedup(gallery, "run", **SETTINGS, **CASCADE)
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["canaries"] == {"planted": 1, "missed": 0}
    assert summary["workload"]["pairs"] == 800 * 799 // 2


@pytest.mark.parametrize("method", [{"method": "exhaustive"}, CASCADE], ids=lambda m: m["method"])
def test_a_backend_that_drops_results_stops_every_verb(method, gallery, probes, here, monkeypatch):
    shutil.copytree(gallery, "g")
    drop_results(monkeypatch)
    reason = "scores every pair" if method["method"] == "exhaustive" else r"tuned to miss 0\.1%"
    with pytest.raises(MissedCanariesError, match=reason):
        gpuiris.dedup("g", "run", **SETTINGS, **method)
    with pytest.raises(MissedCanariesError, match=reason):
        gpuiris.identify("g", probes, output="hits.csv", top=2, **SETTINGS, **method)
    applicants = probes | {name: np.char.add("new", probes[name]) for name in ("ids", "subjects")}
    with pytest.raises(MissedCanariesError, match=reason):
        gpuiris.admit("g", applicants, output="night", **SETTINGS, **method)
    assert not Path("run/summary.json").exists() and not Path("hits.csv").exists()
    assert len(gpuiris.Gallery("g")) == 800


def test_an_index_is_stopped_for_far_more_misses_and_not_for_bad_luck(gallery, monkeypatch):
    setup = Setup.make(gpuiris.Gallery(gallery), gpuiris.Settings(**SETTINGS, **CASCADE))
    judged = canaries.judge_canaries(setup, LocalRunner("cpu"), CanaryCount(1, 1), 0)
    assert judged.planted == 1 + canaries.MORE_CANARIES and judged.missed <= 3
    usual = CanaryCount(2000, 3)
    assert canaries.judge_canaries(setup, LocalRunner("cpu"), usual, 0) == usual
    drop_results(monkeypatch, lambda hits: hits.gallery % 8 > 0)
    with pytest.raises(MissedCanariesError, match="of 257 canaries"):
        canaries.judge_canaries(setup, LocalRunner("cpu"), CanaryCount(1, 1), 0)


def test_bloom_only_reports_and_enough_canaries_are_the_estimate(gallery, probes, monkeypatch):
    monkeypatch.setattr(recall, "ENOUGH_CANARIES", 2)
    drop_results(monkeypatch)
    summary = gpuiris.identify(gallery, probes, method="bloom", **SETTINGS).summary
    assert summary["canaries"] == {"planted": 2, "missed": 2}
    assert (summary["estimated_misses"]["mates"], summary["estimated_misses"]["rate"]) == (2, 1)


def test_a_resumed_run_is_checked_again(gallery, here, monkeypatch):
    add = Checkpoint.add

    def add_and_stop(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("gpuiris.search.tasks.BATCH_PROBES", 64)
    monkeypatch.setattr(Checkpoint, "add", add_and_stop)
    with pytest.raises(KeyboardInterrupt):
        gpuiris.dedup(gallery, "run", **SETTINGS)
    drop_results(monkeypatch)
    with pytest.raises(MissedCanariesError):
        gpuiris.dedup(gallery, "run", resume=True, backend="cpu")


def test_neither_copies_in_the_top_ranks_nor_removed_records_count_as_misses(here):
    gpuiris.enroll("g", part(people(40, **SHAPE), np.arange(120) % 40) | {"ids": np.arange(120)})
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(**SETTINGS), top=1)
    planted, runner = canaries.plant_canaries(setup, 30, 0), LocalRunner("cpu")
    assert planted.originals.max() >= 40
    assert canaries.search_canaries(setup, runner, planted) == CanaryCount(30, 0)
    gpuiris.remove("g", [str(number) for number in range(120) if number % 40 < 20])
    left = int((planted.originals % 40 >= 20).sum())
    assert canaries.search_canaries(setup.latest(), runner, planted) == CanaryCount(left, 0)
