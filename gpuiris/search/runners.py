"""Where tasks run: in this process, or on a dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from gpuiris.core.progress import log
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Templates
from gpuiris.search.indexing import build_indexes
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import (
    Outcome,
    ProbeRange,
    ranges_of_probes,
    ranges_of_records,
    search_segments,
)


class Runner(Protocol):
    @property
    def description(self) -> str:
        """What the tasks run on, for the summary."""

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        """Each batch's outcome, in order. `advance` is told of pairs as they are done."""


@dataclass
class LocalRunner:
    description: str

    def run(
        self, setup: Setup, batches: Iterable[ProbeRange], advance: Callable[[int], None]
    ) -> Iterator[tuple[ProbeRange, Outcome]]:
        gallery, goal = setup.gallery, setup.goal
        for batch in batches:
            outcome = search_segments(
                gallery, setup.backend, goal, setup.method, batch, batch.segments(gallery), advance
            )
            yield batch, Outcome.merge([outcome], batch, goal)


@contextmanager
def running(setup: Setup) -> Iterator[Runner]:
    """The runner that the settings ask for."""
    if setup.settings.clustered:
        from gpuiris.search.dask_runner import dask_runner

        with dask_runner(setup) as runner:  # the workers index their own segments
            log.info(f"Backend: {runner.description}")
            yield runner
    else:
        log.info(f"Backend: {setup.backend_note}")
        build_indexes(setup.gallery, setup.method, setup.backend)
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
) -> Hits:
    """The probes' hits, ranked, in memory and with no checkpoint."""
    batches = ranges_of_probes(setup.gallery, probes, setup.goal.top)
    return _all_hits(setup, batches, runner, advance)


def find_pairs(
    setup: Setup, runner: Runner | None = None, advance: Callable[[int], None] = lambda pairs: None
) -> Hits:
    """Each matching pair within the gallery once, in memory and with no checkpoint."""
    return _all_hits(setup, ranges_of_records(setup.gallery), runner, advance)
