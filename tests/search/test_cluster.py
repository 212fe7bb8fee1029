"""dask, with real schedulers and workers on loopback."""

import asyncio
import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from conftest import ROOT, need
from helpers import as_dict, bits, cli, hurried, part, parts_saved, people, tables, wait_for

import gpuiris
from gpuiris.backends import choose
from gpuiris.core.errors import ClusterError
from gpuiris.core.templates import Templates
from gpuiris.gallery import memory
from gpuiris.search import worker
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.probe_files import FiledProbes
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ProbeRange

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")

from gpuiris.search import dask_runner as cluster  # noqa: E402
from gpuiris.search import delivery, local_cluster, roster  # noqa: E402

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
METHODS = ["exhaustive", "cascade", "bloom"]


@pytest.fixture
def gallery(here, monkeypatch):
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 256)
    gpuiris.enroll("g", people(2100, duplicates=0.3))
    return people(300, visit=1)


@contextmanager
def started(*arguments, **options):
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK, "--scheduler-file", "dask.json"]
    process = psutil.Popen(command, stderr=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


WORKER = ("worker", "--no-nanny", "--nthreads", "2")


@contextmanager
def users_cluster(workers, *worker_options):
    with ExitStack() as stack:
        scheduler = stack.enter_context(started("scheduler", "--port", "0"))
        wait_for(
            lambda: Path("dask.json").exists() and Path("dask.json").read_text().endswith("}"),
            scheduler,
        )
        address = json.loads(Path("dask.json").read_text())["address"]
        processes = [stack.enter_context(started(*WORKER, *worker_options)) for _ in range(workers)]
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(workers, timeout=120)
        yield address, processes, client


@pytest.fixture
def threads(here, monkeypatch):
    """A cluster whose workers are threads of this process, and a small gallery of ten segments."""
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 64)
    # With few batches open at once, there is always work left after the second.
    monkeypatch.setattr(cluster, "BATCHES_PER_WORKER", 2)
    gpuiris.enroll("g", people(640, duplicates=0.2))
    gpuiris.dedup("g", "whole", threshold=0.3)
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, processes=False, memory_limit=0, **options
    ) as local:
        yield local


def dedup_while(local, monkeypatch, event):
    """De-duplicate on `local`, with `event()` called when the second batch is finished."""
    add = Checkpoint.add

    def add_and_act(checkpoint, stop, *rest):
        add(checkpoint, stop, *rest)
        if stop == 128:
            event()

    monkeypatch.setattr(Checkpoint, "add", add_and_act)
    return gpuiris.dedup("g", "run", threshold=0.3, scheduler=local.scheduler_address).summary


def resize(local, workers):
    local.scale(workers)
    wait_for(lambda: len(local.scheduler.workers) == workers)


def test_a_run_goes_on_when_all_its_workers_are_replaced(threads, monkeypatch):
    summary = dedup_while(threads, monkeypatch, lambda: (resize(threads, 0), resize(threads, 2)))
    # The first new worker may finish the run before the second has been checked.
    assert tables("run") == tables("whole") and summary["backend"][:6] in ("3 dask", "4 dask")


@pytest.mark.parametrize("way", ["their own files", "new files", "network"])
def test_probes_are_delivered_once_and_no_task_carries_them(way, threads, monkeypatch):
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(threshold=0.3))
    probes, task_bytes = setup.gallery.sample(256), []
    if way == "their own files":
        probes = FiledProbes.write([probes], probes.geometry)
    deliver = Mock(wraps=cluster.deliver)
    monkeypatch.setattr(cluster, "deliver", deliver)
    monkeypatch.setattr(cluster, "task_segments", lambda *_: 4)
    with distributed.Client(threads, set_as_default=False) as client:
        runner, submit = cluster.DaskRunner(client, setup, way != "network"), client.submit

        def weighed(function, *arguments, **options):
            task_bytes.append(len(pickle.dumps(arguments)))
            return submit(function, *arguments, **options)

        monkeypatch.setattr(client, "submit", weighed)
        assert as_dict(find_hits(setup, probes, runner)) == as_dict(find_hits(setup, probes))
        assert deliver.call_count == 4 and len(task_bytes) > 12 and max(task_bytes) < 2000
        wait_for(lambda: not threads.scheduler.tasks)  # no worker keeps a probe


