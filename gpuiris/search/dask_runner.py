"""Runs tasks on dask: on a private local cluster, or on the user's.

The driver gives each task to one worker, and gives it to another if that worker is lost. dask's
own loose placement would move tasks away from their segments, and never places a task whose
preferred worker has been replaced.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from distributed import Client, Future, KilledWorker
from distributed.comm.core import CommClosedError

from gpuiris.backends.protocol import Capacity
from gpuiris.core.errors import ClusterError
from gpuiris.core.limits import check_hit_count
from gpuiris.core.progress import duration, log
from gpuiris.core.templates import chunks
from gpuiris.search import worker
from gpuiris.search.base_runner import Advance, Outcomes, Runner
from gpuiris.search.batching import stays_resident
from gpuiris.search.delivery import Delivery, deliver
from gpuiris.search.local_cluster import local_client
from gpuiris.search.roster import FETCH_SECONDS, Roster
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import BLOCK_SEGMENTS, Outcome, ProbeRange, task_segments

TASKS_PER_WORKER = 2  # that the scheduler holds at once: one running, and the next
BATCHES_PER_WORKER = 8  # that may be open at once, behind an unfinished one
HOME_BLOCKS = 4  # for each worker, from which on every block has a home
LAST_PARTS = 4  # at least, of each of the last batches, so that the workers finish together
MAX_LOSSES = 4  # of workers, while they hold one task
PATIENCE_SECONDS = 600  # for the user's cluster to get workers
LOCAL_PATIENCE_SECONDS = 30  # for a local worker to be restarted
SILENT_SECONDS = 120  # with no task finished, before the run says so
SILENT_SIFTING_SECONDS = 3600  # one of the sieve's tasks can take half of that on a CPU


def share_out(
    segments: range, size: int, workers: int, has_homes: bool
) -> list[tuple[list[int], int | None]]:
    """Runs of up to `size` segments, each with the index of its home worker, or None if any will
    do. With homes, block i lives on worker i modulo their number."""
    homes = range(workers) if has_homes else [None]
    shares = [
        [segment for segment in segments if home in (None, segment // BLOCK_SEGMENTS % workers)]
        for home in homes
    ]
    return [
        (share[chunk], home)
        for chunk in chunks(max(map(len, shares)), size)
        for home, share in zip(homes, shares, strict=True)
        if share[chunk]
    ]


def needs_homes(setup: Setup, capacity: Capacity, workers: int) -> bool:
    """A gallery that fits on every worker needs none, and whoever is free takes the next task."""
    if setup.method.sifts:  # the more rows a task has, the less each one costs
        return False
    if capacity.resident_bytes:
        return not stays_resident(setup, capacity)
    return len(setup.gallery.manifest.segments) >= HOME_BLOCKS * BLOCK_SEGMENTS * workers


@dataclass
class OpenBatch:
    """A batch whose tasks have been made. It is finished when it has an outcome for each."""

    probes: ProbeRange
    tasks: int
    outcomes: list[Outcome] = field(default_factory=list)
    hits: int = 0
    delivery: Delivery | None = None  # from its first task being sent until its last is finished


@dataclass(eq=False)
class Task:
    """`probes` names the batch's rows from `first_row` on, and holds no templates."""

    batch: OpenBatch
    probes: ProbeRange
    first_row: int
    segments: list[int]
    home: int | None
    losses: int = 0


