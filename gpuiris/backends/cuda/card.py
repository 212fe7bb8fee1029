"""What all the searches on one card share."""

from collections.abc import Hashable
from functools import cached_property

from gpuiris.backends.cuda.device import Device
from gpuiris.backends.cuda.memory import TILE_ROWS, Memory
from gpuiris.backends.cuda.routes import Survivors
from gpuiris.backends.cuda.trials import Outcomes, Routes

# A part of the survivors must hold all the pairs of one tile of queries and one of rows.
LEAST_SURVIVORS = 512 * TILE_ROWS


class Card:
    """The device, its memory and routes, and the sizes of one step's arrays and lists.

    `bounds` remembers how exhaustive search should group shifts, once a sample has shown it.
    """

    def __init__(self, device: Device, outcomes: Outcomes) -> None:
        self.device, self.memory, self.routes = device, Memory(device), Routes(device, outcomes)
        working = self.memory.working_bytes
        self.pass_bytes = working // 16  # the queries, planes or root scores of one step
        self.list_bytes = working // 32
        self.bounds: dict[Hashable, int] = {}

    def entry_capacity(self, width: int) -> int:
        return self.list_bytes // (4 * width)

    @cached_property
    def survivors(self) -> Survivors:
        """One list serves all steps, since the queue runs them in turn."""
        parts = self.device.processors
        return Survivors.allocate(
            self.device, parts, max(LEAST_SURVIVORS, self.list_bytes // (4 * parts))
        )