def test_a_file_of_probes_is_private_and_has_no_name(here):
    probes = Templates.pack(*bits(0, 5, 3, 21))
    filed = FiledProbes.write([probes[:3], probes[3:]], probes.geometry)
    got = delivery.received(filed.location, slice(2, 4), 21)
    for status in map(os.stat, filed.location.paths):
        assert (status.st_nlink, status.st_mode & 0o077) == (0, 0)
    for name in ("codes", "masks", "valid_bits"):
        assert np.array_equal(getattr(got, name), getattr(probes, name)[2:4])


@pytest.mark.parametrize("moment", ["before", "after"])
def test_probes_are_sent_again_when_their_worker_is_lost(moment, threads, monkeypatch):
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(threshold=0.3))
    probes, lost = setup.gallery.sample(64), []
    with distributed.Client(threads, set_as_default=False) as client:
        runner, scatter = cluster.DaskRunner(client, setup, local=False), client.scatter

        def lose(address):
            if not lost:
                lost.extend(w for w in threads.workers.values() if w.address == address)
                threads.sync(lost[0].close)
                wait_for(lambda: address not in threads.scheduler.workers)

        def scatter_and_lose(data, workers, **options):
            if moment == "before":
                lose(workers[0])
            futures = scatter(data, workers, **options)
            lose(workers[0])
            return futures

        monkeypatch.setattr(client, "scatter", scatter_and_lose)
        assert as_dict(find_hits(setup, probes, runner)) == as_dict(find_hits(setup, probes))
    assert lost


def test_a_run_without_workers_says_so_and_stops(threads, monkeypatch, caplog):
    monkeypatch.setattr(cluster, "PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr(roster, "NOTICE_SECONDS", 0)
    with pytest.raises(ClusterError, match="no workers"):
        dedup_while(threads, monkeypatch, lambda: resize(threads, 0))
    assert "waiting up to" in caplog.text and parts_saved("run/checkpoint")


def test_paused_workers_are_passed_over_and_then_named(threads, monkeypatch, caplog):
    def pause(count):
        for paused in list(threads.workers.values())[:count]:
            paused.loop.add_callback(setattr, paused, "status", distributed.Status.paused)

    monkeypatch.setattr(roster, "PAUSED_SECONDS", 0)
    dedup_while(threads, monkeypatch, lambda: pause(1))
    assert tables("run") == tables("whole") and "paused at its memory limit" in caplog.text
    shutil.rmtree("run")
    with pytest.raises(ClusterError, match="Every worker is paused"):
        dedup_while(threads, monkeypatch, lambda: pause(2))


@pytest.mark.parametrize("stays", [1, 0], ids=["beside a good one", "alone"])
def test_a_late_worker_on_a_slower_backend_is_reported(stays, threads, monkeypatch, caplog):
    def fallen_to_numpy(name):
        if name == "auto":  # only the greeting asks for that
            return choose("numpy")
        return choose("cpu")

    def slow_worker_joins():
        resize(threads, stays)
        monkeypatch.setattr("gpuiris.search.worker.choose", fallen_to_numpy)
        resize(threads, stays + 1)
        time.sleep(roster.POLL_SECONDS)

    monkeypatch.setattr(roster, "POLL_SECONDS", 0.01)
    summary = dedup_while(threads, monkeypatch, slow_worker_joins)
    assert tables("run") == tables("whole") and ("numpy" in summary["backend"]) == (not stays)
    assert (
        "is not used, as it is on numpy" if stays else "goes on with a worker on numpy"
    ) in caplog.text


def test_workers_that_cannot_do_the_job_are_named(threads, monkeypatch):
    def outdated_worker_takes_over():
        resize(threads, 0)
        monkeypatch.setattr(worker, "VERSION", "0.0.1")
        resize(threads, 1)

    settings = gpuiris.Settings(scheduler=threads.scheduler_address, threshold=0.3)
    setup = Setup.make(gpuiris.Gallery("g"), settings)
    Path("g").rename("unmounted")
    with pytest.raises(ClusterError, match="cannot see the gallery"), cluster.dask_runner(setup):
        pass
    Path("unmounted").rename("g")
    with pytest.raises(ClusterError, match=r"runs gpuiris 0\.0\.1"):
        dedup_while(threads, monkeypatch, outdated_worker_takes_over)


def test_a_worker_that_does_not_answer_is_not_waited_for_for_ever(threads, monkeypatch, caplog):
    monkeypatch.setattr(roster, "GREETING_SECONDS", 0.3)
    with distributed.Client(threads, set_as_default=False) as client:
        busy, released = min(threads.scheduler.workers), distributed.Event("released", client)
        blocking = client.submit(distributed.Event.wait, released, 60, workers=[busy])
        wait_for(lambda: any(each.state.executing for each in threads.workers.values()))
        gpuiris.dedup("g", "run", threshold=0.3, scheduler=threads.scheduler_address)
        released.set()
        assert blocking.result()
    assert tables("run") == tables("whole") and f"{busy} does not answer" in caplog.text


def test_the_greeting_leaves_a_workers_event_loop_free(threads, monkeypatch):
    on_the_loop = []

    def noting_loop(name):
        on_the_loop.append(asyncio._get_running_loop() is not None)
        return choose(name)

    monkeypatch.setattr("gpuiris.search.worker.choose", noting_loop)
    gpuiris.dedup("g", threshold=0.3, scheduler=threads.scheduler_address)
    assert on_the_loop and not any(on_the_loop)


def test_a_worker_with_a_memory_limit_keeps_few_segments_mapped(threads, here, monkeypatch):
    monkeypatch.setattr(worker, "BUDGET", memory.Budget())
    monkeypatch.setattr("gpuiris.gallery.stored_file.BUDGET", worker.BUDGET)
    shutil.copytree("g", "limited")
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(threshold=0.3))
    name = worker.GalleryName.of(gpuiris.Gallery("limited"))
    size = max(path.stat().st_size for path in Path("g").glob("segment-*"))
    worker.greet(name, "cpu", memory_limit=12 * size)
    outcome = worker.search(name, "cpu", setup.goal, setup.method, ProbeRange(576, 640), range(10))
    assert len(outcome.hits) and Path("/proc/self/maps").read_text().count(f"{here}/limited") <= 3


