"""dask, with real schedulers and workers on loopback."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import ROOT, need
from helpers import as_dict, cli, hurried, part, parts_saved, people, tables, wait_for

import gpuiris
from gpuiris import methods
from gpuiris.core.errors import ClusterError
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import Outcome, ProbeRange, search_segments

distributed = pytest.importorskip("distributed")

from gpuiris.search import dask_runner as cluster  # noqa: E402

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
METHODS = ["exhaustive", "cascade", "bloom"]


@pytest.fixture
def gallery(here, monkeypatch):
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 1024)
    gpuiris.enroll("g", people(8300, duplicates=0.1))
    return part(people(8300, visit=1), slice(None, None, 7))


@contextmanager
def started(*arguments, **options):
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK, "--scheduler-file", "dask.json"]
    process = psutil.Popen(command, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def own_cluster(workers, **options):
    with ExitStack() as stack:
        scheduler = stack.enter_context(started("scheduler", "--port", "0"))
        wait_for(
            lambda: Path("dask.json").exists() and Path("dask.json").read_text().endswith("}"),
            scheduler,
        )
        address = json.loads(Path("dask.json").read_text())["address"]
        arguments = ("worker", "--no-nanny", "--nthreads", "2")
        processes = [stack.enter_context(started(*arguments, **options)) for _ in range(workers)]
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(workers, timeout=120)
        yield address, processes, client


def outputs(name, probes, method, **where):
    settings = {"method": method, "threshold": 0.3, **where}
    gpuiris.dedup("g", name, **settings)
    gpuiris.identify("g", probes, output=f"{name}/top.csv", top=3, **settings)
    gpuiris.identify("g", probes, output=f"{name}/all.csv", **settings)
    return {path.name: path.read_bytes() for path in Path(name).glob("*.csv")}


@pytest.mark.parametrize("method", METHODS)
def test_tables_are_the_same_wherever_they_are_computed(method, gallery):
    local = outputs("workers", gallery, method, workers=2)
    with own_cluster(3) as (address, _, _):
        remote = outputs("scheduler", gallery, method, scheduler=address)
    expected = outputs("in-process", gallery, method)
    assert len(expected) == 9 and len(expected["pairs.csv"]) > 20_000
    assert local == expected and remote == expected


def test_a_killed_worker_costs_nothing_and_the_scheduler_holds_few_tasks(gallery):
    gpuiris.dedup("g", "whole")
    with own_cluster(2) as (address, workers, client):
        driver, held = hurried("dedup", "g", "-o", "run", "--scheduler", address), []

        def saved(count):
            held.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            return parts_saved("run/checkpoint") >= count

        wait_for(lambda: saved(3), driver)
        workers[0].kill()
        wait_for(lambda: saved(9))
        assert driver.wait(120) == 0, driver.stderr.read()
    assert tables("run") == tables("whole") and 0 < max(held) <= 3 * cluster.TASKS_PER_WORKER


@pytest.mark.parametrize("victim", ["worker", "driver"])
def test_a_local_cluster_survives_a_kill(victim, gallery):
    gpuiris.dedup("g", "whole")
    driver = hurried("dedup", "g", "-o", "run", "--workers", 2)
    wait_for(lambda: parts_saved("run/checkpoint") >= 2, driver)
    workers = [
        p for p in psutil.Process(driver.pid).children() if "spawn_main" in " ".join(p.cmdline())
    ]
    (workers[0] if victim == "worker" else driver).kill()
    assert (driver.wait(120) == 0) == (victim == "worker")
    wait_for(
        lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in workers)
    )
    if victim == "driver":
        cli("dedup", "g", "-o", "run", "--resume")
    assert tables("run") == tables("whole")


def test_a_worker_lost_at_the_start_is_not_waited_for(here, monkeypatch, caplog):
    class Losing(cluster.SpecCluster):
        def __enter__(self):
            self.sync(self.workers[0].close)
            wait_for(lambda: len(self.scheduler.workers) == 1)
            return super().__enter__()

    monkeypatch.setattr(cluster, "usable_cores", lambda: 2)
    monkeypatch.setattr(cluster, "SpecCluster", Losing)
    gpuiris.enroll("g", people(300, duplicates=0.1))
    pairs = list(gpuiris.dedup("g", workers=2).pairs)
    assert pairs and pairs == list(gpuiris.dedup("g").pairs)
    assert "Only 1 of 2 workers" in caplog.text


def test_a_local_cluster_is_private(here):
    gpuiris.enroll("g", people(50))
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(workers=2))
    with cluster.dask_runner(setup) as runner:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
        assert len(sockets) >= 3 and {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        address = runner._client.scheduler.address
        assert all(own.startswith("tls://") for own in (address, *runner._client.nthreads()))
        for target, security in (
            (address.replace("tls", "tcp"), None),
            (address, distributed.Security.temporary()),
        ):
            with pytest.raises(OSError, match=r"onnect|TLS"):
                distributed.Client(target, security=security, timeout=1, set_as_default=False)


def test_workers_that_cannot_do_the_job_are_named(here):
    gpuiris.enroll("g", people(50))
    with own_cluster(1) as (address, _, client):
        settings = {"scheduler": address, "threshold": 0.3}
        setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(**settings))
        Path("g").rename("unmounted")
        with (
            pytest.raises(ClusterError, match="cannot see the gallery"),
            cluster.dask_runner(setup),
        ):
            pass
        Path("unmounted").rename("g")
        client.run(exec, "import gpuiris.search.dask_runner as c; c.VERSION = '0.0.1'")
        with pytest.raises(ClusterError, match=r"runs gpuiris 0\.0\.1"):
            gpuiris.dedup("g", **settings)
    impatient = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
    done = cli("dedup", "g", "-o", "run", "--scheduler", address, ok=False, env=impatient)
    assert "Cannot reach the scheduler" in done.stderr


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("total", [1, 3, 20, 333])
def test_each_segment_is_searched_once_and_at_home(total, workers):
    names = [f"w{number}" for number in range(workers)]
    for reach in {1, total // 2 + 1, total}:
        for last in (False, True):
            tiles = cluster.share_out(range(reach), total, names, last)
            assert sorted(segment for segments, _ in tiles for segment in segments) == [
                *range(reach)
            ]
            homes = [(segment, home) for segments, home in tiles for segment in segments]
            assert all(
                home == (names[s % workers] if total >= 4 * workers else None) for s, home in homes
            )


def test_workers_share_the_cores_and_take_a_gpu_each():
    assert cluster.worker_environments(3, [], 8) == [{"NUMBA_NUM_THREADS": n} for n in "233"]
    assert len(cluster.worker_environments(16, [], 2)) == 2
    pinned = cluster.worker_environments(8, ["2", "5"], 16)
    assert [tuple(own.values()) for own in pinned] == [("8", "2"), ("8", "5")]


def test_the_example_jobs(here):
    shutil.copytree(ROOT / "jobs", "jobs")
    arrays = people(700, duplicates=0.2)
    Path("jobs/incoming/monday").mkdir(parents=True)
    np.savez("population.npz", **part(arrays, slice(600)))
    np.savez("jobs/incoming/monday/a.npz", **part(arrays, slice(600, None)))
    assert (
        "Audit of 600"
        in cli("run", "jobs/full-dedup.toml", "--var", "templates=../population.npz").stdout
    )
    _, night = gpuiris.run("jobs/nightly.toml", night="monday", previous="full")
    assert (night.summary["since"], len(night.status)) == (600, 700)
    assert "dask workers" in cli("run", "jobs/multi-gpu.toml").stderr
    gpuiris.dedup("jobs/gallery", "expected", method="cascade")
    assert tables("jobs/runs/multi-gpu") == tables("expected")

    # On one machine, a stand-in for srun starts the only worker.
    need(shutil.which("openssl"), "openssl")
    Path("bin").mkdir()
    shims = {"srun": 'shift; exec "$@"', "dask": f'exec {sys.executable} -m dask "$@"'}
    for name, line in (shims | {"gpuiris": f'exec {sys.executable} -m gpuiris "$@"'}).items():
        Path("bin", name).write_text(f"#!/bin/sh\n{line}\n")
        Path("bin", name).chmod(0o700)
    environment = os.environ | {"PATH": f"{here / 'bin'}:{os.environ['PATH']}"}
    command = ["bash", "jobs/slurm-dedup.sh", "jobs/gallery", "slurm/run", "--method", "cascade"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "tls://127.0.0.1" in done.stderr, done.stderr
    assert tables("slurm/run") == tables("expected") and len(list(Path("slurm").iterdir())) == 1


@pytest.mark.parametrize("method", methods.METHODS)
def test_the_parts_of_a_batch_find_what_the_whole_does(method, here):
    gpuiris.enroll("g", people(900, hard=True, duplicates=0.4, rows=20, columns=256))
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(method, threshold=0.4))
    for batch in (ProbeRange(500, 900), ProbeRange(7, 407, setup.gallery.sample(400))):
        whole, parts = (
            Outcome.merge(
                [
                    search_segments(
                        setup.gallery, setup.backend, setup.goal, setup.method, own, range(1)
                    )
                    for own in batches
                ],
                batch,
                setup.goal,
            )
            for batches in ([batch], batch.parts(130))
        )
        assert len(whole.hits) > 20 and as_dict(parts.hits) == as_dict(whole.hits)
        assert parts.work == whole.work
