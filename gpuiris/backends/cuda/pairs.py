"""Pairs on the device: marked by a filter, listed, and then scored or screened.

A filter and the work on its survivors are queued together, and the host waits once for both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuiris.backends.cuda.launch import THREADS, Device, OnDevice
from gpuiris.backends.cuda.tiles import PATTERNS
from gpuiris.core.templates import Array, chunks

MARKS = 32  # in a word


def mark(
    device: Device,
    kernel: str,
    own: Sequence[OnDevice],
    theirs: Sequence[OnDevice],
    owners: int,
    *test: Any,
) -> OnDevice:
    """A bit for each owner of patterns and each row, set if they pass `filter_<kernel>`."""
    patterns, (rows, size) = len(own[0]), theirs[0].shape
    marks = device.zeros((owners, -(-rows // MARKS)), np.uint32)
    tile_rows = 128 if kernel == "full" else device.tile.rows
    threads = -(-patterns // PATTERNS) * -(-rows // tile_rows) * THREADS
    arguments = (*own, patterns, *theirs, rows, size // 4, marks, *test)
    device.launch(f"filter.filter_{kernel}", threads, *arguments)
    return marks


@dataclass(frozen=True)
class Selection:
    """A kernel of `pairs.cu` that gives `lanes` threads to a pair and keeps `width` numbers of
    those that pass. A list holds up to `capacity` pairs."""

    device: Device
    kernel: str
    lanes: int
    width: int
    arguments: tuple[Any, ...]
    capacity: int

    def _run(self, pairs: OnDevice, counts: OnDevice) -> tuple[int, Array]:
        """The list's true length, and what is kept of it unless it has overflowed."""
        out = self.device.empty((len(pairs), self.width), np.int32)
        threads = min(len(pairs) * self.lanes, self.device.threads)
        self.device.launch(self.kernel, threads, *self.arguments, pairs, len(pairs), counts, out)
        listed, kept = counts.get().tolist()
        return listed, out[:kept].get().T if kept else self._nothing()

    def _nothing(self) -> Array:
        return np.empty((self.width, 0), np.int32)

    def of_pairs(self, pairs: Array) -> Array:
        """(width, kept), from the host's (count, 2)."""
        upload, parts = self.device.upload, [self._nothing()]
        for chunk in chunks(len(pairs), self.capacity):
            counts = upload([chunk.stop - chunk.start, 0], np.int32)
            parts.append(self._run(upload(pairs[chunk], np.int32), counts)[1])
        return np.concatenate(parts, axis=1)

    def of_marks(self, marks: OnDevice, words: slice | None = None) -> Array:
        """(width, kept). Marks that overflow a list are listed again, in parts."""
        first, stop = (words.start, words.stop) if words else (0, marks.size)
        capacity = min(max(self.capacity, MARKS), MARKS * (stop - first))
        pairs, counts = self.device.empty((capacity, 2), np.int32), self.device.zeros(2, np.int32)
        arguments = (marks, marks.shape[1], first, stop, pairs, capacity, counts)
        self.device.launch("pairs.list_marks", stop - first, *arguments)
        listed, kept = self._run(pairs, counts)
        if listed <= capacity:
            return kept
        del pairs
        parts = chunks(stop, max(1, (stop - first) * capacity // (2 * listed)), first)
        return np.concatenate([self.of_marks(marks, part) for part in parts], axis=1)
