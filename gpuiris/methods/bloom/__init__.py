"""A forest of Bloom filter trees, after Drozdowski (2016), with exact rescoring.

Consecutive records are the leaves of a tree, and each inner node is the union of its children.
A probe picks the most similar roots, descends each of those trees to one leaf, and is scored
against the leaves that it reaches.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.blocks import Block, one_by_one
from gpuiris.backends.host import unranked_roots
from gpuiris.backends.protocol import Backend, Descent, ForestSearch, Found, Request
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch, QueuedHits
from gpuiris.methods.bloom import model
from gpuiris.methods.bloom.filters import UNSHIFTED, Transform, empty_forest, insert, root_weights

MIN_TREES, MIN_LEAVES = 16, 256  # in the trees descended in each segment, however small
MAX_FILTERS = 1 << 14  # keeps a similarity within 31 bits
MAX_FOREST_BYTES = 9 << 30  # for one segment
SAMPLE = 64
ENROLMENT_STEP = 2048  # a record searches the forest as it stood at the next multiple of this


@dataclass(frozen=True)
class Round:
    """Descents made together. `node` is as a backend gives it; `compared` is for each probe."""

    probe: Array
    tree: Array
    node: Array
    similarity: Array
    gain: Array
    compared: Array


@dataclass(frozen=True)
class Bloom(Method, Transform):
    """`selected` trees are descended, the thesis's N; or else a `share` of them.

    `first` stops at the first tree that gives a match, trying the best roots first. `quick` and
    `ordered` are those of `Descent`. Without `turns`, the probe is tried only unshifted.
    """

    name = "bloom"
    usual_speedup = 4
    options: ClassVar[Mapping[str, tuple[float, float]]] = {
        "height": (1, 14),
        "width": (1, 4096),
        "bands": (1, 1 << 14),
        "reorder": (1, 1 << 14),
        "leaves": (2, 1 << 16),
        "trees": (1, 1 << 16),
        "selected": (1, 1 << 16),
        "share": (0.0, 1.0),
        **dict.fromkeys(
            ("extremes", "masks", "vote", "first", "quick", "ordered", "turns"), (0, 1)
        ),
    }

    leaves: int = 0
    share: float = 0.03
    selected: int = 0
    first: int = 0
    quick: int = 0
    ordered: int = 0
    turns: int = 1

    @classmethod
    def fit(cls, gallery: Gallery, backend: Backend, goal: Goal, options: Options) -> Self:
        # Only the first segment decides, so that an append does not change the forest's shape.
        segment = gallery.segment(0)
        rows = np.flatnonzero(segment.valid_bits)
        rows = rows[:: max(1, len(rows) // SAMPLE)][:SAMPLE]
        return cls.configure(segment.templates(rows)[rows], len(segment), backend, options)

    @classmethod
    def configure(cls, sample: Templates, size: int, backend: Backend, options: Options) -> Self:
        """For a forest of `size` templates like `sample`. The option `trees` sets `leaves`."""
        geometry, given = sample.geometry, dict[str, Any](options)
        height = given.setdefault("height", min(8, geometry.rows))
        width = given.setdefault("width", max(16, -(-geometry.columns // 1024)))
        blocks = -(-geometry.columns // width)
        given.setdefault("bands", max(1, min(round(geometry.rows / height), MAX_FILTERS // blocks)))
        given.setdefault("extremes", int(height < 3))  # else little or nothing would be left
        if trees := given.pop("trees", 0):
            given["leaves"] = max(2, 1 << (-(-size // trees) - 1).bit_length())
        method = cls(**given)
        if (
            height > geometry.rows
            or method.bands * blocks > MAX_FILTERS
            or method.leaves.bit_count() > 1
        ):
            raise InputError(
                f"bloom needs a height of at most {geometry.rows}, the templates' rows; at most "
                f"{MAX_FILTERS} filters; and a power of two for leaves."
            )
        needed = method.index_bytes(geometry) * max(size, method.leaves)
        if needed > MAX_FOREST_BYTES:
            raise InputError(
                f"These filters would take {needed >> 30} GiB for one segment. "
                "Choose a smaller height or a larger width."
            )
        return replace(
            method,
            leaves=method.leaves or model.most_leaves(height, method.mean_size(sample, backend)),
        )

    @property
    def index_settings(self) -> Any:
        return [getattr(self, field.name) for field in fields(Transform)], self.leaves

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        shape = self.shape(templates.geometry)
        forest = empty_forest(len(templates), self.leaves, shape)
        for chunk in chunks(len(templates), max(1, (1 << 19) // math.prod(shape.node_shape))):
            insert(forest, chunk.start, self.filters(templates[chunk], backend)[:, 0])
        live = np.flatnonzero(templates.valid_bits)
        sample = templates[live[:: len(live) // SAMPLE + 1] if len(live) else slice(1)]
        weights = root_weights(backend, self.filters(sample, backend), forest["roots"])
        return forest | {"weights": weights}

    def shifts(self, scoring: Scoring) -> Array:
        """Filters absorb only a rotation that is small beside a block, so a probe is tried at
        enough shifts to leave at most a third of one."""
        step = 2 * (self.width // 3) + 1
        shifts = step * scoring.shifts[: 2 * ((scoring.max_shift + step // 2) // step) + 1]
        return np.clip(shifts, -scoring.max_shift, scoring.max_shift) if self.turns else UNSHIFTED

    def descended(self, trees: int, least: int = 0) -> int:
        """How many of a segment's `trees` a probe descends."""
        usual = max(MIN_TREES, MIN_LEAVES // self.leaves, math.ceil(self.share * trees))
        return min(trees, max(least, self.selected or usual))

    def rounds(
        self,
        backend: Backend,
        probes: Array,
        read: Callable[..., Array],
        weights: Array,
        count: int,
        done: Array,
        **stops: int,
    ) -> Iterator[Round]:
        """Descend `count` of the trees that have `weights`: all at once, or with `first` one by one
        for the probes that the caller has not marked `done`.
        `read(name, rows)` gives the forest.
        """
        rule = Descent(bool(self.quick), bool(self.ordered), **stops)
        trees, compared = len(weights), np.zeros(len(probes), int)
        if count < trees or probes.shape[1] > 1 or self.quick:
            selected = backend.select_roots(probes, read("roots", slice(trees)), weights, count)
            compared += probes.shape[1] * trees
        else:  # nothing needs the roots
            selected = unranked_roots(len(probes), trees)
        nodes = read("nodes", selected[0].ravel())
        if self.first:
            selected = np.take_along_axis(selected, np.argsort(-selected[2:], kind="stable"), 2)
        # A device makes all the descents in less time than it takes to be asked for each round.
        at_once = backend.capacity.queue_depth > 0
        every_end = backend.descend(probes, nodes, selected, rule) if at_once else None
        for chunk in chunks(count, 1 if self.first else count):
            active = np.flatnonzero(~done)
            starts = selected[:, active, chunk]
            if every_end is None:
                active_probes = probes if len(active) == len(probes) else probes[active]
                node, similarity, steps, gain = backend.descend(active_probes, nodes, starts, rule)
            else:
                node, similarity, steps, gain = every_end[:, active, chunk]
            compared[active] += steps.sum(axis=1)
            columns = (starts[0], node, similarity, gain)
            tree, node, similarity, gain = (column.ravel() for column in columns)
            yield Round(active.repeat(starts.shape[2]), tree, node, similarity, gain, compared)
            compared = np.zeros_like(compared)
            if done.all():
                break

    def index_bytes(self, geometry: Geometry) -> int:
        return 8 * math.prod(self.shape(geometry).node_shape)

    def probe_bytes(self, scoring: Scoring) -> int:
        return 4 * len(self.shifts(scoring)) * math.prod(self.shape(scoring.geometry).node_shape)

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        request, goal = batch.request, batch.goal
        if batch.enrolled:
            # Roots hold later records too, so a record sees whole trees beyond its own.
            step = min(ENROLMENT_STEP, batch.gallery.manifest.segment_rows)
            request = replace(request, stops=(request.stops // step + 1) * step)
        request = replace(request, kept_key=goal.min_key)
        forest = ForestSearch(
            self.arranged(batch.probes),
            self.shape(goal.scoring.geometry),
            self.shifts(goal.scoring),
            self.leaves,
            Descent(bool(self.quick), bool(self.ordered)),
            lambda trees: self.descended(trees, goal.top or 0),
        )
        batch.prepared = batch.backend.prepare(request)
        queued = None if self.first else batch.prepared.search_forests(blocks, forest)

        def collect() -> Hits:
            found = queued() if queued else self._first_matches(batch, request, blocks, forest)
            batch.spend("node_comparisons", found.compared, forest.shape.bits)
            batch.spend_on_scores(found.scored)
            matched = found.hits[goal.matches(found.hits)]
            hidden = self._hidden_mates(batch, request, blocks, forest, matched)
            return Hits.join([found.hits, *hidden]).distinct()

        return collect

    def _first_matches(
        self, batch: ProbeBatch, request: Request, blocks: Sequence[Block], forest: ForestSearch
    ) -> Found:
        """In each segment, descend the best trees in turn until one gives a match."""
        filters = batch.backend.bloom_filters(forest.templates, forest.shape, forest.shifts)
        scored, compared = np.zeros((2, len(filters)), np.int64)
        done, found = np.zeros(len(filters), bool), []
        for block in one_by_one(blocks):
            (part,) = block.parts
            index = block.index_of(part)
            done[:] = False
            for probes, rows in request.runs(part.first, len(part)):
                trees = -(-rows // self.leaves)
                weights, count = index.read("weights")[:trees], forest.descended(trees)
                arguments = (filters[probes], index.read, weights, count, done[probes])
                for ends in self.rounds(batch.backend, *arguments):
                    reached = (ends.tree - 1).astype(np.int64) * self.leaves + ends.node
                    real = (ends.node >= self.leaves) & (reached < rows)
                    pairs = np.array([ends.probe + probes.start, reached + part.first])[:, real]
                    compared[probes] += ends.compared
                    scored[pairs[0]] += 1
                    found.append(batch.prepared.score([block], pairs))
                    matched = found[-1][batch.goal.matches(found[-1])]
                    done[matched.probe[matched.gallery < batch.request.stops[matched.probe]]] = True
            found = [request.pruned(Hits.join(found))]
        return Found(Hits.join(found), scored, compared)

    def _hidden_mates(
        self,
        batch: ProbeBatch,
        request: Request,
        blocks: Sequence[Block],
        forest: ForestSearch,
        matched: Hits,
    ) -> Iterator[Hits]:
        """The hits that the descents' matches point to.

        A descent yields one leaf, which hides any other mate in that tree, and a probe that is
        itself enrolled descends to its own leaf. So all the leaves of such trees are scored.
        Where most of a segment's chosen trees hold a mate, the others may too, so that segment is
        searched exactly.
        """
        probe_numbers, leaves = batch.request.stops, self.leaves
        opened = [np.empty((2, 0), np.int64)]
        for block in one_by_one(blocks):
            (part,) = block.parts
            stop = part.first + len(part)
            here = matched[(part.first <= matched.gallery) & (matched.gallery < stop)]
            enrolled = np.arange(*np.searchsorted(probe_numbers, [part.first, stop]))
            probes = np.concatenate([here.probe, enrolled])
            trees = (np.concatenate([here.gallery, probe_numbers[enrolled]]) - part.first) // leaves
            probes, trees = np.divmod(np.unique(probes * len(part) + trees), len(part))
            numbers = (part.first + trees * leaves)[:, None] + np.arange(leaves)
            wanted = numbers < np.minimum(stop, probe_numbers[probes, None])
            opened.append(np.array([probes[np.nonzero(wanted)[0]], numbers[wanted]]))

            candidates, matches = np.unique(here.probe, return_counts=True)
            crowded = []
            for probe, count in zip(candidates[matches > 1], matches[matches > 1], strict=True):
                seen = -(-min(len(part), int(request.stops[probe]) - part.first) // leaves)
                if forest.descended(seen) // 2 < count and forest.descended(seen) < seen:
                    crowded.append(probe)
            if crowded:
                yield batch.scan([block], np.array(crowded))()
        yield batch.score(blocks, *np.concatenate(opened, axis=1))
