"""What the indexes that only draw up a shortlist have in common."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.blocks import Block, Index, one_by_one
from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.core.threads import parallel
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch, QueuedHits

HELD_PAIRS = 1 << 23
MAX_FEATURES = 2048
UNIT = 1024  # a feature vector's length: whole numbers this small multiply exactly in float32


def signs(templates: Templates) -> Array:
    """int8 (N, rows, columns): +1, -1, or 0 where masked."""
    codes, masks = templates.unpack()
    signed: Array = 2 * (codes & masks).view(np.int8) - masks.view(np.int8)
    return signed


def block_width(geometry: Geometry) -> int:
    """The power of two of columns that leaves at most `MAX_FEATURES` blocks, or one in a row."""
    width = 1
    while width < geometry.columns and geometry.rows * -(-geometry.columns // width) > MAX_FEATURES:
        width *= 2
    return width


def stepped_shifts(scoring: Scoring, step: int) -> Array:
    """Shifts about `step` apart, with zero and both limits among them."""
    count = -(-scoring.max_shift // step)
    return np.linspace(-scoring.max_shift, scoring.max_shift, 2 * count + 1).round().astype(int)


def features_of(templates: Templates, describe: Callable[[Array], Array]) -> Array:
    """`describe` of the templates' `signs`, at unit length."""
    parts = chunks(len(templates), templates.geometry.chunk_rows)
    return np.concatenate(parallel(lambda chunk: to_unit(describe(signs(templates[chunk]))), parts))


def to_unit(features: Array) -> Array:
    """Rows scaled to the length `UNIT`, so that a heavy mask does not bring a template near all."""
    lengths = np.sqrt(np.square(features, dtype=np.float64).sum(axis=-1, keepdims=True))
    scaled: Array = np.rint(features * (UNIT / np.maximum(lengths, 1e-9))).astype(np.int16)
    return scaled


def distances(one: Array, other: Array) -> Array:
    """Between rows of whole numbers no longer than `UNIT`, in that unit. Exact before the root."""
    one, other = (np.asarray(rows, np.float32) for rows in (one, other))
    squares = one @ other.T
    squares *= -2
    squares += np.vecdot(one, one)[:, None]
    squares += np.vecdot(other, other)
    lengths: Array = np.divide(np.sqrt(squares, out=squares), UNIT, out=squares)
    return lengths


def cluster(points: Array, count: int) -> Array:
    """Each point's k-means cluster, numbered without gaps. One thread keeps it repeatable."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(), _threads().limit(limits=1):
        warnings.simplefilter("ignore", ConvergenceWarning)  # copies leave some clusters empty
        model = KMeans(
            min(count, len(points)), init="random", n_init=1, max_iter=10, random_state=0
        )
        labels = model.fit(np.asarray(points, np.float32)).labels_
    return np.unique(labels, return_inverse=True)[1]


@cache
def _threads() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@dataclass(frozen=True)
class Shortlist(Method):
    """The option `parameter` trades hit rate against penetration. `widest` lists every row."""

    queued = False
    parameter: ClassVar[str]
    widest: ClassVar[float]

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        return cls(**options)

    def shortlist(
        self, probes: Templates, scoring: Scoring, index: Index
    ) -> tuple[Array, Array | int]:
        """Bool (probes, the index's rows); and the bits of the index that each probe read."""
        raise NotImplementedError

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        found = [self.search(batch, segment) for segment in one_by_one(blocks)]
        return lambda: Hits.join(found)

    def search(self, batch: ProbeBatch, segment: Block) -> Hits:
        """The hits in a block of one segment."""
        index, found = segment.index_of(segment.parts[0]), []
        read, met = np.zeros(len(batch.probes), np.int64), batch.rows_met([segment])
        for chunk in chunks(len(batch.probes), min(256, max(1, HELD_PAIRS // len(segment)))):
            listed, read[chunk] = self.shortlist(batch.probes[chunk], batch.goal.scoring, index)
            probes, rows = np.nonzero(listed[:, : len(segment)])
            probes += chunk.start
            wanted = rows < met[probes]
            hits = batch.score([segment], probes[wanted], rows[wanted] + segment.first)
            found.append(batch.request.pruned(hits))
        batch.spend("lookups", met > 0, read)
        return Hits.join(found)


@dataclass(frozen=True)
class Binned(Shortlist):
    """The index's `bins` give each row a bin, and the shortlist is made of whole bins.

    A bin's probes all meet all its rows, which a scan does several times faster than a list.
    """

    def searched(self, probes: Templates, scoring: Scoring, index: Index) -> tuple[Array, int]:
        """As `shortlist`, with bins in place of rows."""
        raise NotImplementedError

    def shortlist(self, probes: Templates, scoring: Scoring, index: Index) -> tuple[Array, int]:
        searched, read = self.searched(probes, scoring, index)
        return searched[:, index.read("bins")], read

    def search(self, batch: ProbeBatch, segment: Block) -> Hits:
        part, request, found = segment.parts[0], batch.request, []
        index, met = segment.index_of(part), batch.rows_met([segment])
        searched, read = self.searched(batch.probes, batch.goal.scoring, index)
        batch.spend("lookups", met > 0, read)
        bins = index.read("bins")[: met.max()]
        for number in np.flatnonzero(searched.any(axis=0)):
            members, which = np.flatnonzero(bins == number), np.flatnonzero(searched[:, number])
            members_met = np.searchsorted(members, met)
            batch.spend_on_scores(members_met * searched[:, number])
            if len(members):
                in_bin = replace(request.only(which), stops=members_met[which])
                queued = batch.backend.prepare(in_bin).scan(
                    [Block.of(part.templates(members)[members])]
                )
                found.append(queued().hits.renumbered(which, members + part.first))
        return Hits.join(found)
