"""Every backend against the oracle, and against the reference at sizes that cross tile edges."""

import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
from conftest import ROOT
from helpers import as_dict, bits
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuiris.backends import choose
from gpuiris.backends.protocol import NEVER, UNKNOWN_SIMILARITY, Descent, FilterShape
from gpuiris.backends.reference import NumpyBackend
from gpuiris.backends.sketches import SketchShape
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.bloom.filters import unweighted

REFERENCE = NumpyBackend()
seeds = st.integers(0, 1 << 30)


def scan(backend, probes, gallery, rows, scoring, min_keys, group):
    """A CUDA backend is made to use the bound that it would choose only for a large search."""
    extra = [group] if backend.name == "cuda" else []
    return as_dict(backend.scan(probes, gallery, rows, scoring, min_keys, *extra))


@settings(max_examples=25)
@given(
    seeds,
    st.sampled_from([(0, 3), (3, 0), (1, 1), (2, 9), (7, 12), (9, 104)]),
    st.integers(1, 5),
    st.integers(1, 70),
    st.sampled_from([0, 1, 2, 5, 16, 35]),
    st.booleans(),
    st.sampled_from([0, 0.2, 0.25, 0.37, 0.5, 0.6, 1]),
    st.integers(0, 4),
)
def test_scores_are_the_oracles(
    backend, seed, sizes, rows, columns, shift, normalised, threshold, group
):
    codes, masks = bits(seed, sum(sizes), rows, columns)
    probe_bits, gallery_bits = (
        (codes[: sizes[0]], masks[: sizes[0]]),
        (codes[sizes[0] :], masks[sizes[0] :]),
    )
    probes, gallery = Templates.pack(*probe_bits), Templates.pack(*gallery_bits)
    scoring = Scoring(Geometry(rows, columns), shift, normalised)
    expected = oracle.all_pairs(probe_bits, gallery_bits, shift, normalised)
    listed, no_min_keys = np.indices(sizes).reshape(2, -1), np.full(len(probes), NO_MIN_KEY)
    assert as_dict(backend.score_pairs(probes, gallery, listed, scoring, no_min_keys)) == expected
    matches = {
        pair: (d, n, s)
        for pair, (d, n, s) in expected.items()
        if oracle.is_match(d, n, rows * columns, normalised, threshold)
    }
    min_keys = np.full(len(probes), scoring.min_key(threshold))
    assert scan(backend, probes, gallery, slice(0, sizes[1]), scoring, min_keys, group) == matches


@pytest.mark.parametrize(
    ("probes", "count", "rows", "columns", "shift", "normalised"),
    [
        (8, 511, 3, 67, 2, True),
        (43, 512, 2, 128, 1, False),
        (9, 1025, 5, 24, 16, True),
        (129, 127, 1, 300, 0, False),
        (9, 129, 20, 512, 5, True),
        (9, 103, 64, 256, 2, False),
        (8, 101, 1, 9000, 3, True),
        (300, 140, 1, 40, 1, True),
    ],
)
def test_tile_edges_and_a_min_key_for_each_probe(
    backend, probes, count, rows, columns, shift, normalised
):
    everything = Templates.pack(*bits(count, probes + count + 1, rows, columns))
    searching, gallery = everything[-probes:], everything[: count + 1]
    scoring, span = Scoring(Geometry(rows, columns), shift, normalised), slice(1, count + 1)
    # Each probe's key is the key of one of its own pairs, so a bound with no slack would lose it.
    every = REFERENCE.scan(searching, gallery, span, scoring, np.full(probes, NO_MIN_KEY)).ranked(
        scoring
    )
    min_keys, edge = np.full(probes, NO_MIN_KEY), every[every.ranks() == 1 + every.probe * 7 % 20]
    min_keys[edge.probe] = edge.rank_key(scoring)
    expected = as_dict(every[every.rank_key(scoring) >= min_keys[every.probe]])
    assert expected
    for group in (0, 3) if backend.name == "cuda" else (0,):
        assert scan(backend, searching, gallery, span, scoring, min_keys, group) == expected


