"""Runs tiles on dask: on a private local cluster, or on the user's."""

import logging
import os
import ssl
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from importlib import import_module
from itertools import product
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, Security, SpecCluster
from distributed.comm.core import CommClosedError

from gpuiris.backends import choose
from gpuiris.core.errors import ClusterError, GalleryError, GpuirisError
from gpuiris.core.progress import log
from gpuiris.core.threads import usable_cores
from gpuiris.core.version import VERSION
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Method
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import Outcome, ProbeRange, search_segments

TASK_SEGMENTS = 16
TASKS_PER_WORKER = 4  # that the scheduler holds at once
HOME_SEGMENTS = 4  # for each worker, from which on every segment has a home
LAST_PARTS = 4  # of each of the last batches, so that the workers finish together
PATIENCE_SECONDS = 600  # for a cluster without workers
LOOPBACK = "127.0.0.1"

# One tile uses all of a worker's cores or its whole GPU, however many threads dask gave it.
_busy = threading.Lock()


@lru_cache(maxsize=1)
def _resident(version: str, path: str, stamp: tuple[int, str], content: str) -> Gallery:
    """The worker's open gallery. It keeps its segments, and they their device copies."""
    if version != VERSION:
        raise ClusterError(
            f"A worker runs gpuiris {VERSION}, not {version}. Install one version everywhere."
        )
    try:
        return Gallery(path).as_of(stamp)
    except (GalleryError, OSError) as error:
        raise ClusterError(
            f"A worker cannot see the gallery. It must be at {path} on every machine. ({error})"
        ) from None


def _greet(place: tuple[Any, ...], backend: str) -> str:
    with _busy:
        _resident(*place)
        return choose(backend)[1]


def _work(
    place: tuple[Any, ...],
    backend: str,
    goal: Goal,
    method: Method,
    batch: ProbeRange,
    segments: range,
) -> Outcome:
    with _busy:
        return search_segments(_resident(*place), choose(backend)[0], goal, method, batch, segments)


def _place(gallery: Gallery) -> tuple[Any, ...]:
    return VERSION, str(gallery.path), gallery.stamp, gallery.manifest.content()


