"""A system is one row of an evaluation: something that is built on a gallery and then searched."""

import time
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.evaluation.answers import RANKS, Answers
from gpuiris.evaluation.splits import NO_MATE, Eyes
from gpuiris.gallery import Gallery
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.methods import METHODS
from gpuiris.methods.base import Goal, Method, Options
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.sieve import Sieve
from gpuiris.search.indexing import build_indexes, index_paths
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ranges_of_probes, search_segments

HELD_PAIRS = 1 << 22  # the most scored pairs in memory at once
FEWEST_PROBES, MOST_PROBES = 64, 2048


def probe_chunks(probes: int, enrolled: int) -> list[slice]:
    """Few enough probes at a time that all their candidates fit in memory."""
    return chunks(probes, min(MOST_PROBES, max(FEWEST_PROBES, HELD_PAIRS // enrolled)))


@dataclass(frozen=True)
class StoredEyes:
    """A stored gallery; or, where both eyes are fused, a left and a right one, row for row."""

    stored: list[Gallery]

    @classmethod
    def store(cls, eyes: Eyes, folder: Path) -> "StoredEyes":
        return cls([scratch_gallery(folder / str(side), eye) for side, eye in enumerate(eyes)])

    def __len__(self) -> int:
        return self.stored[0].end

    def eyes(self, count: int | None = None) -> Eyes:
        """The templates in memory: all, or the first `count`."""
        return [gallery.templates(np.arange(count or len(self))) for gallery in self.stored]


@dataclass(frozen=True)
class Build:
    """What an index cost. Its size is None where that is not known."""

    seconds: float = 0.0
    index_bytes: int | None = 0


class System(ABC):
    """`setup` is exhaustive search's, and gives every system its backend, scoring and threshold."""

    bloom: Bloom | None = None  # the forest's settings, for a system that has one

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.threshold = setup.goal.threshold
        self.settings: dict[str, Any] = {}

    @abstractmethod
    def build(self, enrolled: StoredEyes) -> Build:
        """Get ready to search this gallery, in place of any earlier one."""

    def train(self, impostors: Eyes) -> None:  # noqa: B027
        """Set `threshold`, if the system's scores are not those that the default one is for."""

    @abstractmethod
    def answer(self, probes: Eyes, mates: Array) -> Answers:
        """Search, and keep the best candidates whether or not they match."""

    @abstractmethod
    def search(self, probes: Eyes) -> Array | None:
        """Search for matches only, which is what is timed. Returns each probe's bit comparisons,
        or None if they cannot be counted."""


def answers_from_hits(ranked: Hits, goal: Goal, mates: Array) -> Answers:
    return Answers.from_candidates(
        len(mates),
        ranked.probe,
        goal.scoring.score(ranked.differing, ranked.valid),
        goal.matches(ranked),
        ranked.gallery == mates[ranked.probe],
    )


class MethodSystem(System):
    """One of our methods, as `identify` runs it. It is tuned once, on the first gallery."""

    def __init__(self, setup: Setup, name: str, options: Options) -> None:
        super().__init__(setup)
        self._name, self._options = name, options
        self._method: Method | None = None

    def build(self, enrolled: StoredEyes) -> Build:
        gallery, backend, started = enrolled.stored[0], self.setup.backend, time.perf_counter()
        is_first = self._method is None
        if self._method is None:
            self._method = METHODS[self._name].fit(gallery, backend, self.setup.goal, self._options)
            self.settings = asdict(self._method)
            if isinstance(self._method, Sieve):
                sifts_from = self._method.pays_from(gallery, backend, self.setup.goal)
                self.settings["sifts_from"] = sifts_from
            self.bloom = self._method if isinstance(self._method, Bloom) else None
        self.setup = replace(self.setup, gallery=gallery, method=self._method)
        # The first build is the timed one, so it must not reuse an index that another row stored.
        build_indexes(gallery, self._method, backend, rebuild=is_first)
        seconds = time.perf_counter() - started
        paths = index_paths(gallery, self._method)
        return Build(seconds, sum(path.stat().st_size for path in paths))

    def answer(self, probes: Eyes, mates: Array) -> Answers:
        goal, size = self.setup.goal, self.setup.gallery.end
        if self.setup.method.exact:
            hits = find_hits(replace(self.setup, goal=replace(goal, top=RANKS)), probes[0])
            answers = answers_from_hits(hits, goal, mates)
            return replace(answers, hit=mates != NO_MATE, candidates=np.full(len(mates), size))
        # An index's candidates are all the pairs that it scores, which may be most of the gallery.
        keeping_all = replace(self.setup, goal=replace(goal, keep_all_scored=True))
        return Answers.join(
            [
                answers_from_hits(find_hits(keeping_all, probes[0][chunk]), goal, mates[chunk])
                for chunk in probe_chunks(len(mates), size)
            ]
        )

    def search(self, probes: Eyes) -> Array:
        setup, gallery = self.setup, self.setup.gallery
        spent_bits = []
        for batch in ranges_of_probes(gallery, probes[0]):
            outcome = search_segments(
                gallery, setup.backend, setup.goal, setup.method, batch, batch.segments(gallery)
            )
            assert outcome.spent_bits is not None
            spent_bits.append(outcome.spent_bits)
        return np.concatenate(spent_bits)
