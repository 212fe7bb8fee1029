"""What all the searches on one card share."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from weakref import WeakSet

from gpuiris.backends.cuda.device import Device
from gpuiris.backends.cuda.memory import TILE_ROWS, Memory
from gpuiris.backends.cuda.routes import Survivors
from gpuiris.backends.cuda.trials import Routes, Verdicts

# Each thread block lists its survivors in its own part of the list. A part must hold every pair of
# one tile of queries and one tile of rows, since a step cannot be cut any smaller.
LEAST_SURVIVORS = 512 * TILE_ROWS

_cards: "WeakSet[Card]" = WeakSet()


class Card:
    """The device, its memory and routes, and the sizes of one step's arrays and lists.

    `bounds` remembers how exhaustive search should group shifts, once a sample has shown it.
    """

    def __init__(self, device: Device, outcomes: Verdicts) -> None:
        self.device, self.memory, self.routes = device, Memory(device), Routes(device, outcomes)
        working = self.memory.working_bytes
        self.pass_bytes = working // 16  # the queries, planes or root scores of one step
        self.list_bytes = working // 32
        self.bounds: dict[Hashable, int] = {}
        _cards.add(self)

    def entry_capacity(self, width: int) -> int:
        return self.list_bytes // (4 * width)

    @cached_property
    def survivors(self) -> Survivors:
        """One list serves all steps, since the queue runs them in turn."""
        parts = self.device.processors
        return Survivors.allocate(
            self.device, parts, max(LEAST_SURVIVORS, self.list_bytes // (4 * parts))
        )

    @contextmanager
    def vacated(self) -> Iterator[None]:
        """Give the card's memory back, and keep no block resident meanwhile."""
        resident_bytes, self.memory.resident_bytes = self.memory.resident_bytes, 0
        try:
            self.memory.clear()
            vars(self).pop("survivors", None)
            self.device.free_unused_memory()
            yield
        finally:
            self.memory.resident_bytes = resident_bytes


@contextmanager
def cards_vacated() -> Iterator[None]:
    """For workers on this machine, which size their memory by what is free when they start."""
    with ExitStack() as stack:
        for card in list(_cards):
            stack.enter_context(card.vacated())
        yield