class Dispatcher:
    """One pass of batches over a cluster. If it is `local`, its workers are on this machine."""

    def __init__(
        self,
        client: Client,
        roster: Roster,
        setup: Setup,
        capacity: Capacity,
        local: bool,
        advance: Advance,
    ) -> None:
        self._client, self._roster, self._setup, self._advance = client, roster, setup, advance
        self._capacity, self._local = capacity, local
        self._gallery_name = worker.GalleryName.of(setup.gallery)
        self._open: deque[OpenBatch] = deque()
        self._unsent: list[Task] = []
        self._sent: dict[Task, tuple[str, Future[Outcome]]] = {}
        self._last_news = time.monotonic()

    def run(self, batches: Iterable[ProbeRange]) -> Outcomes:
        waiting = deque(batches)
        batch_count = len(waiting)
        while waiting or self._open:
            workers = len(self._roster.usable)
            while (
                waiting
                and len(self._unsent) < TASKS_PER_WORKER * workers
                and len(self._open) < BATCHES_PER_WORKER * workers
            ):
                probes, parts = waiting.popleft(), 1
                if len(waiting) < workers and workers > 1:
                    # Even a single batch, such as that of the canaries, reaches every worker.
                    parts = max(LAST_PARTS, -(-workers // batch_count))
                self._make_tasks(probes, parts)
            self._send()
            self._roster.wait()
            self._collect()
            while self._open and len(self._open[0].outcomes) == self._open[0].tasks:
                batch = self._open.popleft()
                yield batch.probes, Outcome.merge(batch.outcomes, batch.probes, self._setup.goal)

    def _make_tasks(self, probes: ProbeRange, part_count: int) -> None:
        """With homes, the segments already share the batch out, and its probes stay together."""
        gallery, workers = self._setup.gallery, len(self._roster.usable)
        setup, capacity = self._setup, self._capacity
        has_homes = needs_homes(setup, capacity, workers)
        size = task_segments(gallery, setup.goal, setup.method, capacity, len(probes))
        runs = share_out(probes.segments(gallery), size, workers, has_homes)
        part_rows = len(probes) if has_homes else -(-len(probes) // part_count)
        parts = replace(probes, probes=None).parts(part_rows)
        batch = OpenBatch(probes, len(parts) * len(runs))
        self._open.append(batch)
        self._unsent += [
            Task(batch, part, index * part_rows, *run)
            for index, part in enumerate(parts)
            for run in runs
        ]

    def _send(self) -> None:
        usable = self._roster.usable
        load = Counter(address for address, _ in self._sent.values())
        for task in list(self._unsent) if usable else ():
            freest = min(usable, key=load.__getitem__)
            if load[freest] >= TASKS_PER_WORKER:
                return
            address = freest if task.home is None else usable[task.home % len(usable)]
            if load[address] < TASKS_PER_WORKER:
                load[address] += 1 if self._submit(task, address) else TASKS_PER_WORKER

    def _submit(self, task: Task, address: str) -> bool:
        """False if the worker cannot take the task's probes now."""
        batch, setup = task.batch, self._setup
        batch.delivery = batch.delivery or deliver(self._client, batch.probes, self._local)
        try:
            delivered = batch.delivery.for_worker(address) if batch.delivery else None
        except TimeoutError:  # the worker is paused; the roster drops it if that lasts
            return False
        except (KeyError, OSError):  # it has just gone
            self._count_loss(task, address)
            self._roster.expire()
            return False
        future = self._client.submit(
            worker.search,
            self._gallery_name,
            self._roster.greetings[address].backend,
            setup.goal,
            setup.method,
            task.probes,
            task.segments,
            delivered,
            task.first_row + (batch.delivery.first_row if batch.delivery else 0),
            workers=[address],
            pure=False,
        )
        future.add_done_callback(lambda _: self._roster.activity.set())
        self._unsent.remove(task)
        self._sent[task] = address, future
        return True

    def _collect(self) -> None:
        for task, (address, future) in list(self._sent.items()):
            if address not in self._roster.usable:
                self._take_back(task, address)
            elif future.done():
                try:
                    self._finish(task, future.result(FETCH_SECONDS))
                except (TimeoutError, CancelledError, KilledWorker):
                    self._take_back(task, address)
        usual = SILENT_SIFTING_SECONDS if self._setup.method.sifts else SILENT_SECONDS
        if (silent := time.monotonic() - self._last_news) > usual and self._sent:
            busy = sorted({address for address, _ in self._sent.values()})
            log.warning(f"No task has finished for {duration(silent)}. Waiting for {busy[0]}.")
            self._last_news = time.monotonic()

    def _finish(self, task: Task, outcome: Outcome) -> None:
        del self._sent[task]
        task.batch.outcomes.append(outcome)
        if len(task.batch.outcomes) == task.batch.tasks:
            task.batch.delivery = None
        task.batch.hits += len(outcome.hits)
        if not self._setup.goal.top:
            check_hit_count(task.batch.hits)
        self._advance(outcome.work["pairs"])
        self._last_news = time.monotonic()

    def _take_back(self, task: Task, address: str) -> None:
        del self._sent[task]  # dask cancels a task whose future is dropped
        self._unsent.insert(0, task)
        self._count_loss(task, address)

    @staticmethod
    def _count_loss(task: Task, address: str) -> None:
        task.losses += 1
        if task.losses >= MAX_LOSSES:
            raise ClusterError(
                f"Workers keep dying on one task, most recently {address}. Check their memory, "
                "and go on with --resume."
            )


class DaskRunner(Runner):
    def __init__(self, client: Client, setup: Setup, local: bool) -> None:
        self.client, self._local = client, local
        self._roster = roster = Roster(
            client, setup, LOCAL_PATIENCE_SECONDS if local else PATIENCE_SECONDS
        )
        # Tasks must fit the smallest of the workers that the run starts with.
        capacities = [roster.greetings[address].capacity for address in roster.usable]
        self._capacity = Capacity(*map(min, zip(*capacities, strict=True)))

    @property
    def description(self) -> str:
        return self._roster.description

    def capacity(self, setup: Setup) -> Capacity:
        return self._capacity

    def execute(self, setup: Setup, batches: Sequence[ProbeRange], advance: Advance) -> Outcomes:
        dispatcher = Dispatcher(
            self.client, self._roster, setup, self._capacity, self._local, advance
        )
        return dispatcher.run(batches)


@contextmanager
def dask_runner(setup: Setup, workers: int | None = None) -> Iterator[DaskRunner]:
    """On the cluster that the settings ask for, or on a local one of so many `workers`."""
    settings = setup.settings
    workers = workers or settings.workers
    with ExitStack() as stack:
        if workers:
            client = local_client(stack, workers, settings.backend)
        else:
            try:
                client = stack.enter_context(Client(settings.scheduler, set_as_default=False))
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise ClusterError(
                    f"Cannot reach the scheduler {settings.scheduler} ({error}). Check the address "
                    "and dask's TLS settings."
                ) from None
        try:
            yield DaskRunner(client, setup, local=bool(workers))
        except (CancelledError, CommClosedError) as error:
            raise ClusterError(f"The cluster went away ({error}). Go on with --resume.") from None
