"""The thesis's own system: a forest that decides on the Bloom score, with no exact rescoring."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any

import numpy as np

from gpuiris.backends import choose
from gpuiris.backends.protocol import NEVER, SIMILARITY_SCALE
from gpuiris.core.errors import InputError
from gpuiris.core.templates import Array, Templates, chunks, index_in_run
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import read_records
from gpuiris.formats.tables import Table
from gpuiris.methods.bloom import SAMPLE, Bloom
from gpuiris.methods.bloom.filters import UNSHIFTED, empty_forest, insert, union, unweighted
from gpuiris.search.settings import Settings


def _templates(eyes: Sequence[Input | Templates]) -> list[Templates]:
    read = [eye if isinstance(eye, Templates) else read_records([eye]).templates for eye in eyes]
    if len({(len(own), own.geometry) for own in read}) != 1:
        raise InputError("Give one input, or a left and a right one of equal length and geometry.")
    return read


class Forest:
    """A Bloom forest in memory, whose entries are numbered from 0 in order of insertion.

    Wherever templates are taken, give one input; or a left and a right one, row for row, to fuse
    the two eyes. `options` are those of the `bloom` method.
    """

    def __init__(
        self, *eyes: Input | Templates, backend: str = "auto", max_shift: int = 16, **options: Any
    ) -> None:
        settings, first = Settings("bloom", backend, max_shift, options=options), _templates(eyes)
        self._backend, self._scoring = choose(backend)[0], settings.scoring(first[0].geometry)
        self.method = Bloom.configure(first[0][:SAMPLE], len(first[0]), self._backend, options)
        self.shape, self._eyes, self._size = self.method.shape(first[0].geometry), len(first), 0
        self._arrays = empty_forest(0, self.method.leaves, self.shape)
        self.insert(*first)

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"Forest({self._size} entries, {asdict(self.method)})"

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays.values())

    def _filters(
        self, eyes: Sequence[Input | Templates], shifts: Array
    ) -> Iterator[tuple[slice, Array]]:
        read = _templates(eyes)
        if (len(read), read[0].geometry) != (self._eyes, self.shape.geometry):
            raise InputError(
                f"This forest takes {self._eyes} inputs of {self.shape.geometry} templates."
            )
        for chunk in chunks(len(read[0]), max(1, (1 << 29) // (len(shifts) * self.shape.bits))):
            yield (
                chunk,
                reduce(
                    union, (self.method.filters(eye[chunk], self._backend, shifts) for eye in read)
                ),
            )

    def insert(self, *eyes: Input | Templates) -> None:
        """Add entries. Only the nodes above them are computed again."""
        for _, filters in self._filters(eyes, UNSHIFTED):
            room = len(self._arrays["roots"]) * self.method.leaves
            if self._size + len(filters) > room:
                more = empty_forest(
                    max(room, self._size + len(filters) - room), self.method.leaves, self.shape
                )
                self._arrays = {
                    name: np.concatenate([self._arrays[name], more[name]]) for name in more
                }
            insert(self._arrays, self._size, filters[:, 0])
            self._size += len(filters)
        # A backend may hold a copy of an array that it has seen, so it is shown new ones.
        self._arrays = {name: array.view() for name, array in self._arrays.items()}

    def lookup(
        self,
        *eyes: Input | Templates,
        threshold: float | None = None,
        accept: bool = False,
        drop: float | None = None,
    ) -> Table:
        """One row for each descent, by probe and then from the best down.

        It ends at the node over the `entries` entries from `entry` on: one for a leaf, none if it
        gave up. It is `accepted` with a `dissimilarity` below `threshold` at a leaf or, with
        `accept`, at any node; or when one step's `drop` reaches the given one. `comparisons` is
        the whole probe's.
        """
        method, whole = self.method, SIMILARITY_SCALE // 2 * self.shape.filters
        enough = NEVER if threshold is None else int((1 - threshold) * whole) + 1
        stops = {
            "enough": enough if accept else NEVER,
            "leap": NEVER if drop is None else max(1, round(drop * whole)),
        }
        trees, parts = -(-self._size // method.leaves), [np.empty((7, 0), np.int64)]
        weights = unweighted(trees)
        for chunk, probes in self._filters(eyes, method.shifts(self._scoring)):
            done, compared, own = np.zeros(len(probes), bool), np.zeros(len(probes), np.int64), []
            read = lambda name, rows: self._arrays[name]  # noqa: E731
            for ends in method.rounds(
                self._backend, probes, read, weights, method.descended(trees), done, **stops
            ):
                accepted = (ends.node > 0) & (
                    (ends.similarity >= enough) | (ends.gain >= stops["leap"])
                )
                done[ends.probe[accepted]] = True
                compared += ends.compared
                own.append(
                    np.array(
                        [ends.probe, ends.tree, ends.node, ends.similarity, ends.gain, accepted]
                    )
                )
            joined = np.concatenate(own, axis=1)
            parts.append(np.array([joined[0] + chunk.start, *joined[1:], compared[joined[0]]]))
        rows = np.concatenate(parts, axis=1)
        order = np.lexsort((rows[1], -rows[3], rows[2] == 0, -rows[5], rows[0]))
        probe, tree, node, similarity, gain, accepted, compared = rows[:, order]
        level = np.log2(np.maximum(node, 1)).astype(np.int64)
        span = np.where(node > 0, method.leaves >> level, 0)
        entry = tree * method.leaves + (node - (1 << level)) * span
        return Table(
            probe=probe,
            rank=index_in_run(probe) + 1,
            entry=entry,
            entries=np.clip(self._size - entry, 0, span),
            dissimilarity=1 - similarity / whole,
            drop=gain / whole,
            accepted=accepted.astype(bool),
            comparisons=compared,
        )
