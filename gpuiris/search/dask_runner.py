"""Runs tasks on dask: on a private local cluster, or on the user's.

The driver gives each task to one worker, and gives it to another if that worker is lost. dask's
own loose placement would move tasks away from their segments, and never places a task whose
preferred worker has been replaced.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from gpuiris.core.errors import ClusterError
from gpuiris.core.limits import check_hit_count
from gpuiris.core.progress import duration, log
from gpuiris.core.templates import chunks
from gpuiris.search import worker
from gpuiris.search.local_cluster import local_client
from gpuiris.search.roster import FETCH_SECONDS, Roster
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import Outcome, ProbeRange

TASK_SEGMENTS = 16
TASKS_PER_WORKER = 2  # that the scheduler holds at once: one running, and the next
BATCHES_PER_WORKER = 8  # that may be open at once, behind an unfinished one
HOME_SEGMENTS = 4  # for each worker, from which on every segment has a home
LAST_PARTS = 4  # of each of the last batches, so that the workers finish together
MAX_LOSSES = 4  # of workers, while they hold one task
PATIENCE_SECONDS = 600  # for the user's cluster to get workers
LOCAL_PATIENCE_SECONDS = 30  # for a local worker to be restarted
SILENT_SECONDS = 120  # with no task finished, before the run says so


def share_out(
    segments: range, total: int, workers: int, last: bool
) -> list[tuple[range, int | None]]:
    """Runs of segments, each with the index of its home worker, or None if any will do.

    In a gallery of `total` segments that is large, segment i lives on worker i modulo their
    number. A small gallery fits on all of them, and whoever is free takes the next batch. Only
    its `last` few batches are split between the workers.
    """
    has_homes = total >= HOME_SEGMENTS * workers
    step = workers if has_homes or last else 1
    return [
        (segments[home::step][chunk], home if has_homes else None)
        for chunk in chunks(-(-len(segments) // step), TASK_SEGMENTS)
        for home in range(step)
        if segments[home::step][chunk]
    ]


@dataclass
class OpenBatch:
    """A batch whose tasks have been made. It is finished when it has an outcome for each."""

    probes: ProbeRange
    tasks: int
    outcomes: list[Outcome] = field(default_factory=list)
    hits: int = 0


@dataclass(eq=False)
class Task:
    batch: OpenBatch
    probes: ProbeRange
    segments: range
    home: int | None
    losses: int = 0


class Dispatcher:
    """One pass of batches over a cluster."""

    def __init__(
        self, client: Client, roster: Roster, setup: Setup, advance: Callable[[int], None]
    ) -> None:
        self._client, self._roster, self._setup, self._advance = client, roster, setup, advance
        self._gallery_name = worker.GalleryName.of(setup.gallery)
        self._open: deque[OpenBatch] = deque()
        self._unsent: list[Task] = []
        self._sent: dict[Task, tuple[str, Future[Outcome]]] = {}
        self._last_news = time.monotonic()

    def run(self, batches: Iterable[ProbeRange]) -> Iterator[tuple[ProbeRange, Outcome]]:
        waiting = deque(batches)
        while waiting or self._open:
            workers = len(self._roster.usable)
            while (
                waiting
                and len(self._unsent) < TASKS_PER_WORKER * workers
                and len(self._open) < BATCHES_PER_WORKER * workers
            ):
                self._make_tasks(waiting.popleft(), last=len(waiting) < workers)
            self._send()
            self._roster.wait()
            self._collect()
            while self._open and len(self._open[0].outcomes) == self._open[0].tasks:
                batch = self._open.popleft()
                yield batch.probes, Outcome.merge(batch.outcomes, batch.probes, self._setup.goal)

    def _make_tasks(self, probes: ProbeRange, last: bool) -> None:
        gallery, workers = self._setup.gallery, len(self._roster.usable)
        runs = share_out(probes.segments(gallery), len(gallery.manifest.segments), workers, last)
        count = LAST_PARTS if last and workers > 1 and runs[0][1] is None else 1
        parts = probes.parts(-(-len(probes) // count))
        batch = OpenBatch(probes, len(parts) * len(runs))
        self._open.append(batch)
        self._unsent += [Task(batch, part, *run) for part in parts for run in runs]

    def _send(self) -> None:
        usable, setup = self._roster.usable, self._setup
        load = Counter(address for address, _ in self._sent.values())
        for task in list(self._unsent) if usable else ():
            freest = min(usable, key=load.__getitem__)
            if load[freest] >= TASKS_PER_WORKER:
                return
            address = freest if task.home is None else usable[task.home % len(usable)]
            if load[address] < TASKS_PER_WORKER:
                future = self._client.submit(
                    worker.search,
                    self._gallery_name,
                    self._roster.greetings[address].backend,
                    setup.goal,
                    setup.method,
                    task.probes,
                    task.segments,
                    workers=[address],
                    pure=False,
                )
                future.add_done_callback(lambda _: self._roster.activity.set())
                self._unsent.remove(task)
                self._sent[task] = address, future
                load[address] += 1

    def _collect(self) -> None:
        for task, (address, future) in list(self._sent.items()):
            if address not in self._roster.usable:
                self._take_back(task, address)
            elif future.done():
                try:
                    self._finish(task, future.result(FETCH_SECONDS))
                except (TimeoutError, CancelledError, KilledWorker):
                    self._take_back(task, address)
        if (silent := time.monotonic() - self._last_news) > SILENT_SECONDS and self._sent:
            busy = sorted({address for address, _ in self._sent.values()})
            log.warning(f"No task has finished for {duration(silent)}. Waiting for {busy[0]}.")
            self._last_news = time.monotonic()

    def _finish(self, task: Task, outcome: Outcome) -> None:
        del self._sent[task]
        task.batch.outcomes.append(outcome)
        task.batch.hits += len(outcome.hits)
        if not self._setup.goal.top:
            check_hit_count(task.batch.hits)
        self._advance(outcome.work["pairs"])
        self._last_news = time.monotonic()

    def _take_back(self, task: Task, address: str) -> None:
        del self._sent[task]  # dask cancels a task whose future is dropped
        task.losses += 1
        if task.losses >= MAX_LOSSES:
            raise ClusterError(
                f"Workers keep dying on one task, most recently {address}. Check their memory, "
                "and go on with --resume."
            )
        self._unsent.insert(0, task)


class DaskRunner:
    def __init__(self, client: Client, setup: Setup) -> None:
        self.client = client
        patience = LOCAL_PATIENCE_SECONDS if setup.settings.workers else PATIENCE_SECONDS
        self._roster = Roster(client, setup, patience)

    @property
    def description(self) -> str:
        return self._roster.description

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        return Dispatcher(self.client, self._roster, setup, advance).run(batches)


@contextmanager
def dask_runner(setup: Setup) -> Iterator[DaskRunner]:
    settings = setup.settings
    with ExitStack() as stack:
        if settings.workers:
            client = local_client(stack, settings.workers, settings.backend)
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