def share_out(
    segments: range, total: int, workers: list[str], last: bool
) -> list[tuple[range, str | None]]:
    """Runs of segments, each with the worker that should take it, if any.

    In a large gallery, segment i lives on worker i modulo their number. A small one fits on all
    of them, and whoever is free takes the next batch; only the `last` few are split up.
    """
    homes = total >= HOME_SEGMENTS * len(workers)
    step = len(workers) if homes or last else 1
    return [
        (segments[offset::step][start : start + TASK_SEGMENTS], workers[offset] if homes else None)
        for start in range(0, -(-len(segments) // step), TASK_SEGMENTS)
        for offset in range(step)
        if segments[offset::step][start:]
    ]


class DaskRunner:
    def __init__(self, client: Client, setup: Setup) -> None:
        self._client = client
        self._workers()
        notes = client.run(_greet, _place(setup.gallery), setup.settings.backend, on_error="return")
        for worker, note in notes.items():
            if isinstance(note, Exception):
                advice = (
                    "" if isinstance(note, GpuirisError) else f" Does it have gpuiris {VERSION}?"
                )
                raise ClusterError(f"{worker}: {note}{advice}")
        self.description = f"{len(notes)} dask workers: {' and '.join(sorted(set(notes.values())))}"

    def _workers(self) -> list[str]:
        started = time.monotonic()
        for attempt in range(1 << 30):
            if workers := sorted(self._client.nthreads()):
                break
            if attempt == 10:
                log.warning("The cluster has no workers; waiting for one.")
            if time.monotonic() - started > PATIENCE_SECONDS:
                raise ClusterError("The cluster has no workers. Start some, and use --resume.")
            time.sleep(0.5)
        return workers

    def _result(self, future: "Future[Outcome]") -> Outcome:
        while True:
            try:
                outcome: Outcome = future.result(timeout=10)
                return outcome
            except TimeoutError:
                self._workers()
            except KilledWorker as error:
                raise ClusterError(
                    f"Workers keep dying on one tile; check their memory. {error}"
                ) from None

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        gallery = setup.gallery
        common = (_place(gallery), setup.settings.backend, setup.goal, setup.method)
        pending: deque[tuple[ProbeRange, Future[Outcome], bool]] = deque()
        parts: list[Outcome] = []

        def collect(leave: int) -> Iterator[tuple[ProbeRange, Outcome]]:
            while len(pending) > leave:
                batch, future, last = pending.popleft()
                parts.append(self._result(future))
                advance(parts[-1].work["pairs"])
                if last:
                    yield batch, Outcome.merge(parts, batch, setup.goal)
                    parts.clear()

        waiting = deque(batches)
        while waiting:
            batch = waiting.popleft()
            workers = self._workers()
            window = TASKS_PER_WORKER * len(workers)
            total, last = len(gallery.manifest.segments), len(waiting) < len(workers)
            runs = share_out(batch.segments(gallery), total, workers, last)
            cut = LAST_PARTS if last and len(workers) > 1 and not runs[0][1] else 1
            tiles = list(product(batch.parts(-(-(batch.stop - batch.start) // cut)), runs))
            for place, (part, (segments, home)) in enumerate(tiles, 1):
                # A home is a preference, so the tiles of a worker that dies go to the others.
                where = {"workers": [home], "allow_other_workers": True} if home else {}
                future = self._client.submit(_work, *common, part, segments, pure=False, **where)
                pending.append((batch, future, place == len(tiles)))
                yield from collect(window)
        yield from collect(0)


def visible_gpus() -> list[str]:
    """Values for `CUDA_VISIBLE_DEVICES`, one for each GPU. Counting them starts no context."""
    try:
        count = import_module("cupy").cuda.runtime.getDeviceCount()
    except Exception:  # CuPy is missing, or has no driver
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(gpu) for gpu in range(count)]


def worker_environments(wanted: int, gpus: list[str], cores: int) -> list[dict[str, str]]:
    count = min(wanted, len(gpus) or cores)
    if count < wanted:
        log.warning(f"Starting {count} workers, one for each {'GPU' if gpus else 'core'}.")
    return [
        {"NUMBA_NUM_THREADS": str(max(1, (cores + worker) // count))}
        | ({"CUDA_VISIBLE_DEVICES": gpus[worker]} if gpus else {})
        for worker in range(count)
    ]


class _Security(Security):
    """Takes a connection that ends without TLS's goodbye as closed, which is how dask ends them.

    OpenSSL's reply would fail, and newer Pythons blame that error on the thread's next read, from
    a healthy connection (python/cpython#148594). dask's messages carry their own lengths.
    """

    @staticmethod
    def _ignoring_eof(arguments: dict[str, Any]) -> dict[str, Any]:
        arguments["ssl_context"].options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
        return arguments

    def get_connection_args(self, role: str) -> dict[str, Any]:
        return self._ignoring_eof(super().get_connection_args(role))  # type: ignore[no-untyped-call]

    def get_listen_args(self, role: str) -> dict[str, Any]:
        return self._ignoring_eof(super().get_listen_args(role))  # type: ignore[no-untyped-call]


def _local_client(stack: ExitStack, wanted: int, backend: str) -> Client:
    """Workers on loopback, which accept only the TLS credentials that this process makes."""
    quiet: dict[str, Any] = {
        f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")
    }
    # dask's default makes malloc return memory at once, and each tile then faults it back in.
    trimming = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    stack.enter_context(dask.config.set(quiet | trimming))
    security = _Security.temporary()  # type: ignore[no-untyped-call]
    shared = {"host": LOOPBACK, "protocol": "tls", "security": security, "dashboard": False}
    shared["dashboard_address"] = f"{LOOPBACK}:0"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuiris-"))
    # Mapped segments count toward a worker's memory, but the system reclaims them by itself.
    own = {
        "nthreads": 1,
        "memory_limit": 0,
        "local_directory": folder,
        "silence_logs": logging.CRITICAL,
    }
    gpus = visible_gpus() if backend in ("auto", "cuda") else []
    workers = {
        number: {"cls": Nanny, "options": shared | own | {"env": environment}}
        for number, environment in enumerate(worker_environments(wanted, gpus, usable_cores()))
    }
    scheduler = {"cls": Scheduler, "options": shared | {"port": 0}}
    cluster = SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
    stack.enter_context(cluster)
    client: Client = stack.enter_context(Client(cluster, set_as_default=False))
    # Every worker has joined by now. dask does not replace one that then loses its connection.
    if (joined := len(client.nthreads())) < len(workers):
        log.warning(f"Only {joined} of {len(workers)} workers stayed up.")
    return client


@contextmanager
def dask_runner(setup: Setup) -> Iterator[DaskRunner]:
    settings = setup.settings
    with ExitStack() as stack:
        if settings.workers:
            client = _local_client(stack, settings.workers, settings.backend)
        else:
            try:
                client = stack.enter_context(Client(settings.scheduler, set_as_default=False))
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise ClusterError(
                    f"Cannot reach the scheduler {settings.scheduler} ({error}). Check the address "
                    "and dask's TLS settings."
                ) from None
        try:
            yield DaskRunner(client, setup)
        except (CancelledError, CommClosedError) as error:
            raise ClusterError(f"The cluster went away ({error}). Go on with --resume.") from None
