"""Runs one route's product on random operands: against NumPy, and against the clock."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuiris.backends.cuda.device import Device, OnDevice
from gpuiris.backends.cuda.memory import TILE_ROWS
from gpuiris.backends.cuda.routes import (
    BOUND,
    EXACT,
    ROOTS,
    RUN_STEPS,
    SCREEN,
    Product,
    Survivors,
    score_roots,
)
from gpuiris.backends.reference import count_common, similarity
from gpuiris.core.templates import Array

TRIAL_STEPS = (RUN_STEPS, 8, 5, 4)  # the sieve's, and one for each shape; the last is timed
# How many tiles of queries, and how many of rows. For the roots, the two are numbers of nodes.
# None stands for the card's number of processors.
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
    timed: bool = False,
) -> tuple[Callable[[], None], Callable[[], Array]]:
    """A launch on random operands, with planes of `size` bytes; and the pairs that should pass.

    A `timed` launch lists next to nothing, and is not checked.
    """
    random, count, upload = np.random.default_rng(0), query_tiles * product.lines, device.upload
    if product.kind == SCREEN:
        queries, rows = _noise(random, count, size), _noise(random, row_tiles * TILE_ROWS, size)
        ones = np.bitwise_count(queries).sum(axis=1, dtype=np.int32)
        deviations = 5 if timed else 2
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
    if not timed:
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


def _runs_are_right(device: Device, product: Product, row_tiles: int, survivors: Survivors) -> bool:
    """Of the screen with a table of runs, which are empty, short and long."""
    random, size = np.random.default_rng(0), 32 * product.steps
    count = THOROUGH_TILES[0] + 2
    runs = np.sort(random.integers(row_tiles + 1, size=(count, 2)))
    runs[:3] = (0, row_tiles), (1, 1), (1, 2)
    queries = _noise(random, count * product.lines, size)
    rows, cuts = _noise(random, row_tiles * TILE_ROWS, size), np.full(len(queries), 2 * size + 28)
    operands = device.upload(queries), device.upload(cuts, np.int32)
    tiles, table = device.upload(_tiled(rows, TILE_ROWS)), device.upload(runs, np.uint32)
    product.with_runs().screen_runs(device, *operands, tiles, table, survivors)
    tile, (first, stop) = np.arange(len(rows)) // TILE_ROWS, runs.repeat(product.lines, axis=0).T
    expected = (cuts <= count_common(queries, rows).T) & (first <= tile[:, None])
    expected &= tile[:, None] < stop
    return np.array_equal(_listed(survivors, expected.T.shape), expected.T)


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
    """Whether the route's product equals NumPy's. The input is large enough for each thread block
    to take several units of work, and to go round its ring of stages more than once. The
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
    if not np.array_equal(_listed(survivors, expected.shape), expected):
        return False
    tries_runs = thorough and kind == SCREEN and steps == RUN_STEPS
    return not tries_runs or _runs_are_right(device, product, row_tiles, survivors)


def rate(device: Device, route: str, kind: str) -> float:
    """Bit products a second."""
    query_tiles, row_tiles = TIMED_TILES[kind][0] or device.processors, TIMED_TILES[kind][1]
    if kind == ROOTS:
        launch = _roots_case(device, route, query_tiles, row_tiles)[0]
        products = query_tiles * row_tiles * 16 * 256
    else:
        product = Product.of(route, kind, TRIAL_STEPS[-1])
        size = 32 * product.steps if kind == SCREEN else 1280
        survivors = Survivors.allocate(device, device.processors, 1024)
        launch = _product_case(
            device, product, query_tiles, row_tiles, size, survivors, timed=True
        )[0]
        products = query_tiles * product.lines * row_tiles * TILE_ROWS * 8 * size
        products *= 1 if kind == SCREEN else product.planes
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        launch()
        device.cupy.cuda.get_current_stream().synchronize()
        seconds.append(time.perf_counter() - started)
    return products / min(seconds)
