"""The systems under test. Each is built on a gallery, then timed, counted and asked."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.evaluation.dataset import Split
from gpuiris.evaluation.forest import Forest
from gpuiris.evaluation.identification import RANKS, Answers
from gpuiris.evaluation.verification import all_scores
from gpuiris.formats.tables import Table
from gpuiris.methods import METHODS
from gpuiris.methods.base import ProbeBatch
from gpuiris.methods.bloom import Bloom
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ProbeRange, batch_size, search_segments

HELD_PAIRS = 1 << 22

# Searches the first rows of the gallery for some probes, and gives each one's bit comparisons.
Search = Callable[[slice, int], Array]


@dataclass(frozen=True)
class Trial:
    """`accepted` says which probes have a candidate within `threshold`."""

    settings: dict[str, Any]
    answers: Answers
    threshold: float
    accepted: Array
    search: Search
    build_seconds: float = 0.0
    index_bytes: int = 0
    bloom: Bloom | None = None


def _mates(split: Split) -> Array:
    return np.pad(split.mates, (0, len(split.probes[0]) - len(split.mates)), constant_values=-1)


def _queries(setup: Setup, batch: ProbeBatch, rows: int) -> Iterator[Hits]:
    prepared = setup.method.prepare(batch)
    for segment in setup.gallery.segments():
        if segment.first < rows:
            hits = setup.method.search(
                batch, prepared, segment, min(len(segment), rows - segment.first)
            )
            yield hits.offset(0, segment.first)


def _answers(setup: Setup, probes: Templates, mates: Array) -> Answers:
    """An exact method offers everything. An index's candidates are all the pairs that it scores."""
    gallery, goal = setup.gallery, setup.goal
    if setup.method.exact:
        everyone = ProbeRange(0, len(probes), probes)
        hits = search_segments(
            gallery,
            setup.backend,
            replace(goal, top=RANKS),
            setup.method,
            everyone,
            everyone.segments(gallery),
        ).hits
    else:
        batch = ProbeBatch(gallery, setup.backend, goal, probes, np.full(len(probes), NO_MIN_KEY))
        hits = Hits.join(list(_queries(setup, batch, gallery.end)))
    hits = hits.ranked(goal.scoring)
    scores = goal.scoring.score(hits.differing, hits.valid)
    answers = Answers.of(
        len(probes), hits.probe, hits.ranks(), scores, hits.gallery == mates[hits.probe]
    )
    everything = {"hit": mates >= 0, "candidates": np.full(len(probes), gallery.end)}
    return replace(answers, **everything) if setup.method.exact else answers