def test_the_largest_template_does_not_overflow(backend):
    codes = np.random.default_rng(0).random((3, 1024, 1024)) < 0.5
    codes[1], codes[2] = codes[0], ~codes[0]
    gallery, scoring = Templates.pack(codes, np.ones_like(codes)), Scoring(Geometry(1024, 1024), 0)
    pairs = np.array([[0, 0], [1, 2]])
    for threshold, expected in ((0, 1), (0.999999, 1), (1, 2)):
        min_keys = np.full(3, scoring.min_key(threshold))
        hits = backend.score_pairs(gallery, gallery, pairs, scoring, min_keys).by_pair()
        assert hits.differing.tolist() == [0, 1 << 20][:expected]


def test_few_rows_against_many_probes(backend):
    everything = Templates.pack(*bits(0, 130, 3, 50))
    scoring = Scoring(everything.geometry, 4)
    arguments = (everything, everything, slice(5, 15), scoring, np.full(130, scoring.min_key(0.4)))
    assert as_dict(backend.scan(*arguments)) == as_dict(REFERENCE.scan(*arguments)) != {}


@settings(max_examples=20)
@given(
    seeds,
    st.integers(1, 27),
    st.integers(1, 300),
    st.sampled_from([(512, 32), (1024, 0)]),
    st.booleans(),
)
def test_sketches(backend, seed, rows, columns, sizes, query):
    codes, masks = bits(seed, 5, rows, columns)
    shape, shifts = SketchShape(Geometry(rows, columns), *sizes), np.array([0, -1, columns // 2])
    found = backend.sketch(Templates.pack(codes, masks), shape, shifts, query)
    fill, inverted = np.unpackbits(shape.patterns(query), axis=1, bitorder="little")[
        :, : shape.sampled
    ]
    for index, shift in enumerate(shifts):
        code, mask = (np.roll(a, shift, axis=-1)[:, *shape.positions] for a in (codes, masks))
        expected = np.where(mask, code, fill) ^ inverted
        sketch = np.unpackbits(found.bits[:, index], axis=1, bitorder="little")
        assert (sketch[:, : shape.sampled] == expected).all()
        assert (sketch[:, shape.sampled :] == query).all()
        assert (found.ones[:, index] == expected.sum(axis=1)).all()
        assert (found.seen[:, index] == mask.sum(axis=1)).all()


def test_a_sketch_covers_the_template_evenly_and_the_two_fills_cancel():
    shape = SketchShape(Geometry(20, 512), 1024, 64)
    rows, columns = shape.positions
    assert set(np.bincount(rows)) == {48} and set(np.bincount(columns // 64)) == {120}
    agree = np.unpackbits(~(shape.patterns(True) ^ shape.patterns(False))[0], bitorder="little")
    assert set(np.bincount(rows, agree[: shape.sampled])) == {24}


@settings(max_examples=12)
@given(
    seeds,
    st.integers(1, 9),
    st.integers(1, 20),
    st.integers(9, 70),
    st.sampled_from([2, 4, 16]),
    st.integers(1, 150),
)
def test_forest(backend, seed, height, width, columns, leaves, count):
    codes, masks = bits(seed, count + 5, 10, columns)
    method, shifts = Bloom(height, width, 2, seed % 2, leaves=leaves), np.array([0, -3, 3])
    shape = method.shape(Geometry(10, columns))
    assert shape == FilterShape(Geometry(10, columns), height, width, (0, 10 - height), seed % 2)

    def filters(row, shift=0):
        rotated = (np.roll(array[row], shift, axis=-1) for array in (codes, masks))
        return oracle.bloom_filters(*rotated, height, width, shape.bands, shape.extremes)

    forest = method.build(Templates.pack(codes[5:], masks[5:]), backend)
    probes = backend.bloom_filters(Templates.pack(codes[:5], masks[:5]), shape, shifts)
    for column, values in enumerate(filters(4, 3)):
        words = probes[4, 2, :, column]
        found = np.unpackbits(words[:-1].copy().view(np.uint8), bitorder="little")
        assert (set(np.flatnonzero(found)), words[-1]) == (values, len(values))

    stored = [filters(row) for row in range(5, count + 5)]
    stored += [[set()] * len(stored[0])] * (-count % leaves)
    trees = [stored[first : first + leaves] for first in range(0, count, leaves)]
    wanted = 1 + seed % len(trees)
    weights = forest["weights"] if seed % 3 else unweighted(len(trees))
    selected = backend.select_roots(probes, forest["roots"], weights, wanted)
    starts, random = selected.copy(), np.random.default_rng(seed)
    starts[2, 0] = UNKNOWN_SIMILARITY
    stops = (int(random.choice([NEVER, share * (shape.filters << 16)])) for share in (0.5, 0.06))
    rules = [Descent(), Descent(*(random.random(2) < 0.6).tolist(), *stops)]
    ends = [backend.descend(probes, forest["nodes"], starts, rule) for rule in rules]
    roots = list(map(oracle.union, trees))
    for probe in range(5):
        queries = [filters(probe, shift) for shift in shifts]
        scores = [[oracle.similarity(rotated, root) for rotated in queries] for root in roots]
        ranked = sorted(
            range(len(trees)), key=lambda tree: -(max(scores[tree]) * int(weights[tree]) >> 15)
        )
        best = sorted(ranked[:wanted])
        best_shifts = [scores[tree].index(max(scores[tree])) for tree in best]
        assert selected[:, probe].tolist() == [
            best,
            best_shifts,
            [max(scores[tree]) for tree in best],
        ]
        for rule, found in zip(rules, ends, strict=True):
            assert found[:, probe].T.tolist() == [
                oracle.descend(
                    queries[shift_index],
                    trees[tree],
                    None if root == UNKNOWN_SIMILARITY else root,
                    *rule,
                )
                for tree, shift_index, root in starts[:, probe].T
            ]


@pytest.mark.parametrize(
    ("height", "width", "trees"), [(8, 16, 257), (3, 7, 600), (10, 250, 9), (10, 2000, 9)]
)
def test_many_probes_against_many_roots(backend, height, width, trees):
    everything = Templates.pack(*bits(trees, 2 * trees + 70, 10, max(width, 140)))
    method = Bloom(height, width, 2, leaves=2)
    forest = method.build(everything[70:], REFERENCE)
    probes = method.filters(everything[:70], REFERENCE, np.array([0, -3]))
    assert (probes[:, :, -1].max() > 255) == (width > 255)
    arguments = (probes, forest["roots"], forest["weights"][:-1], 5)
    assert (backend.select_roots(*arguments) == REFERENCE.select_roots(*arguments)).all()


def check_the_cpu_backend():
    """One case of each kernel, for a process with other instructions."""
    import test_searches

    backend = choose("cpu")[0]
    assert "256-bit" in backend.description
    test_tile_edges_and_a_min_key_for_each_probe(backend, 8, 511, 3, 67, 2, True)
    test_many_probes_against_many_roots(backend, 8, 16, 257)
    test_searches.test_screens(backend, test_searches.SCREENS[0])
    test_searches.test_forests(backend, Descent(), 3)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="chooses among x86 instruction sets")
def test_the_cpu_kernels_without_avx512():
    portable = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "NUMBA_NUM_THREADS": "3"}
    # Optimising is half of the time to compile, and no part of what differs.
    environment = os.environ | portable | {"NUMBA_OPT": "0"}
    program = (
        f"import sys; sys.path += [{str(ROOT / 'tests')!r}, {str(ROOT / 'tests/backends')!r}]; "
    )
    program += "import test_primitives; test_primitives.check_the_cpu_backend()"
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
