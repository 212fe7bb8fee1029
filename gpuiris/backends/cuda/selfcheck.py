"""Runs every kernel on a small input and compares it with the reference."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpuiris.backends.cuda import FULL, CudaBackend
from gpuiris.backends.protocol import FULL_WEIGHT, LEVELS, Backend, Descent, FilterShape, Patterns
from gpuiris.backends.reference import NumpyBackend
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Geometry, Templates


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
    probes, scoring, rows = gallery[::12].rotated(2), Scoring(geometry, 3), slice(3, 260)
    min_keys = np.full(len(probes), scoring.min_key(0.44))
    expected = reference.scan(probes, gallery, rows, scoring, min_keys).by_pair().columns()
    for name, group in (("filter_full", FULL), ("filter_bound", 2)):
        yield (
            name,
            cuda.scan(probes, gallery, rows, scoring, min_keys, group).by_pair().columns(),
            expected,
        )
    pairs, raw = np.array([np.arange(len(probes))] * 2), Scoring(geometry, 3, normalised=False)
    min_keys = np.full(len(probes), NO_MIN_KEY)
    yield (
        "score_pairs",
        *both(lambda b: b.score_pairs(probes, gallery, pairs, raw, min_keys).by_pair().columns()),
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
