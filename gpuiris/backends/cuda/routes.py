"""Routes: the three instructions that can serve a product, and how each is launched."""

from typing import NamedTuple

from gpuiris.backends.cuda.device import Device, Kernel, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS

WGMMA, MMA, POPC = "wgmma", "mma.sync", "__popc"
SCREEN, BOUND, EXACT, ROOTS = "screen", "bound", "exact", "roots"
KINDS = (SCREEN, BOUND, EXACT, ROOTS)

SLICE_BITS = 1024  # a plane of exhaustive search is a whole number of these
RUN_STEPS = 2  # the length of the lines that `screen_runs` is used for, and tried on
MAX_RUN = 128  # tiles of rows that a block of hopper.cu's screen takes with one tile of queries


def possible_routes(architecture: int, kind: str) -> list[str]:
    """The routes that compile for a card, with the one that is likely to be fastest first."""
    routes = [WGMMA] if architecture == 90 and kind != ROOTS else []
    return routes + ([MMA, POPC] if architecture >= 80 else [POPC])


class Survivors(NamedTuple):
    """Room for what a product lists, as in kernels/common.cuh. Each block has a part."""

    found: OnDevice
    counts: OnDevice
    parts: int
    capacity: int

    @classmethod
    def allocate(cls, device: Device, parts: int, capacity: int) -> "Survivors":
        found = device.empty((parts, capacity, 2), "uint32")
        return cls(found, device.empty(parts, "int32"), parts, capacity)


class Product(NamedTuple):
    """One kind of product on one route. Its queries come in tiles of `lines`."""

    route: str
    kind: str
    kernel: Kernel
    lines: int
    steps: int = 0  # of 256 bits, in a sketch

    @classmethod
    def of(cls, route: str, kind: str, steps: int = 0) -> "Product":
        if route != WGMMA:
            stages = 6 if route == MMA else 3
            options = _macros(TENSOR=int(route == MMA), STAGES=stages)
            kernel = Kernel("portable", kind, options, 256, stages * 32 * (256 + TILE_ROWS))
            return cls(route, kind, kernel, 256, steps)
        if kind == SCREEN:
            # Longer queries leave registers for fewer of them.
            groups, depth, stages = (
                (4, 2, 8) if steps < 5 else (4, 1, 8) if steps < 7 else (3, 1, 4)
            )
            options = _macros(STEPS=steps, GROUPS=groups, DEPTH=depth, STAGES=stages)
            lines, threads, shared_bytes = (
                64 * groups * depth,
                128 * groups,
                stages * 32 * steps * TILE_ROWS,
            )
        else:
            groups = 3 if kind == EXACT else 4
            options = _macros(STEPS=4, GROUPS=groups, STAGES=4, EXACT=int(kind == EXACT))
            lines, threads = 64 * groups, 128 * groups + 32
            shared_bytes = 4 * SLICE_BITS // 8 * (TILE_ROWS + lines)
        # CuPy's own `arch` argument does not take 90a.
        function, options = SCREEN if kind == SCREEN else "scan", ("-arch=sm_90a", *options)
        return cls(
            route, kind, Kernel("hopper", function, options, threads, shared_bytes), lines, steps
        )

    @property
    def planes(self) -> int:
        """How many planes a query of exhaustive search has."""
        return 3 if self.kind == EXACT else 2

    def screen(
        self,
        device: Device,
        queries: OnDevice,
        cuts: OnDevice,
        count: int,
        row_tiles: OnDevice,
        survivors: Survivors,
    ) -> None:
        """Multiply the first `count` of `queries`, which are in plain rows. The last tile is taken
        whole, so survivors may name queries beyond `count`."""
        tiles = -(-count // self.lines)
        run = min(MAX_RUN, -(-len(row_tiles) * tiles // survivors.parts))
        operands = (queries, cuts, tiles, row_tiles, len(row_tiles))
        self._launch(device, (*operands, run if self.route == WGMMA else self.steps), survivors)

    def with_runs(self) -> "Product":
        """The screen, built for `screen_runs`."""
        options = (*self.kernel.options, *_macros(RUNS=1))
        return self._replace(kernel=self.kernel._replace(options=options))

    def screen_runs(
        self,
        device: Device,
        queries: OnDevice,
        cuts: OnDevice,
        row_tiles: OnDevice,
        runs: OnDevice,
        survivors: Survivors,
    ) -> None:
        """Tile i of the plain `queries` meets the row tiles `runs[i, 0]` up to `runs[i, 1]`."""
        self._launch(device, (queries, cuts, len(runs), row_tiles, runs, self.steps), survivors)

    def scan(
        self,
        device: Device,
        queries: tuple[OnDevice, OnDevice, OnDevice],
        row_tiles: OnDevice,
        row_valid: OnDevice,
        normalised: bool,
        survivors: Survivors,
    ) -> None:
        """`queries` are their tiles, their min keys as fractions, and their valid bits. Tiles are
        uint8 (tiles, chunks, lines, 16)."""
        plane_slices = row_tiles.shape[1] * 128 // (3 * SLICE_BITS)
        rows = (row_tiles, row_valid, len(row_tiles), plane_slices, normalised)
        self._launch(device, (*queries, len(queries[0]), *rows), survivors)

    def _launch(self, device: Device, operands: tuple[object, ...], survivors: Survivors) -> None:
        results = (survivors.found, survivors.capacity, survivors.counts)
        device.launch_blocks(self.kernel, survivors.parts, *operands, *results)


def _macros(**values: int) -> tuple[str, ...]:
    return tuple(f"-D{name}={value}" for name, value in values.items())


def score_roots(
    device: Device, route: str, probes: OnDevice, roots: OnDevice, scores: OnDevice
) -> None:
    """Fill `scores` (nodes, roots). For `mma.sync`, `tensor_filters` must hold."""
    count, (_, node_rows, filters) = len(scores), roots.shape
    if route == POPC:
        warps = -(-count // 4) * -(-len(roots) // 4)
        arguments = (probes, count, roots, len(roots), node_rows - 1, filters, scores)
        device.launch("forest.score_roots", 32 * warps, *arguments)
        return
    options, operands = _macros(TENSOR=1), list[object]()
    for nodes, size in ((probes, count), (roots, len(roots))):
        tiles = 4 * -(-size // 32)
        bits = device.empty((tiles, filters, 32, 2), "uint32")
        sizes = device.empty((tiles, filters, 8), "int32")
        arrange = Kernel("roots", "arrange_nodes", options)
        device.launch_blocks(
            arrange, -(-tiles * filters // 8), nodes, size, tiles, filters, bits, sizes
        )
        operands += [bits, sizes, size]
    blocks = -(-count // 64) * -(-len(roots) // 128)
    device.launch_blocks(
        Kernel("roots", "score_arranged_roots", options), blocks, *operands, filters, scores
    )


def tensor_filters(node_rows: int, most_bits: int) -> bool:
    """Whether kernels/roots.cu serves such nodes, if a probe's filter has up to `most_bits` set."""
    return node_rows == 9 and most_bits <= 93
