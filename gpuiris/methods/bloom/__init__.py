"""A forest of Bloom filter trees, after Drozdowski (2016), with exact rescoring.

Consecutive records are the leaves of a tree, and each inner node is the union of its children.
A probe picks the most similar roots, descends each of those trees to one leaf, and is scored
against the leaves that it reaches.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from gpuiris.backends.protocol import UNKNOWN_SIMILARITY, Backend, Descent
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery, Segment
from gpuiris.methods.base import Goal, Method, Options, ProbeBatch
from gpuiris.methods.bloom import model
from gpuiris.methods.bloom.filters import UNSHIFTED, Transform, empty_forest, insert, root_weights

MIN_TREES, MIN_LEAVES = 16, 256  # in the trees descended in each segment, however small
MAX_FILTERS = 1 << 14  # keeps a similarity within 31 bits
MAX_FOREST_BYTES = 9 << 30  # for one segment
SAMPLE = 64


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
        needed = 8 * math.prod(method.shape(geometry).node_shape) * max(size, method.leaves)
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
            selected = np.zeros((3, len(probes), trees), np.int32)
            selected[0], selected[2] = np.arange(trees), UNKNOWN_SIMILARITY
        nodes = read("nodes", selected[0].ravel())
        if self.first:
            selected = np.take_along_axis(selected, np.argsort(-selected[2:], kind="stable"), 2)
        for chunk in chunks(count, 1 if self.first else count):
            active = np.flatnonzero(~done)
            starts = selected[:, active, chunk]
            active_probes = probes if len(active) == len(probes) else probes[active]
            node, similarity, steps, gain = backend.descend(active_probes, nodes, starts, rule)
            compared[active] += steps.sum(axis=1)
            columns = (starts[0], node, similarity, gain)
            tree, node, similarity, gain = (column.ravel() for column in columns)
            yield Round(active.repeat(starts.shape[2]), tree, node, similarity, gain, compared)
            compared = np.zeros_like(compared)
            if done.all():
                break

    def prepare(self, batch: ProbeBatch) -> Array:
        return self.filters(batch.probes, batch.backend, self.shifts(batch.goal.scoring))

    def search(self, batch: ProbeBatch, prepared: Array, segment: Segment, rows: int) -> Hits:
        leaves, trees = self.leaves, -(-rows // self.leaves)
        forest, bits = self.index(segment, batch.backend), self.shape(batch.gallery.geometry).bits
        count, weights = self.descended(trees, batch.goal.top or 0), forest.read("weights")[:trees]
        # Probes that are not the gallery's own records count as coming after all its rows.
        start = rows if batch.enrolled_at is None else batch.enrolled_at - segment.first
        probe_rows = start + np.arange(len(prepared))
        done, found = np.zeros(len(prepared), bool), []
        for ends in self.rounds(batch.backend, prepared, forest.read, weights, count, done):
            batch.spend("node_comparisons", ends.compared, bits)
            reached = (ends.tree - 1) * leaves + ends.node
            real = (ends.node >= leaves) & (reached < rows)
            found.append(batch.score(segment, ends.probe[real], reached[real]))
            matched = found[-1][batch.goal.matches(found[-1])]
            done[matched.probe[matched.gallery < probe_rows[matched.probe]]] = True
        hits = Hits.join(found)
        matched = hits[batch.goal.matches(hits)]

        # A descent yields one leaf, which hides any other mate in that tree, and a probe that is
        # itself enrolled descends to its own leaf. So all the leaves of such trees are scored.
        enrolled = np.flatnonzero(probe_rows < rows)
        probes = np.concatenate([matched.probe, enrolled])
        opened = np.concatenate([matched.gallery, probe_rows[enrolled]]) // leaves
        others = (opened * leaves)[:, None] + np.arange(leaves)
        found.append(
            batch.score(segment, probes[np.nonzero(others < rows)[0]], others[others < rows])
        )

        # Where most of the chosen trees hold a mate, the others may too.
        crowded = np.flatnonzero(
            np.bincount(matched.probe, minlength=len(prepared)) > max(1, count // 2)
        )
        if len(crowded) and count < trees:
            found.append(batch.scan(segment.templates(slice(rows)), rows, crowded))
        return Hits.join(found).distinct()
