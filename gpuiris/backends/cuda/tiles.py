"""The shape of the filter kernels' tile: measured for a card by `bench.gpu`, or else reasoned."""

import json
from itertools import product
from pathlib import Path
from typing import NamedTuple

MEASURED = Path(__file__).with_name("tiles.json")
PATTERNS = 128


class Tile(NamedTuple):
    """A block compares `PATTERNS` with `rows`, `step` words at a time, through `stages` buffers.
    It counts on 1-bit tensor cores if `tensor`, and else with `__popc`."""

    tensor: bool
    rows: int = 128
    step: int = 8
    stages: int = 3

    @property
    def options(self) -> tuple[str, ...]:
        return tuple(f"-D{name.upper()}={value:d}" for name, value in self._asdict().items())

    @property
    def shared_bytes(self) -> int:
        return 4 * self.stages * (PATTERNS + self.rows) * (2 * self.step + 4)


def candidates(architecture: int, shared_bytes: int) -> list[Tile]:
    """The tiles that a card can run, the likely best first.

    Tensor cores wait for memory, which a large tile spares. `__popc` is its own limit. Cards
    before sm_80 lack the 1-bit AND product, and those after sm_90 emulate it slowly.
    """
    tiles = [Tile(False), Tile(False, stages=2)]
    if 80 <= architecture <= 90:
        tiles = [Tile(True, *shape) for shape in product((256, 128), (16, 8), (3, 2))] + tiles
    return [tile for tile in tiles if tile.shared_bytes <= shared_bytes]


def usual(card: str, possible: list[Tile]) -> Tile:
    measured = json.loads(MEASURED.read_bytes()).get(card)
    return next((tile for tile in possible if tile._asdict() == measured), possible[0])


def remember(card: str, tile: Tile) -> None:
    table = json.loads(MEASURED.read_bytes()) | {card: tile._asdict()}
    MEASURED.write_text(json.dumps(table, indent=1) + "\n", encoding="utf-8")
