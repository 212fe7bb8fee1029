"""Checks each route against NumPy, times those that pass, and chooses among them.

The first use of a card tries the routes in another process, since a kernel that faults or hangs
takes its process's CUDA context with it. The outcome is remembered beside CuPy's cache. Each
process then checks again, on a small input, every product that it uses.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from gpuiris.backends.cuda.device import Device, OnDevice, kernel_folder
from gpuiris.backends.cuda.memory import TILE_ROWS
from gpuiris.backends.cuda.routes import (
    BOUND,
    EXACT,
    KINDS,
    ROOTS,
    SCREEN,
    Product,
    Survivors,
    possible_routes,
    score_roots,
)
from gpuiris.backends.installation import cupy_cache_folder, import_cupy
from gpuiris.backends.reference import count_common, similarity
from gpuiris.core.errors import FaultyKernelError
from gpuiris.core.files import write_json
from gpuiris.core.progress import log
from gpuiris.core.templates import Array

# For each kind and route: bit products a second, or why it cannot be used.
Outcomes: TypeAlias = dict[str, dict[str, float | str]]

WRONG = "gives wrong results"
TRIAL_SECONDS = 90  # for the other process, compilation included
TRIAL_STEPS = (8, 5, 4)  # one length for each shape of hopper.cu's screen; the last is timed
# Tiles of queries and of rows; for the roots, nodes of each. None is one for each processor.
THOROUGH_TILES = (9, 32)
TIMED_TILES = {SCREEN: (None, 512), BOUND: (32, 128), EXACT: (32, 128), ROOTS: (4096, 4096)}


def _tiled(bits: Array, lines: int) -> Array:
    return np.ascontiguousarray(bits.reshape(-1, lines, bits.shape[1] // 16, 16).swapaxes(1, 2))


def _noise(random: np.random.Generator, count: int, size: int) -> Array:
    return random.integers(0, 256, (count, size), np.uint8)


def _listed(survivors: Survivors, shape: tuple[int, ...]) -> Array:
    """How often each pair was listed."""
    found, counts, times = survivors.found.get(), survivors.counts.get(), np.zeros(shape, int)
    for pairs, count in zip(found, counts, strict=True):
        np.add.at(times, tuple(pairs[:count].T), 1)
    return times


def _product_case(
    device: Device,
    product: Product,
    query_tiles: int,
    row_tiles: int,
    size: int,
    survivors: Survivors,
) -> tuple[Callable[[], None], Callable[[], Array]]:
    """A launch on random operands, with planes of `size` bytes; and the pairs that should pass."""
    random, count, upload = np.random.default_rng(0), query_tiles * product.lines, device.upload
    if product.kind == SCREEN:
        queries, rows = _noise(random, count, size), _noise(random, row_tiles * TILE_ROWS, size)
        ones = np.bitwise_count(queries).sum(axis=1, dtype=np.int32)
        deviations = 2 if row_tiles < 100 else 5  # a timed launch lists next to nothing
        cuts = ((ones + deviations * np.sqrt(ones)) / 2).astype(np.int32)
        tiles = upload(_tiled(rows, TILE_ROWS))
        launch = partial(
            product.screen, device, upload(queries), upload(cuts), count, tiles, survivors
        )
        return launch, lambda: count_common(queries, rows) >= cuts[:, None]

    queries = _noise(random, count, product.planes * size)
    rows = _noise(random, row_tiles * TILE_ROWS, 3 * size)
    query_valid, row_valid = (
        random.integers(9 * size, 10 * size, len(a), np.int32) for a in (queries, rows)
    )
    fractions, expected = np.full(count, 1e6, np.float32), np.empty(0)
    if row_tiles < 100:
        differing = count_common(queries[:, : 2 * size], rows[:, : 2 * size]).astype(np.float64)
        valid = np.minimum(query_valid[:, None], row_valid).astype(np.float64)
        if product.kind == EXACT:
            valid = count_common(queries[:, 2 * size :], rows[:, 2 * size :]).astype(np.float64)
        keys = (valid - 2 * differing) * np.abs(valid - 2 * differing) / valid
        # Each query's fraction lies in the widest gap among its best keys, clear of any rounding.
        best = np.sort(keys, axis=1)[:, -12:]
        gap = np.arange(count), np.diff(best, axis=1).argmax(axis=1)
        fractions = ((best[:, :-1] + best[:, 1:])[gap] / 2).astype(np.float32)
        expected = keys > fractions[:, None]
    operands = upload(_tiled(queries, product.lines)), upload(fractions), upload(query_valid)
    tiles = upload(_tiled(rows, TILE_ROWS))
    launch = partial(product.scan, device, operands, tiles, upload(row_valid), True, survivors)
    return launch, lambda: expected


def _roots_case(device: Device, route: str, probes: int, roots: int) -> tuple[Any, ...]:
    """A launch on random nodes, the scores that it fills, and the nodes."""
    random = np.random.default_rng(0)
    nodes = random.integers(0, 1 << 32, (probes + roots, 9, 16), np.uint32)
    nodes[:probes] &= np.roll(nodes[:probes], 1) & np.roll(nodes[:probes], 2)
    nodes[::5, :, 3] = 0
    nodes[:, -1] = np.bitwise_count(nodes[:, :-1]).sum(axis=1)
    scores: OnDevice = device.empty((probes, roots), np.int32)
    operands = device.upload(nodes[:probes]), device.upload(nodes[probes:]), scores
    return partial(score_roots, device, route, *operands), scores, nodes


def is_right(device: Device, route: str, kind: str, steps: int, thorough: bool = False) -> bool:
    """Each block takes several units, and goes round its ring of stages more than once. The
    `thorough` check occupies the whole card."""
    if kind == ROOTS:
        launch, scores, nodes = _roots_case(device, route, 70, 141)
        launch()
        return np.array_equal(scores.get(), similarity(nodes[:70, None], nodes[70:]))
    product = Product.of(route, kind, steps)
    query_tiles, row_tiles = THOROUGH_TILES if thorough else (1, 19) if kind == SCREEN else (2, 2)
    survivors = Survivors.allocate(device, device.processors if thorough else 2, 1 << 15)
    size = 32 * steps if kind == SCREEN else 256
    launch, passing = _product_case(device, product, query_tiles, row_tiles, size, survivors)
    launch()
    expected = passing()
    return np.array_equal(_listed(survivors, expected.shape), expected)


def _rate(device: Device, route: str, kind: str) -> float:
    """Bit products a second."""
    query_tiles, row_tiles = TIMED_TILES[kind][0] or device.processors, TIMED_TILES[kind][1]
    if kind == ROOTS:
        launch = _roots_case(device, route, query_tiles, row_tiles)[0]
        products = query_tiles * row_tiles * 16 * 256
    else:
        product = Product.of(route, kind, TRIAL_STEPS[-1])
        size = 32 * product.steps if kind == SCREEN else 1280
        survivors = Survivors.allocate(device, device.processors, 1024)
        launch = _product_case(device, product, query_tiles, row_tiles, size, survivors)[0]
        products = query_tiles * product.lines * row_tiles * TILE_ROWS * 8 * size
        products *= 1 if kind == SCREEN else product.planes
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        launch()
        device.cupy.cuda.get_current_stream().synchronize()
        seconds.append(time.perf_counter() - started)
    return products / min(seconds)


def _reason(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


def try_routes(wanted: list[list[str]]) -> None:
    """The other process: print a line of JSON for each (kind, route). Stop at the first error,
    after which the device may be unusable."""
    device = Device(import_cupy())
    for kind, route in wanted:
        try:
            lengths = TRIAL_STEPS if kind == SCREEN else (0,)
            right = all(is_right(device, route, kind, steps, thorough=True) for steps in lengths)
            print(json.dumps(_rate(device, route, kind) if right else WRONG), flush=True)
        except Exception as error:  # compilers and drivers fail in many ways
            print(json.dumps(f"fails: {_reason(error)}"), flush=True)
            return


def _trial_command(wanted: list[list[str]]) -> list[str]:
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from {__name__} import try_routes; try_routes({wanted!r})"
    )
    return [sys.executable, "-c", program]


def _tried_apart(architecture: int) -> Outcomes:
    wanted = [[kind, route] for kind in KINDS for route in possible_routes(architecture, kind)]
    outcomes: Outcomes = {kind: {} for kind in KINDS}
    while wanted:
        try:
            done = subprocess.run(
                _trial_command(wanted), capture_output=True, timeout=TRIAL_SECONDS
            )
            printed, ending = done.stdout, "crashes" if done.returncode else None
        except subprocess.TimeoutExpired as expired:
            printed, ending = expired.stdout or b"", "hangs"
        results = [json.loads(line) for line in printed.splitlines()]
        # The process may only have been slow. A route is blamed when it was the first to be tried.
        for result in results or [ending or "crashes"]:
            kind, route = wanted.pop(0)
            outcomes[kind][route] = result
    return outcomes


def remembered_outcomes(device: Device) -> Outcomes:
    """Of the trials on this model of card, with these kernels and this CuPy."""
    sources = b"".join(path.read_bytes() for path in sorted(kernel_folder().glob("*.cu*")))
    facts = f"{device.name} {device.cupy.__version__} {device.cupy.cuda.runtime.driverGetVersion()}"
    name = xxhash.xxh3_64_hexdigest(sources + facts.encode())
    path = Path(cupy_cache_folder(), f"gpuiris-routes-{name}.json")
    with suppress(OSError, ValueError):
        stored: Outcomes = json.loads(path.read_bytes())
        return stored
    log.info(f"Checking and timing the kernels on the {device.name}; this happens once.")
    outcomes = _tried_apart(device.architecture)
    if not any(isinstance(rate, float) for rates in outcomes.values() for rate in rates.values()):
        return {}  # a card in exclusive mode admits no second process; this one's checks remain
    with suppress(OSError):
        write_json(path, outcomes)
    return outcomes


class Routes:
    """Chooses each product's route: the fastest that passes its check in this process.

    Routes without an outcome come last, in the order of their likely speed.
    """

    def __init__(self, device: Device, outcomes: Outcomes) -> None:
        self._device = device
        self.outcomes: Outcomes = {
            kind: dict.fromkeys(possible_routes(device.architecture, kind), 0.0)
            | outcomes.get(kind, {})
            for kind in KINDS
        }
        self._chosen: dict[tuple[str, int], str] = {}

    def _ranked(self, kind: str) -> list[str]:
        rates = {r: rate for r, rate in self.outcomes[kind].items() if not isinstance(rate, str)}
        return sorted(rates, key=lambda route: -rates[route])

    def route(self, kind: str, steps: int = 0) -> str:
        while (kind, steps) not in self._chosen:
            if not (ranked := self._ranked(kind)):
                raise FaultyKernelError(
                    f"No CUDA kernel for `{kind}` works on the {self._device.name} "
                    f"({self._describe(kind)}). Use --backend cpu, and report this."
                )
            try:
                fault = None if is_right(self._device, ranked[0], kind, steps) else WRONG
            except MemoryError:
                raise
            except Exception as error:  # compilers and drivers fail in many ways
                fault = f"fails: {_reason(error)}"
            if fault:
                log.warning(f"The {ranked[0]} kernel for `{kind}` {fault}; it is passed over.")
                self.outcomes[kind][ranked[0]] = fault
            else:
                self._chosen[kind, steps] = ranked[0]
        return self._chosen[kind, steps]

    def product(self, kind: str, steps: int = 0) -> Product:
        return Product.of(self.route(kind, steps), kind, steps)

    def _describe(self, kind: str) -> str:
        outcomes, ranked = self.outcomes[kind], self._ranked(kind)
        working = [f"{r} {outcomes[r]:.2g} bit products/s" if outcomes[r] else r for r in ranked]
        return ", ".join(working + [f"{r} {why}" for r, why in outcomes.items() if r not in ranked])

    def summary(self) -> str:
        """The routes in use, and any that are passed over."""
        used = dict.fromkeys(route for kind in KINDS for route in self._ranked(kind)[:1])
        faults = [
            f"{route} {why} for `{kind}`"
            for kind, outcomes in self.outcomes.items()
            for route, why in outcomes.items()
            if isinstance(why, str)
        ]
        return ", ".join([" and ".join(used), *faults])

    def details(self) -> str:
        return "; ".join(f"{kind}: {self._describe(kind)}" for kind in KINDS)
