"""Methods from outside the package: a researcher's own, and FAISS."""

import time
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from gpuiris.core.errors import InputError
from gpuiris.core.extras import require
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.core.threads import usable_cores
from gpuiris.evaluation.answers import RANKS, Answers
from gpuiris.evaluation.exact import score_pairs
from gpuiris.evaluation.splits import Eyes
from gpuiris.evaluation.systems import Build, StoredEyes, System, answers_from_hits, probe_chunks
from gpuiris.search.setup import Setup

MAX_GALLERY_BITS = 1 << 32  # unpacked, the codes and the masks take a byte for each


@runtime_checkable
class CustomMethod(Protocol):
    """A method that `evaluate` can measure. It proposes candidates, which are scored exactly.

    `codes` and `masks` are boolean (templates, rows, columns); a true mask bit is valid. The
    optional attributes `name` and `nbytes` give the row's label and the index's size.
    """

    def build(self, codes: Array, masks: Array) -> None:
        """Index this gallery, in place of any earlier one."""

    def candidates(self, codes: Array, masks: Array) -> Iterable[ArrayLike]:
        """For each probe, the gallery rows to score, in any order. A -1 is ignored."""


class Faiss:
    """FAISS's exact binary index, with each shift as a query. It knows nothing of masks."""

    def __init__(self, shifts: Array) -> None:
        self._faiss, self._shifts = require("faiss", "bench"), shifts

    @staticmethod
    def _packed(codes: Array) -> Array:
        return np.packbits(codes.reshape(len(codes), -1), axis=1)

    def build(self, codes: Array, masks: Array) -> None:
        packed = self._packed(codes)
        self._faiss.omp_set_num_threads(usable_cores())
        self._index = self._faiss.IndexBinaryFlat(8 * packed.shape[1])
        self._index.add(packed)
        self.nbytes = packed.nbytes

    def candidates(self, codes: Array, masks: Array) -> Array:
        found = [
            self._index.search(self._packed(np.roll(codes, shift, axis=-1)), RANKS)
            for shift in self._shifts
        ]
        distances, rows = (np.hstack(by_shift) for by_shift in zip(*found, strict=True))
        return np.take_along_axis(rows, np.argsort(distances, axis=1)[:, :RANKS], axis=1)


def check_gallery_size(label: str, enrolled: int, geometry: Geometry) -> None:
    most = MAX_GALLERY_BITS // geometry.bits
    if enrolled > most:
        raise InputError(
            f"{label} is given the gallery unpacked, which limits it to {most:,} templates of "
            f"{geometry}. Pass a smaller --enrolled."
        )


class CustomSystem(System):
    """Its time includes the exact scoring. What it compares on the way cannot be counted."""

    def __init__(self, setup: Setup, label: str, method: CustomMethod) -> None:
        super().__init__(setup)
        self._label, self._method = label, method

    def build(self, enrolled: StoredEyes) -> Build:
        self._gallery = enrolled.eyes()[0]
        codes, masks = self._gallery.unpack()
        started = time.perf_counter()
        self._method.build(codes, masks)
        seconds, size = time.perf_counter() - started, getattr(self._method, "nbytes", None)
        return Build(seconds, None if size is None else int(size))

    def _checked(self, listed: ArrayLike) -> Array:
        """One probe's candidates, each once."""
        rows, size = np.asarray(listed), len(self._gallery)
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            raise InputError(
                f"{self._label}: candidates() must give each probe a list of whole row numbers, "
                f"not {rows.dtype} values of shape {rows.shape}."
            )
        outside = rows[(rows < -1) | (rows >= size)]
        if len(outside):
            raise InputError(
                f"{self._label}: candidates() gave row {outside[0]}, but the gallery has the rows "
                f"0 to {size - 1}. Each call of build() must replace the earlier gallery."
            )
        return np.unique(rows[rows >= 0]).astype(np.int64)

    def _scored(self, probes: Templates) -> Iterator[tuple[slice, Hits]]:
        backend, scoring = self.setup.backend, self.setup.goal.scoring
        for chunk in probe_chunks(len(probes), len(self._gallery)):
            batch = probes[chunk]
            returned = self._method.candidates(*batch.unpack())
            lists = list(returned) if isinstance(returned, Iterable) else []
            if len(lists) != len(batch):
                raise InputError(
                    f"{self._label}: candidates() must return one list for each probe, but gave "
                    f"{len(lists):,} for {len(batch):,} probes."
                )
            rows = [self._checked(listed) for listed in lists]
            probe = np.arange(len(batch)).repeat([len(listed) for listed in rows])
            pairs = np.array([probe, np.concatenate(rows)])
            yield chunk, score_pairs(backend, batch, self._gallery, pairs, scoring)

    def answer(self, probes: Eyes, mates: Array) -> Answers:
        goal = self.setup.goal
        return Answers.join(
            [
                answers_from_hits(hits.ranked(goal.scoring), goal, mates[chunk])
                for chunk, hits in self._scored(probes[0])
            ]
        )

    def search(self, probes: Eyes) -> None:
        for _, hits in self._scored(probes[0]):
            self.setup.goal.matches(hits)
