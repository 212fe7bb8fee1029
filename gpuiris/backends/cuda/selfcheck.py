"""Runs each kind of search on a small input, and compares it with the reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import numpy as np

from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.cuda import CudaBackend
from gpuiris.backends.cuda.scan import EVERY_SHIFT
from gpuiris.backends.protocol import (
    FULL_WEIGHT,
    Backend,
    Descent,
    FilterShape,
    ForestSearch,
    Found,
    Request,
)
from gpuiris.backends.reference import NumpyBackend
from gpuiris.backends.sketches import LEVELS, Screen, SketchShape, Stage
from gpuiris.backends.spectra import COMPONENTS, Basis, ProbeSpectra, Sifting
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, Geometry, Rows, Templates

ROWS, UNSHIFTED = 140, np.zeros(1, np.int64)


@dataclass(frozen=True)
class _MemoryIndex:
    arrays: dict[str, Array]

    def read(self, name: str, rows: Rows = slice(None)) -> Array:
        return self.arrays[name]


def _comparable(found: Found, request: Request) -> list[Any]:
    hits = found.hits.ranked(request.scoring, request.top)
    return [*hits.columns(), found.scored, found.compared]


def _checks(cuda: CudaBackend) -> Iterator[tuple[str, list[Any], list[Any]]]:
    reference, random = NumpyBackend(), np.random.default_rng(0)
    geometry = Geometry(8, 109)
    codes = (random.random((ROWS, 8, 109)) < 0.2).cumsum(axis=-1) % 2 == 1
    gallery = Templates.pack(codes, random.random(codes.shape) < 0.95)
    probes, scoring = gallery[::20].rotated(2), Scoring(geometry, 3)
    min_keys = np.full(len(probes), scoring.min_key(0.45))
    request = Request(probes, scoring, min_keys, np.arange(len(probes)) * 10 + 90)

    narrow, wide = SketchShape(geometry, 1024, 64), SketchShape(geometry, 1024)
    shape, shifts = FilterShape(geometry, 8, 11, (0,)), np.array([0, -2])
    nodes = reference.bloom_filters(gallery, shape, shifts)
    index = {
        "narrow": reference.sketch(gallery, narrow, UNSHIFTED, False).bits[:, 0],
        "wide": reference.sketch(gallery, wide, UNSHIFTED, False).bits[:, 0],
        "bias": random.integers(-5, 5, ROWS, np.int32),
        "roots": nodes[: ROWS // 4, 1].copy(),
        "nodes": nodes.reshape(-1, *shape.node_shape)[: ROWS // 4 * 6].reshape(
            -1, 6, *shape.node_shape
        ),
        "weights": random.integers(FULL_WEIGHT // 2, FULL_WEIGHT, ROWS // 4, np.int32),
    }
    blocks = [Block([MemoryPart(gallery, 5)], index_of=lambda part: _MemoryIndex(index))]

    def both(request: Request, search: Callable[[Any], Callable[[], Found]]) -> list[list[Any]]:
        backends: tuple[Backend, ...] = (cuda, reference)
        return [_comparable(search(b.prepare(request))(), request) for b in backends]

    best = replace(request, min_keys=np.full(len(probes), NO_MIN_KEY), top=2)
    for name, asked, group in (
        ("exact", request, EVERY_SHIFT),
        ("bound", request, 2),
        ("top K", best, EVERY_SHIFT),
    ):
        found = cuda.prepare(asked).scan(blocks, group)(), reference.prepare(asked).scan(blocks)()
        yield name, _comparable(found[0], asked), _comparable(found[1], asked)

    table = np.arange(LEVELS + 1, dtype=np.int32) // 16
    stages = Stage(narrow, np.array([-3, 0, 3]), table), Stage(wide, np.arange(-3, 4), table)
    screen = Screen(*stages, np.array([0, 2, 5, 7]), 1, 600, 1)
    ours, expected = both(request, lambda batch: batch.screen(blocks, screen))
    yield "screen", ours, expected

    mixes = random.integers(-127, 128, (COMPONENTS, geometry.rows, 2), np.int8)
    basis = Basis(geometry, random.integers(1, 50, COMPONENTS), mixes)
    index["spectra"], spectra = (reference.spectra(each, basis) for each in (gallery, probes))
    yield "spectra", [cuda.spectra(probes, basis)], [spectra]
    with_spectra = [replace(blocks[0], copies={})]  # a block carries the copy of one index only
    sifting = Sifting(basis, 3, 2, 1, 16, (5, 2), range(1), 215, 0, 32)
    sought = ProbeSpectra([spectra], np.arange(len(probes)) != 2, 130)
    sifted = (b.sift(sought, with_spectra, sifting, lambda _: None) for b in (cuda, reference))
    ours, expected = ([np.unique(pairs, axis=1), overfull] for pairs, overfull in sifted)
    yield "sieve", ours, expected

    quick = Descent(quick=True, ordered=True, leap=150_000)
    for search in (
        ForestSearch(probes, shape, shifts, 4, Descent(), lambda trees: 3),
        ForestSearch(probes, shape, shifts, 4, quick, lambda trees: 9),
        ForestSearch(probes, shape, UNSHIFTED, 4, Descent(), lambda trees: trees),
    ):
        everything = Request.of(probes, scoring, best.min_keys)
        ours, expected = both(everything, methodcaller("search_forests", blocks, search))
        yield "forest", ours, expected


def first_fault(cuda: CudaBackend) -> str | None:
    """The first search that disagrees with the reference."""
    for name, ours, expected in _checks(cuda):
        if not all(map(np.array_equal, ours, expected)):
            return name
    return None
