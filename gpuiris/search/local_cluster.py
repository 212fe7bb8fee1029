"""A private dask cluster on this machine, with one worker for each GPU or share of the cores."""

import logging
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from gpuiris.backends.cuda.card import cards_vacated
from gpuiris.backends.installation import visible_gpus
from gpuiris.core.progress import log
from gpuiris.core.threads import usable_cores

LOOPBACK = "127.0.0.1"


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


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A new process runs its parent's main module again, if it can find it. Workers need nothing
    from it, and a script without a `__main__` guard would start its search in each of them."""
    names = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {
        name: names[name] for name in ("__file__", "__spec__") if name in names
    }
    names.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        names.update(hidden)


def local_client(stack: ExitStack, wanted: int, backend: str) -> Client:
    """Workers on loopback, which accept only the TLS credentials that this process makes."""
    quiet: dict[str, Any] = {
        f"distributed.{role}.http.routes": [] for role in ("scheduler", "worker")
    }
    # dask's default makes malloc return memory at once, and each task then faults it back in.
    trimming = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}
    stack.enter_context(_main_module_hidden())
    stack.enter_context(dask.config.set(quiet | trimming))
    security = _Security.temporary()  # type: ignore[no-untyped-call]
    shared = {"host": LOOPBACK, "protocol": "tls", "security": security, "dashboard": False}
    shared["dashboard_address"] = f"{LOOPBACK}:0"
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuiris-"))
    # Mapped segments count toward a worker's memory, but the system reclaims them by itself.
    worker_options = {
        "nthreads": 1,
        "memory_limit": 0,
        "local_directory": folder,
        "silence_logs": logging.CRITICAL,
    }
    gpus = visible_gpus() if backend in ("auto", "cuda") else []
    if gpus:
        stack.enter_context(cards_vacated())
    workers = {
        number: {"cls": Nanny, "options": shared | worker_options | {"env": environment}}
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
