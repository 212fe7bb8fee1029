"""The thesis's own system: a forest that decides on the Bloom score, with no exact rescoring."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import reduce

import numpy as np

from gpuiris.backends.protocol import NEVER, SIMILARITY_SCALE, FilterShape
from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array, Templates, chunks, index_in_run
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import read_records
from gpuiris.formats.tables import Table
from gpuiris.methods.base import Options
from gpuiris.methods.bloom import SAMPLE, Bloom
from gpuiris.methods.bloom.filters import UNSHIFTED, empty_forest, insert, union, unweighted
from gpuiris.search.settings import Settings
from gpuiris.search.setup import local_backend

HELD_FILTER_BITS = 1 << 29


def full_similarity(shape: FilterShape) -> int:
    """The similarity of two equal nodes. A dissimilarity is 1 - similarity / this."""
    return SIMILARITY_SCALE // 2 * shape.filters


def _read_eyes(inputs: Sequence[Input | Templates]) -> list[Templates]:
    eyes = [eye if isinstance(eye, Templates) else read_records([eye]).templates for eye in inputs]
    if len({(len(eye), eye.geometry) for eye in eyes}) != 1:
        raise InputError("Give one input, or a left and a right one of equal length and geometry.")
    return eyes


class Forest:
    """A Bloom forest in memory, whose entries are numbered from 0 in order of insertion.

    Wherever templates are taken, give one input; or a left and a right one, row for row, to fuse
    the two eyes. The keywords from `height` on are the settings of the `bloom` method, which
    `options` can hold instead.
    """

    def __init__(
        self,
        *eyes: Input | Templates,
        backend: str | None = None,
        max_shift: int | None = None,
        options: Options | None = None,
        height: int | None = None,
        width: int | None = None,
        bands: int | None = None,
        extremes: int | None = None,
        masks: int | None = None,
        reorder: int | None = None,
        vote: int | None = None,
        leaves: int | None = None,
        trees: int | None = None,
        selected: int | None = None,
        share: float | None = None,
        first: int | None = None,
        quick: int | None = None,
        ordered: int | None = None,
        turns: int | None = None,
    ) -> None:
        keywords = {
            "height": height,
            "width": width,
            "bands": bands,
            "extremes": extremes,
            "masks": masks,
            "reorder": reorder,
            "vote": vote,
            "leaves": leaves,
            "trees": trees,
            "selected": selected,
            "share": share,
            "first": first,
            "quick": quick,
            "ordered": ordered,
            "turns": turns,
        }
        given = {name: value for name, value in keywords.items() if value is not None}
        settings = Settings.from_keywords(
            method="bloom",
            backend=backend,
            max_shift=max_shift,
            options={**(options or {}), **given},
        )
        entries = _read_eyes(eyes)
        geometry = entries[0].geometry
        self._backend, self._scoring = local_backend(settings)[0], settings.scoring(geometry)
        self.method = Bloom.configure(
            entries[0][:SAMPLE], len(entries[0]), self._backend, settings.options
        )
        self.shape = self.method.shape(geometry)
        self._eye_count, self._size = len(entries), 0
        self._arrays = empty_forest(0, self.method.leaves, self.shape)
        self.insert(*entries)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Forest({self._size} entries, {asdict(self.method)})"

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def _filters(
        self, inputs: Sequence[Input | Templates], shifts: Array
    ) -> Iterator[tuple[slice, Array]]:
        """Chunks of the rows, each with its filters at each shift, the eyes fused."""
        eyes = _read_eyes(inputs)
        if (len(eyes), eyes[0].geometry) != (self._eye_count, self.shape.geometry):
            raise InputError(
                f"This forest takes {self._eye_count} inputs of {self.shape.geometry} templates."
            )
        chunk_rows = max(1, HELD_FILTER_BITS // (len(shifts) * self.shape.bits))
        for chunk in chunks(len(eyes[0]), chunk_rows):
            filters = [self.method.filters(eye[chunk], self._backend, shifts) for eye in eyes]
            yield chunk, reduce(union, filters)

    def _make_room(self, size: int) -> None:
        """At least double the arrays when they are full, so that many insertions copy little."""
        room = len(self._arrays["roots"]) * self.method.leaves
        if size > room:
            added = empty_forest(max(room, size - room), self.method.leaves, self.shape)
            self._arrays = {
                name: np.concatenate([self._arrays[name], added[name]]) for name in added
            }

    def insert(self, *eyes: Input | Templates) -> None:
        """Add entries. Only the nodes above them are computed again."""
        for _, filters in self._filters(eyes, UNSHIFTED):
            self._make_room(self._size + len(filters))
            insert(self._arrays, self._size, filters[:, 0])
            self._size += len(filters)

    def _descend(self, probes: Array, min_similarity: int, accept: bool, min_gain: int) -> Table:
        """Where each descent of these probes' filters ended, in no particular order."""
        trees = -(-self._size // self.method.leaves)
        done, comparisons = np.zeros(len(probes), bool), np.zeros(len(probes), np.int64)
        parts = []
        for ends in self.method.rounds(
            self._backend,
            probes,
            lambda name, rows: self._arrays[name],
            unweighted(trees),
            self.method.descended(trees),
            done,
            enough=min_similarity if accept else NEVER,
            leap=min_gain,
        ):
            passed = (ends.similarity >= min_similarity) | (ends.gain >= min_gain)
            accepted = passed & (ends.node > 0)
            done[ends.probe[accepted]] = True
            comparisons += ends.compared
            parts.append(
                Table(
                    probe=ends.probe,
                    tree=ends.tree.astype(np.int64),
                    node=ends.node,
                    similarity=ends.similarity,
                    gain=ends.gain,
                    accepted=accepted,
                )
            )
        descents = Table.join(parts)
        return Table(**descents.columns, comparisons=comparisons[descents.probe])

    def lookup(
        self,
        *eyes: Input | Templates,
        threshold: float | None = None,
        accept: bool = False,
        drop: float | None = None,
    ) -> Table:
        """One row for each descent, by probe and then from the best down.

        A descent ends at a node that covers `entries` entries, from number `entry` on: one for a
        leaf, none if it gave up. It is `accepted` if its `dissimilarity` is below `threshold` at
        a leaf or, with `accept`, at any node; or if one step lowers it by `drop`. `comparisons`
        counts the nodes compared in all of the probe's descents.
        """
        full, leaves = full_similarity(self.shape), self.method.leaves
        min_similarity = NEVER if threshold is None else int((1 - threshold) * full) + 1
        min_gain = NEVER if drop is None else max(1, round(drop * full))
        parts = []
        for chunk, probes in self._filters(eyes, self.method.shifts(self._scoring)):
            ends = self._descend(probes, min_similarity, accept, min_gain)
            gave_up = ends.node == 0
            # The root is node 1, so the nodes at depth d are numbered from 2^d.
            depth = np.log2(np.maximum(ends.node, 1)).astype(np.int64)
            covered = np.where(gave_up, 0, leaves >> depth)
            entry = ends.tree * leaves + (ends.node - (1 << depth)) * covered
            order = np.lexsort((ends.tree, -ends.similarity, gave_up, ~ends.accepted, ends.probe))
            parts.append(
                Table(
                    probe=chunk.start + ends.probe[order],
                    rank=index_in_run(ends.probe[order]) + 1,
                    entry=entry[order],
                    entries=np.clip(self._size - entry, 0, covered)[order],
                    dissimilarity=1 - ends.similarity[order] / full,
                    drop=ends.gain[order] / full,
                    accepted=ends.accepted[order],
                    comparisons=ends.comparisons[order],
                )
            )
        return Table.join(parts)
