"""A queued call: its steps, the list that they fill, and what happens when a list overflows.

The host launches every step without waiting, and later waits once for the whole list. A step in
which a list overflowed is flagged on the device. Its entries are then dropped, and it is run again
in halves.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cuda.device import Device, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS
from gpuiris.core.templates import Array


@dataclass(frozen=True)
class Step:
    """Probes of a batch against rows of a block, which start at a whole tile."""

    block: Block
    probes: slice
    rows: slice

    @property
    def probe_count(self) -> int:
        return int(self.probes.stop - self.probes.start)

    @property
    def row_count(self) -> int:
        return int(self.rows.stop - self.rows.start)

    @property
    def tiles(self) -> slice:
        return slice(self.rows.start // TILE_ROWS, -(-self.rows.stop // TILE_ROWS))

    def halves(self, whole_rows: bool) -> list["Step"]:
        if whole_rows or self.row_count <= max(TILE_ROWS, 8 * self.probe_count):
            if self.probe_count == 1:
                raise MemoryError("the device has too little memory for one probe's candidates")
            middle = self.probes.start + self.probe_count // 2
            parts = slice(self.probes.start, middle), slice(middle, self.probes.stop)
            return [replace(self, probes=part) for part in parts]
        middle = (self.tiles.start + self.tiles.stop) // 2 * TILE_ROWS
        parts = slice(self.rows.start, middle), slice(middle, self.rows.stop)
        return [replace(self, rows=part) for part in parts]


class Results(NamedTuple):
    """A kernel's arguments for `Results` of kernels/common.cuh."""

    entries: OnDevice
    capacity: int
    tally: OnDevice
    step: int


# Launches a step on the queue. The last argument is true if it is run again after an overflow.
Launch = Callable[[Step, Results, bool], None]


class QueuedSteps:
    """Launches `steps`, whose entries have `width` ints, and starts to download the first
    `expected` of up to `capacity`.

    `select(entries, tally)` may replace the list on the device first. With `whole_rows`, a step is
    never cut by its rows.
    """

    def __init__(
        self,
        device: Device,
        steps: Sequence[Step],
        launch: Launch,
        width: int,
        capacity: int,
        expected: int,
        select: Callable[[OnDevice, OnDevice], tuple[OnDevice, OnDevice]] | None = None,
        whole_rows: bool = False,
        again: bool = False,
    ) -> None:
        self._device, self._steps, self._whole_rows = device, steps, whole_rows
        self._rerun: dict[str, Any] = {"launch": launch, "width": width, "capacity": capacity}
        self._rerun |= {"expected": expected, "select": select, "whole_rows": whole_rows}
        with device.queued():
            entries = device.empty((capacity, width), np.int32)
            tally = device.zeros(1 + len(steps), np.int32)
        for index, step in enumerate(steps):
            launch(step, Results(entries, capacity, tally, index), again)
        with device.queued(launch, select):
            self._entries, count = select(entries, tally) if select else (entries, None)
            self._tally = device.start_download(tally)
            self._count = self._tally if count is None else device.start_download(count)
            self._head = device.start_download(self._entries[: min(expected, capacity)])
        self._end = device.queue_end

    def collect(self) -> Iterator[Array]:
        """The entries, as int64 (width - 1, count) in one or more parts: the probe, the record's
        number, and whatever else the kernel listed."""
        self._device.wait(self._end)
        count, overflowed = min(int(self._count[0]), len(self._entries)), self._tally[1:] != 0
        entries = self._head[:count]
        if count > len(entries):
            entries = self._device.download(self._entries[:count])
        del self._entries
        if overflowed.any():
            entries = entries[~overflowed[entries[:, 0]]]
        columns = entries[:, 1:].T.astype(np.int64, order="C")
        columns[1] += np.array([step.block.first for step in self._steps], np.int64)[entries[:, 0]]
        yield columns
        for index in np.flatnonzero(overflowed).tolist():
            # The steps share one list, so a step may fit once it runs alone. If not, it is halved.
            step = self._steps[index]
            for part in [step] if len(self._steps) > 1 else step.halves(self._whole_rows):
                yield from QueuedSteps(self._device, [part], again=True, **self._rerun).collect()
