"""Which of a dask cluster's workers may be given tasks.

Workers come and go during a run. Each is checked when it appears, by a task and not by
`Client.run`, which would block its event loop while the kernels compile.
"""

import threading
import time
from concurrent.futures import CancelledError

from distributed import Client, Future, KilledWorker

from gpuiris.backends import BACKENDS
from gpuiris.backends.cuda.trials import LONGEST_TRIALS_SECONDS
from gpuiris.core.errors import ClusterError, GpuirisError
from gpuiris.core.progress import log
from gpuiris.core.version import VERSION
from gpuiris.search import worker
from gpuiris.search.setup import Setup
from gpuiris.search.worker import GalleryName, Greeting

POLL_SECONDS = 0.25
FETCH_SECONDS = 60  # for a finished task's result
# For a worker's first answer. It may have to wait out the trials of routes that hang on its card.
GREETING_SECONDS = LONGEST_TRIALS_SECONDS + 5 * 60
NOTICE_SECONDS = 5  # before saying that the run is waiting for a worker
PAUSED_SECONDS = 30  # after which a paused worker is taken to be paused for good
COMPILING = "Waiting for the workers to compile and try their kernels, or to be free."


class Roster:
    """The addresses of the `usable` workers, and their `greetings`.

    `activity` is set whenever a task finishes. If the cluster has no worker for `patience`
    seconds, the run stops.
    """

    def __init__(self, client: Client, setup: Setup, patience: float) -> None:
        self._client, self._patience = client, patience
        self._gallery, self._backend = GalleryName.of(setup.gallery), setup.settings.backend
        self.activity = threading.Event()
        self.greetings: dict[str, Greeting] = {}
        self.usable: list[str] = []
        self._asked: dict[str, Future[Greeting]] = {}
        self._refused: dict[str, str] = {}
        self._paused_since: dict[str, float] = {}
        self._used: dict[str, Greeting] = {}
        self._reported: set[str] = set()
        self._polled = self._last_usable = time.monotonic()
        self._started = False
        self._poll()
        self._wait_for_greetings()
        self._started = True

    def _wait_for_greetings(self) -> None:
        """A worker that takes too long is not waited for, but may still join later."""
        started = time.monotonic()
        while not self.usable or (self._asked and self._polled - started <= GREETING_SECONDS):
            self.wait()
            for address, cause in self._refused.items():
                raise ClusterError(f"{address}: {cause}")
            if self._asked and self._polled - started > FETCH_SECONDS:
                self._report(COMPILING)
        for address in self._asked:
            self._report(f"The worker {address} does not answer, and the run starts without it.")
        self._used = {address: self.greetings[address] for address in self.usable}

    @property
    def description(self) -> str:
        notes = sorted({greeting.note for greeting in self._used.values()})
        return f"{len(self._used)} dask workers: {' and '.join(notes)}"

    def wait(self) -> None:
        """Sleep until a task finishes or a moment has passed, and bring the roster up to date."""
        self.activity.wait(POLL_SECONDS)
        self.activity.clear()
        if time.monotonic() - self._polled >= POLL_SECONDS or not self.usable:
            self._poll()

    def expire(self) -> None:
        """Have the next `wait` ask the scheduler for its workers, however lately that was done."""
        self._polled -= POLL_SECONDS

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            log.warning(message)

    def _poll(self) -> None:
        if self._client.status != "running":
            raise ClusterError("The scheduler went away. Go on with --resume.")
        present = self._client.scheduler_info(n_workers=-1).get("workers", {})
        self._polled = now = time.monotonic()
        for known in (self.greetings, self._asked, self._refused, self._paused_since):
            for address in known.keys() - present.keys():
                del known[address]
        for address, state in present.items():
            if state["status"] == "paused":
                self._paused_since.setdefault(address, now)
            else:
                self._paused_since.pop(address, None)
            self._check(address, state["memory_limit"], now)
        self._choose(now)
        if self.usable:
            self._last_usable = now
        else:
            self._wait_or_stop(now)

    def _is_stuck(self, address: str, now: float) -> bool:
        return now - self._paused_since.get(address, now) > PAUSED_SECONDS

    def _check(self, address: str, memory_limit: int | None, now: float) -> None:
        """Take the next step in checking one worker."""
        if self._is_stuck(address, now):
            self._asked.pop(address, None)
            self._report(f"The worker {address} is paused at its memory limit, and is not used.")
        elif address in self.greetings or address in self._refused:
            return
        elif address not in self._asked:
            self._asked[address] = self._client.submit(
                worker.greet,
                self._gallery,
                self._backend,
                memory_limit,
                workers=[address],
                pure=False,
            )
            self._asked[address].add_done_callback(lambda _: self.activity.set())
        elif self._asked[address].done():
            try:
                self.greetings[address] = self._asked.pop(address).result(FETCH_SECONDS)
            except (TimeoutError, CancelledError, KilledWorker):
                return  # it is asked again if it is still there
            except Exception as error:  # without gpuiris, a worker fails in unpickling the task
                known = isinstance(error, GpuirisError)
                cause = str(error) if known else f"{error} Does it have gpuiris {VERSION}?"
                self._refused[address] = cause
                if self._started:
                    self._report(f"The new worker {address} is not used. {cause}")

    def _choose(self, now: float) -> None:
        """Take the workers with the fastest backend. One on its CPU would hold up those on GPUs."""
        ready = {
            address: greeting
            for address, greeting in self.greetings.items()
            if not self._is_stuck(address, now)
        }
        backends = {greeting.backend for greeting in ready.values()}
        fastest = next((name for name in BACKENDS if name in backends), None)
        self.usable = sorted(address for address in ready if ready[address].backend == fastest)
        notes = {greeting.note for greeting in self._used.values()}
        for address, greeting in ready.items():
            if greeting.backend != fastest:
                self._report(f"The worker {address} is not used, as it is on {greeting.note}")
            elif self._started and greeting.note not in notes:
                self._report(f"The run goes on with a worker on {greeting.note}")
        if self._started:
            self._used |= {address: ready[address] for address in self.usable}

    def _wait_or_stop(self, now: float) -> None:
        waited = now - self._last_usable
        if self._asked:
            if waited > self._patience + GREETING_SECONDS:
                raise ClusterError(f"The worker {min(self._asked)} does not answer. Restart it.")
            if waited > FETCH_SECONDS:
                self._report(COMPILING)
        elif self._refused:
            address = min(self._refused)
            raise ClusterError(f"{address}: {self._refused[address]}")
        elif self._paused_since:
            raise ClusterError(
                "Every worker is paused at its memory limit. Start them with a higher "
                "--memory-limit, or 0, and go on with --resume."
            )
        elif waited > self._patience:
            raise ClusterError("The cluster has no workers. Start some, and use --resume.")
        elif waited > NOTICE_SECONDS:
            self._report(f"The cluster has no workers; waiting up to {self._patience:g} s for one.")
