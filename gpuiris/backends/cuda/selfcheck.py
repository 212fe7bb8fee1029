"""Runs every kernel on a small input and compares it with the reference."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuiris.backends.cuda import FULL, CudaBackend
from gpuiris.backends.protocol import FULL_WEIGHT, LEVELS, Backend, Descent, FilterShape, Patterns
from gpuiris.backends.reference import NumpyBackend
from gpuiris.scores import NO_BAR, Scoring
from gpuiris.templates import Geometry, Templates


def _checks(cuda: CudaBackend) -> Iterator[tuple[str, Any, Any]]:
    reference, random = NumpyBackend(), np.random.default_rng(0)

    def both(call: Callable[[Backend], Any]) -> tuple[Any, Any]:
        return call(cuda), call(reference)

    def noise(*shape: int) -> Any:
        return random.integers(0, 256, shape, np.uint8)

    # More than one tile each way, and more steps than the pipeline has stages.
    geometry = Geometry(8, 205)
    codes = (random.random((260, 8, 205)) < 0.2).cumsum(axis=-1) % 2 == 1
    gallery = Templates.pack(codes, random.random(codes.shape) < 0.95)
    probes, scoring, rows = gallery[::12].rolled(2), Scoring(geometry, 3), slice(3, 260)
    bars = np.full(len(probes), scoring.bar(0.44))
    expected = reference.scan(probes, gallery, rows, scoring, bars).by_pair().columns()
    for name, group in (("filter_full", FULL), ("filter_bound", 2)):
        yield (
            name,
            cuda.scan(probes, gallery, rows, scoring, bars, group).by_pair().columns(),
            expected,
        )
    pairs, raw = np.array([np.arange(len(probes))] * 2), Scoring(geometry, 3, normalised=False)
    bars = np.full(len(probes), NO_BAR)
    yield (
        "score_pairs",
        *both(lambda b: b.score_pairs(probes, gallery, pairs, raw, bars).by_pair().columns()),
    )

    grid, levels = noise(260, 128), noise(259) % LEVELS
    patterns = Patterns(noise(70, 128), noise(70, 128), noise(70, 128))
    cuts = random.integers(235, 265, (2, 70, LEVELS), np.int32)
    passed = both(lambda b: np.unique(b.screen(patterns, grid, levels, cuts), axis=1))
    yield "filter_screen or second_stage", *passed

    shape, shifts = FilterShape(geometry, 6, 11, (0, 2)), np.array([0, -2])
    nodes, expected_nodes = both(lambda b: b.bloom_filters(gallery[:60], shape, shifts))
    yield "bloom_transform", nodes, expected_nodes
    own = nodes[:5]
    roots = nodes[20:57, 1].copy()
    trees = np.tile(nodes, (2, 1, 1, 1)).reshape(40, 6, *nodes.shape[2:])
    weights = random.integers(FULL_WEIGHT // 2, FULL_WEIGHT, 37, np.int32)
    selected, expected_roots = both(lambda b: b.select_roots(own, roots, weights, 4))
    yield "score_roots or select_roots", selected, expected_roots
    for rule in (Descent(), Descent(quick=True, ordered=True, leap=150_000)):
        arguments = (own, trees, selected, rule)
        yield "descend", cuda.descend(*arguments), reference.descend(*arguments)


def first_fault(cuda: CudaBackend) -> str | None:
    """The name of the first kernel that disagrees with the reference."""
    return next((name for name, *results in _checks(cuda) if not np.array_equal(*results)), None)