def outputs(name, probes, method, **where):
    settings = {"method": method, "threshold": 0.3, **where}
    gpuiris.dedup("g", name, **settings)
    gpuiris.identify("g", probes, output=f"{name}/top.csv", top=3, **settings)
    gpuiris.identify("g", probes, output=f"{name}/all.csv", **settings)
    return {path.name: path.read_bytes() for path in Path(name).glob("*.csv")}


def test_tables_are_the_same_wherever_they_are_computed(gallery, monkeypatch):
    """Nine segments give two workers homes, and are too few to give three workers any."""
    monkeypatch.setattr(cluster, "HOME_BLOCKS", 1)
    with users_cluster(3) as (address, workers, client):
        expected = {method: outputs(f"{method}-here", gallery, method) for method in METHODS}
        assert all(
            len(files) >= 9 and len(files["pairs.csv"]) > 15_000 for files in expected.values()
        )
        for method in METHODS:
            assert outputs(f"{method}-3", gallery, method, scheduler=address) == expected[method]
        workers[0].kill()
        wait_for(lambda: len(client.nthreads()) == 2)
        for method in METHODS:
            assert outputs(f"{method}-2", gallery, method, scheduler=address) == expected[method]


def test_a_killed_worker_costs_nothing_and_the_scheduler_holds_few_tasks(gallery):
    gpuiris.dedup("g", "whole")
    with users_cluster(2) as (address, workers, client):
        driver, held = hurried("dedup", "g", "-o", "run", "--scheduler", address), []

        def saved(count):
            held.append(client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)))
            return parts_saved("run/checkpoint") >= count

        wait_for(lambda: saved(3), driver)
        workers[0].kill()
        wait_for(lambda: saved(9))
        assert driver.wait(120) == 0, driver.stderr.read()
    assert tables("run") == tables("whole") and 0 < max(held) <= 5 * cluster.TASKS_PER_WORKER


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
    class Losing(local_cluster.SpecCluster):
        def __enter__(self):
            self.sync(self.workers[0].close)
            wait_for(lambda: len(self.scheduler.workers) == 1)
            return super().__enter__()

    monkeypatch.setattr(local_cluster, "usable_cores", lambda: 2)
    monkeypatch.setattr(local_cluster, "SpecCluster", Losing)
    gpuiris.enroll("g", people(300, duplicates=0.1))
    pairs = list(gpuiris.dedup("g", workers=2).pairs)
    assert pairs and pairs == list(gpuiris.dedup("g").pairs)
    assert "Only 1 of 2 workers" in caplog.text