def of_method(setup: Setup, split: Split, name: str, options: dict[str, Any]) -> Trial:
    """A method as `identify` runs it."""
    gallery, backend, goal, probes = setup.gallery, setup.backend, setup.goal, split.probes[0]
    started = time.perf_counter()
    setup = replace(setup, method=METHODS[name].fit(gallery, backend, goal, options))
    size = 0
    if setup.method.index_settings is not None:
        # Built here even if an earlier setting stored the same index, so that it is timed.
        for segment in gallery.segments():
            size += sum(
                array.nbytes for array in setup.method.build(segment.templates(), backend).values()
            )
    seconds = time.perf_counter() - started

    def search(chunk: slice, rows: int) -> Array:
        spent = []
        for part in chunks(chunk.stop, batch_size(gallery), chunk.start):
            batch = ProbeBatch(
                gallery, backend, goal, probes[part], goal.min_keys(part.stop - part.start)
            )
            list(_queries(setup, batch, rows))
            spent.append(batch.spent_bits)
        return np.concatenate(spent)

    mates = _mates(split)
    step = batch_size(gallery) if setup.method.exact else max(64, HELD_PAIRS // gallery.end)
    answers = Answers.join(
        [_answers(setup, probes[chunk], mates[chunk]) for chunk in chunks(len(probes), step)]
    )
    bloom = setup.method if isinstance(setup.method, Bloom) else None
    accepted = answers.score <= goal.threshold
    return Trial(
        asdict(setup.method), answers, goal.threshold, accepted, search, seconds, size, bloom
    )


def _rescored(
    setup: Setup, found: Table, probes: list[Templates], enrolled: list[Templates]
) -> Table:
    """With the eyes' mean exact score in place of each leaf's dissimilarity, ranked again."""
    leaves, scoring = np.flatnonzero(found.entries), setup.goal.scoring
    pairs, size = np.array([found.probe, found.entry])[:, leaves], len(enrolled[0])
    keys, scores = pairs[0] * size + pairs[1], np.ones(len(found))
    order, scores[leaves] = np.argsort(keys), 0.5
    for own, theirs in zip(probes, enrolled, strict=True):
        hits = setup.backend.score_pairs(own, theirs, pairs, scoring, np.full(len(own), NO_MIN_KEY))
        rows = leaves[order[np.searchsorted(keys[order], hits.probe * size + hits.gallery)]]
        scores[rows] += (scoring.score(hits.differing, hits.valid) - 0.5) / len(probes)
    columns = {**found.columns, "dissimilarity": scores}
    order = np.lexsort((found.entry, scores, found.probe))
    return Table(**{name: column[order] for name, column in columns.items()} | {"rank": found.rank})


def of_forest(
    setup: Setup, split: Split, options: dict[str, Any], accept: bool, drop: bool, rescore: bool
) -> Trial:
    """A `Forest`, whose thresholds are the best that any training impostor reaches."""
    settings = {"backend": setup.backend.name, "max_shift": setup.settings.max_shift, **options}
    started = time.perf_counter()
    forest = Forest(*split.enrolled, **settings)
    seconds = time.perf_counter() - started
    forests = {len(forest): forest}
    scoring = setup.goal.scoring
    rule: dict[str, Any] = {}

    def look_up(probes: list[Templates], rows: int = len(forest)) -> Table:
        if rows not in forests:
            forests[rows] = Forest(*(eye[:rows] for eye in split.enrolled), **settings)
        found = forests[rows].lookup(*probes, **rule)
        return _rescored(setup, found, probes, split.enrolled) if rescore else found

    training = look_up(split.training)
    threshold = float(training.dissimilarity.min())
    if not rescore:
        leap = 1.0001 * float(training.drop.max()) if drop else None
        rule |= {"threshold": threshold, "accept": accept, "drop": leap}

    def search(chunk: slice, rows: int) -> Array:
        found = look_up([eye[chunk] for eye in split.probes], rows)
        scored = np.bincount(found.probe, found.entries * rescore * len(split.probes))
        bits: Array = found.comparisons[found.rank == 1] * forest.shape.bits
        return bits + scored.astype(np.int64) * len(scoring.shifts) * scoring.geometry.bits

    parts, accepted, mates = [], [], _mates(split)
    for chunk in chunks(len(mates), 512):
        found = look_up([eye[chunk] for eye in split.probes])
        kept, offset = found.entries > 0, mates[chunk][found.probe] - found.entry
        # An early acceptance names a whole subtree, and stands whatever the final threshold.
        scores = np.minimum(found.dissimilarity, np.where(found.accepted, threshold, 1))
        columns = (found.probe, found.rank, scores, (offset >= 0) & (offset < found.entries))
        parts.append(Answers.of(chunk.stop - chunk.start, *(column[kept] for column in columns)))
        accepted.append((scores < threshold if rescore else found.accepted)[found.rank == 1])
    described = asdict(forest.method) | rule | {"rescore": rescore}
    answers, built = Answers.join(parts), (seconds, forest.nbytes, forest.method)
    return Trial(described, answers, threshold, np.concatenate(accepted), search, *built)


def of_both_eyes(setup: Setup, split: Split) -> Trial:
    """Exhaustive search on the mean of the two eyes' scores, each at its own best shift."""
    scoring, size, mates = setup.goal.scoring, len(split.enrolled[0]), _mates(split)

    def scores(probes: list[Templates], chunk: slice, rows: int) -> Iterator[tuple[slice, Array]]:
        for part in chunks(chunk.stop, max(1, HELD_PAIRS // rows), chunk.start):
            eyes = zip(probes, split.enrolled, strict=True)
            yield (
                part,
                np.mean(
                    [all_scores(setup.backend, a[part], b[:rows], scoring) for a, b in eyes], axis=0
                ),
            )

    def search(chunk: slice, rows: int) -> Array:
        count = sum(len(matrix) for _, matrix in scores(split.probes, chunk, rows))
        return np.full(count, 2 * rows * len(scoring.shifts) * scoring.geometry.bits)

    parts = []
    for part, matrix in scores(split.probes, slice(0, len(mates)), size):
        own, column = matrix[np.arange(len(matrix)), mates[part]][:, None], np.arange(size)
        ahead = ((matrix < own) | ((matrix == own) & (column < mates[part, None]))).sum(axis=1)
        mated = mates[part] >= 0
        parts.append(
            Answers(matrix.min(axis=1), (ahead + 1) * mated, mated, np.full(len(matrix), size))
        )
    answers = Answers.join(parts)
    threshold = min(
        float(m.min()) for _, m in scores(split.training, slice(0, len(split.training[0])), size)
    )
    return Trial({}, answers, threshold, answers.score < threshold, search)
