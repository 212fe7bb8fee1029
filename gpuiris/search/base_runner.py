"""What all runners share: batches are regrouped for the backend, and come back in order."""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from gpuiris.backends.protocol import Capacity
from gpuiris.core.limits import TooManyHitsError
from gpuiris.core.scores import Hits
from gpuiris.search import batching
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import Outcome, ProbeRange

Advance = Callable[[int], None]  # is told of pairs as they are done
Outcomes = Iterator[tuple[ProbeRange, Outcome]]


class Runner(ABC):
    @property
    @abstractmethod
    def description(self) -> str:
        """What the tasks run on, for the summary."""

    @abstractmethod
    def capacity(self, setup: Setup) -> Capacity:
        """Of the backend that does a task."""

    @abstractmethod
    def execute(self, setup: Setup, batches: Sequence[ProbeRange], advance: Advance) -> Outcomes:
        """Each batch's outcome, in order."""

    def expect(self, setup: Setup, pairs: int) -> None:  # noqa: B027 (most runners need nothing)
        """Get ready for a search of so many `pairs`. Its canaries then run where it will."""

    def run(self, setup: Setup, batches: Iterable[ProbeRange], advance: Advance) -> Outcomes:
        """The outcomes of consecutive batches, in order. Neighbours may come joined into one."""
        remaining = deque(batches)
        joined = batching.joined(setup, list(remaining), self.capacity(setup))
        try:
            for batch, outcome in self._completed(setup, joined, advance):
                while remaining and remaining[0].stop <= batch.stop:
                    remaining.popleft()
                yield batch, outcome
        except TooManyHitsError:
            if len(remaining) == 1 or max(map(len, joined)) <= max(map(len, remaining)):
                raise
            # Joining must not make one backend refuse what another accepts, so try with less.
            rest = list(remaining)
            for half in (rest[: len(rest) // 2], rest[len(rest) // 2 :]):
                yield from self.run(setup, half, advance)

    def _completed(self, setup: Setup, batches: Sequence[ProbeRange], advance: Advance) -> Outcomes:
        """As `execute`, with an exact search added for each probe that the index cannot serve, or
        for which it offers fewer than the top K."""
        planned = batching.with_unindexed_apart(setup, batches, self.capacity(setup))
        gathered: list[Outcome] = []
        for batch, outcome in self.execute(setup, planned, advance):
            if batch.chosen is not None:
                gathered.append(outcome)
                continue
            if gathered:
                due, later = zip(*(_split(early, batch) for early in gathered), strict=True)
                outcome = Outcome.merge([outcome, *due], batch, setup.goal)
                gathered = [rest for rest in later if len(rest.hits)]
            if short := batching.short_of_top(setup, batch, outcome.hits.probe):
                ((_, exact),) = self.execute(setup, [short], advance)
                hits = Hits.join([outcome.hits, exact.hits]).distinct()
                outcome = Outcome.merge(
                    [Outcome(hits, outcome.work + exact.work)], batch, setup.goal
                )
            yield batch, outcome


def _split(outcome: Outcome, batch: ProbeRange) -> tuple[Outcome, Outcome]:
    """Split the outcome of probes that were gathered from several batches. The first part has
    the hits up to the end of `batch`, and all the work. The second has the later batches' hits."""
    hits = outcome.hits
    due = (hits.gallery if batch.probes is None else hits.probe) < batch.stop
    return Outcome(hits[due], outcome.work), Outcome(hits[~due], Counter())