def test_a_script_needs_no_main_guard_to_start_workers(here):
    gpuiris.enroll("g", people(50))
    script = "import gpuiris\nprint('started')\ngpuiris.dedup('g', workers=1)\nprint(__file__)\n"
    Path("script.py").write_text(script)
    printed = subprocess.check_output([sys.executable, "script.py"], text=True, timeout=100)
    assert printed.split() == ["started", str(here / "script.py")]


def test_a_local_cluster_is_private(here):
    gpuiris.enroll("g", people(50))
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(workers=2))
    with cluster.dask_runner(setup) as runner:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [s for p in processes for s in p.net_connections() if s.status == "LISTEN"]
        assert len(sockets) >= 3 and {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        address = runner.client.scheduler.address
        assert all(each.startswith("tls://") for each in (address, *runner.client.nthreads()))
        for target, security in (
            (address.replace("tls", "tcp"), None),
            (address, distributed.Security.temporary()),
        ):
            with pytest.raises(OSError, match=r"onnect|TLS"):
                distributed.Client(target, security=security, timeout=1, set_as_default=False)


def test_a_scheduler_that_cannot_be_reached(here):
    gpuiris.enroll("g", people(50))
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ClusterError, match="Cannot reach the scheduler"):
            gpuiris.dedup("g", threshold=0.3, scheduler=address)


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("total", [1, 3, 20, 333])
def test_each_segment_is_searched_once_and_at_home(total, workers):
    for size, has_homes in product((1, 4, 8), (False, True)):
        tasks = cluster.share_out(range(total), size, workers, has_homes)
        homes = sorted((segment, home) for segments, home in tasks for segment in segments)
        assert homes == [(s, s // 4 % workers if has_homes else None) for s in range(total)]
        assert all(0 < len(segments) <= size for segments, _ in tasks)


def test_workers_share_the_cores_and_take_a_gpu_each():
    assert local_cluster.worker_environments(3, [], 8) == [{"NUMBA_NUM_THREADS": n} for n in "233"]
    assert len(local_cluster.worker_environments(16, [], 2)) == 2
    pinned = local_cluster.worker_environments(8, ["2", "5"], 16)
    assert [tuple(each.values()) for each in pinned] == [("8", "2"), ("8", "5")]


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
    assert night.summary["since"] == 600 < len(night.status) == len(gpuiris.Gallery("jobs/gallery"))
    assert "dask workers" in cli("run", "jobs/multi-gpu.toml").stderr
    gpuiris.dedup("jobs/gallery", "expected", method="cascade")
    assert tables("jobs/runs/multi-gpu") == tables("expected")

    # On one machine, a stand-in for srun starts the only worker.
    need(shutil.which("openssl"), "openssl")
    Path("bin").mkdir()
    shims = {
        "srun": '[ "$2" = --cpus-per-task=1 ] && shift 2 && exec "$@"',
        "dask": f'exec {sys.executable} -m dask "$@"',
    }
    for name, line in (shims | {"gpuiris": f'exec {sys.executable} -m gpuiris "$@"'}).items():
        Path("bin", name).write_text(f"#!/bin/sh\n{line}\n")
        Path("bin", name).chmod(0o700)
    environment = os.environ | {"PATH": f"{here / 'bin'}:{os.environ['PATH']}"}
    command = ["bash", "jobs/slurm-dedup.sh", "jobs/gallery", "slurm/run", "--method", "cascade"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "tls://127.0.0.1" in done.stderr, done.stderr
    assert tables("slurm/run") == tables("expected") and len(list(Path("slurm").iterdir())) == 1
