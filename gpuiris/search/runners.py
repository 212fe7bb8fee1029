"""Where tasks run: in this process, or on a dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec

from gpuiris.backends.installation import visible_gpus
from gpuiris.backends.protocol import NO_STOP, Capacity
from gpuiris.core.errors import ClusterError
from gpuiris.core.limits import check_hit_count
from gpuiris.core.progress import log
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Templates, chunks
from gpuiris.methods.base import Workload
from gpuiris.methods.sieve.costs import TASK_SEGMENTS
from gpuiris.search.base_runner import Advance, Outcomes, Runner
from gpuiris.search.indexing import build_indexes
from gpuiris.search.setup import Setup
from gpuiris.search.sifting import search_task
from gpuiris.search.tasks import (
    Outcome,
    ProbeRange,
    pairs_per_second,
    queue_search,
    ranges_of_probes,
    ranges_of_records,
    task_segments,
)

__all__ = ["LocalRunner", "Runner", "find_hits", "find_pairs", "running"]

EVERY_GPU_FROM_SECONDS = 60  # on one GPU. A shorter search would not repay starting the workers.


class LocalRunner(Runner):
    def __init__(self, description: str) -> None:
        self._description = description

    @property
    def description(self) -> str:
        return self._description

    def capacity(self, setup: Setup) -> Capacity:
        return setup.backend.capacity

    def expect(self, setup: Setup, pairs: int) -> None:
        if setup.method.sifts:  # `running` could not yet know that
            build_indexes(setup.gallery, setup.method, setup.backend)

    def execute(self, setup: Setup, batches: Sequence[ProbeRange], advance: Advance) -> Outcomes:
        if setup.method.sifts:
            return ((batch, self._sifted(setup, batch, advance)) for batch in batches)
        return self._queued(setup, batches, advance)

    def _sifted(self, setup: Setup, batch: ProbeRange, advance: Advance) -> Outcome:
        """A task takes minutes, so it tells of its progress by the round."""
        task, segments = (setup.gallery, setup.backend, setup.goal), batch.segments(setup.gallery)
        told = 0

        def tell(pairs: int) -> None:
            nonlocal told
            told += pairs
            advance(pairs)

        parts = [
            search_task(*task, setup.method, batch, segments[run], tell)
            for run in chunks(len(segments), TASK_SEGMENTS)
        ]
        outcome = Outcome.merge(parts, batch, setup.goal)
        advance(outcome.work["pairs"] - told)
        return outcome

    def _queued(self, setup: Setup, batches: Sequence[ProbeRange], advance: Advance) -> Outcomes:
        """A device gets its next task before the host collects the one before."""
        gallery, goal, capacity = setup.gallery, setup.goal, self.capacity(setup)
        queued: deque[tuple[ProbeRange, Callable[[], Outcome], bool]] = deque()
        parts: list[Outcome] = []

        def collect(leave: int) -> Outcomes:
            while len(queued) > leave:
                batch, outcome_of, last = queued.popleft()
                parts.append(outcome_of())
                advance(parts[-1].work["pairs"])
                if goal.top or last:
                    parts[:] = [Outcome.merge(parts, batch, goal)]
                check_hit_count(sum(len(part.hits) for part in parts))
                if last:
                    yield batch, parts.pop()

        for batch in batches:
            segments = batch.segments(gallery)
            size = task_segments(gallery, goal, setup.method, capacity, len(batch))
            for run in chunks(len(segments), size):
                task = queue_search(
                    gallery, setup.backend, goal, setup.method, batch, segments[run]
                )
                queued.append((batch, task, run.stop == len(segments)))
                yield from collect(capacity.queue_depth)
        yield from collect(0)


class EveryGpuRunner(LocalRunner):
    """Runs in this process, until a search is long enough for a worker on each GPU."""

    def __init__(self, description: str, gpus: int, stack: ExitStack) -> None:
        super().__init__(description)
        self._gpus, self._stack = gpus, stack
        self._cluster: Runner | None = None

    @property
    def description(self) -> str:
        return self._cluster.description if self._cluster else self._description

    def expect(self, setup: Setup, pairs: int) -> None:
        seconds = pairs / pairs_per_second(setup.goal, setup.method, self.capacity(setup))
        if not self._cluster and self._gpus > 1 and seconds >= EVERY_GPU_FROM_SECONDS:
            from gpuiris.search.dask_runner import dask_runner

            try:
                self._cluster = self._stack.enter_context(dask_runner(setup, self._gpus))
                log.info(f"Backend: {self.description}")
            except (ClusterError, OSError, RuntimeError) as error:
                log.warning(f"Only one GPU is used, as the workers did not start: {error}")
                self._gpus = 1
        if not self._cluster:
            super().expect(setup, pairs)

    def run(self, setup: Setup, batches: Iterable[ProbeRange], advance: Advance) -> Outcomes:
        batches = list(batches)
        self.expect(setup, sum(batch.pairs(setup.gallery) for batch in batches))
        if self._cluster:
            return self._cluster.run(setup, batches, advance)
        return super().run(setup, batches, advance)


@contextmanager
def running(setup: Setup) -> Iterator[Runner]:
    """The runner that the settings ask for."""
    with ExitStack() as stack:
        if setup.settings.clustered:
            from gpuiris.search.dask_runner import dask_runner

            runner = stack.enter_context(dask_runner(setup))  # workers index their own segments
            log.info(f"Backend: {runner.description}")
            yield runner
            return
        log.info(f"Backend: {setup.backend_note}")
        build_indexes(setup.gallery, setup.method, setup.backend)
        gpus = len(visible_gpus()) if setup.backend.name == "cuda" else 0
        if gpus > 1 and find_spec("distributed"):
            yield EveryGpuRunner(setup.backend_note, gpus, stack)
        else:
            yield LocalRunner(setup.backend_note)


def _all_hits(
    setup: Setup, batches: list[ProbeRange], runner: Runner | None, advance: Callable[[int], None]
) -> Hits:
    runner = runner or LocalRunner(setup.backend_note)
    return Hits.join([outcome.hits for _, outcome in runner.run(setup, batches, advance)])


def find_hits(
    setup: Setup,
    probes: Templates,
    runner: Runner | None = None,
    advance: Callable[[int], None] = lambda pairs: None,
    as_a_check: bool = False,
    before: int = NO_STOP,
) -> Hits:
    """The probes' hits, ranked, in memory and with no checkpoint. `as_a_check` is `Workload`'s,
    and `before` is `ProbeRange`'s."""
    setup = setup.for_search(Workload(len(probes), setup.gallery.end, as_a_check=as_a_check))
    batches = ranges_of_probes(setup.gallery, probes, setup.goal.top)
    return _all_hits(setup, [replace(batch, before=before) for batch in batches], runner, advance)


def find_pairs(
    setup: Setup, runner: Runner | None = None, advance: Callable[[int], None] = lambda pairs: None
) -> Hits:
    """Each matching pair within the gallery once, in memory and with no checkpoint."""
    setup = setup.for_search(Workload(setup.gallery.end, setup.gallery.end, enrolled=True))
    return _all_hits(setup, ranges_of_records(setup.gallery), runner, advance)
