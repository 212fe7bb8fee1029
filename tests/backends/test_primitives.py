"""Every backend against the oracle, and against the reference at sizes that cross tile edges."""

import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
from helpers import as_dict
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuiris.backends.protocol import (
    LEVELS,
    NEVER,
    UNKNOWN_SIMILARITY,
    Descent,
    FilterShape,
    Patterns,
)
from gpuiris.backends.reference import NumpyBackend
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.bloom.filters import unweighted

REFERENCE = NumpyBackend()
seeds = st.integers(0, 1 << 30)


def bits(seed, count, rows, columns):
    """Codes and masks with ties: relatives, copies, periodic codes, and empty and full masks."""
    random, shape = np.random.default_rng(seed), (count, rows, columns)
    flips = random.choice([0.05, 0.2, 0.5], (count, 1, 1))
    codes = (random.random(shape) < flips).cumsum(axis=-1) % 2 == 1
    masks = random.random(shape) < random.choice([0, 0.05, 0.6, 0.9, 1, 1], (count, 1, 1))
    for row in range(1, count):
        kind = random.integers(6)
        if kind == 0:
            codes[row] = np.arange(columns) // 2 % 2 == random.integers(2)
        elif kind < 3:
            noise = random.random((rows, columns)) < 0.25 * (kind - 1)
            codes[row] = np.roll(codes[random.integers(row)], random.integers(-5, 6), -1) ^ noise
    return codes, masks


def scan(backend, probes, gallery, rows, scoring, min_keys, group):
    """A CUDA backend is made to use the bound that it would choose only for a large search."""
    extra = [group] if backend.name == "cuda" else []
    return as_dict(backend.scan(probes, gallery, rows, scoring, min_keys, *extra))


@settings(max_examples=50)
@given(
    seeds,
    st.sampled_from([(0, 3), (3, 0), (1, 1), (2, 9), (7, 12), (9, 104), (101, 9)]),
    st.integers(1, 5),
    st.integers(1, 70),
    st.integers(0, 9),
    st.booleans(),
    st.sampled_from([0, 0.2, 0.25, 0.37, 0.5, 0.6, 1]),
    st.integers(0, 4),
)
def test_scores_are_the_oracles(
    backend, seed, sizes, rows, columns, shift, normalised, threshold, group
):
    codes, masks = bits(seed, sum(sizes), rows, columns)
    own, theirs = (codes[: sizes[0]], masks[: sizes[0]]), (codes[sizes[0] :], masks[sizes[0] :])
    probes, gallery = Templates.pack(*own), Templates.pack(*theirs)
    scoring = Scoring(Geometry(rows, columns), shift, normalised)
    expected = oracle.all_pairs(own, theirs, shift, normalised)
    listed, no_bars = np.indices(sizes).reshape(2, -1), np.full(len(probes), NO_MIN_KEY)
    assert as_dict(backend.score_pairs(probes, gallery, listed, scoring, no_bars)) == expected
    matches = {
        pair: (d, n, s)
        for pair, (d, n, s) in expected.items()
        if oracle.is_match(d, n, rows * columns, normalised, threshold)
    }
    min_keys = np.full(len(probes), scoring.min_key(threshold))
    assert scan(backend, probes, gallery, slice(0, sizes[1]), scoring, min_keys, group) == matches


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize(
    ("probes", "count", "rows", "columns", "shift"),
    [
        (8, 511, 3, 67, 2),
        (43, 512, 2, 128, 1),
        (17, 1025, 5, 24, 16),
        (129, 127, 1, 300, 0),
        (9, 129, 20, 512, 5),
        (9, 103, 64, 256, 2),
        (8, 101, 1, 9000, 3),
        (700, 140, 1, 40, 1),
    ],
)
def test_tile_edges_and_a_bar_for_each_probe(
    backend, probes, count, rows, columns, shift, normalised
):
    everything = Templates.pack(*bits(count, probes + count + 1, rows, columns))
    own, gallery = everything[-probes:], everything[: count + 1]
    scoring, span = Scoring(Geometry(rows, columns), shift, normalised), slice(1, count + 1)
    # Each probe's key is the key of one of its own pairs, so a bound with no slack would lose it.
    every = REFERENCE.scan(own, gallery, span, scoring, np.full(probes, NO_MIN_KEY)).ranked(scoring)
    min_keys, edge = np.full(probes, NO_MIN_KEY), every[every.ranks() == 1 + every.probe * 7 % 90]
    min_keys[edge.probe] = edge.rank_key(scoring)
    expected = as_dict(every[every.rank_key(scoring) >= min_keys[every.probe]])
    assert expected
    for group in (0, 3) if backend.name == "cuda" else (0,):
        assert scan(backend, own, gallery, span, scoring, min_keys, group) == expected


def test_the_largest_template_does_not_overflow(backend):
    codes = np.random.default_rng(0).random((3, 1024, 1024)) < 0.5
    codes[1], codes[2] = codes[0], ~codes[0]
    gallery, scoring = Templates.pack(codes, np.ones_like(codes)), Scoring(Geometry(1024, 1024), 0)
    pairs = np.array([[0, 0], [1, 2]])
    for threshold, expected in ((0, 1), (0.999999, 1), (1, 2)):
        min_keys = np.full(3, scoring.min_key(threshold))
        hits = backend.score_pairs(gallery, gallery, pairs, scoring, min_keys).by_pair()
        assert hits.differing.tolist() == [0, 1 << 20][:expected]


@settings(max_examples=12)
@given(
    seeds,
    st.sampled_from([0, 1, 131, 130]),
    st.sampled_from([0, 1, 300, 513, 1100]),
    st.integers(1, 3),
)
def test_screen(backend, seed, count, rows, vectors):
    random, size = np.random.default_rng(seed), 64 * vectors

    def noise(*shape):
        return random.integers(0, 256, (*shape, size), np.uint8)

    grid, levels = noise(rows + 2), random.integers(0, LEVELS, rows, np.uint8)
    patterns = Patterns(noise(count), noise(count), noise(count))
    patterns.first[1::9], patterns.second[2::9], patterns.codes[3::9] = 0, 0, 255
    # Couples that share all, or most, of their bits.
    for array in (patterns.codes, patterns.first):
        array[1::4], array[3::8, :50] = array[:-1:4], array[2:-1:8, :50]
    stages = np.array([patterns.first, patterns.second])
    taken = np.bitwise_count(stages).sum(axis=2, dtype=int)[..., None]
    cuts = taken / 2 - random.uniform(-0.2, 1, (2, count, LEVELS)) * np.sqrt(taken)
    cuts = cuts.astype(np.int32)
    cuts[0, 4::9, 2], cuts[:, 5::40, 1] = -1, 5000

    expected = []
    for pattern in range(count):
        differing = (patterns.codes[pattern] ^ grid[:rows]) & stages[:, pattern, None]
        counts = np.bitwise_count(differing).sum(axis=2, dtype=int)
        passed = np.flatnonzero((counts <= cuts[:, pattern, levels]).all(axis=0))
        expected += [[pattern, row, counts[1, row]] for row in passed]
    assert sorted(backend.screen(patterns, grid, levels, cuts).T.tolist()) == expected


@settings(max_examples=25)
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
        turned = (np.roll(array[row], shift, axis=-1) for array in (codes, masks))
        return oracle.bloom_filters(*turned, height, width, shape.bands, shape.extremes)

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
        own = [filters(probe, shift) for shift in shifts]
        scores = [[oracle.similarity(turned, root) for turned in own] for root in roots]
        ranked = sorted(
            range(len(trees)), key=lambda tree: -(max(scores[tree]) * int(weights[tree]) >> 15)
        )
        best = sorted(ranked[:wanted])
        places = [scores[tree].index(max(scores[tree])) for tree in best]
        assert selected[:, probe].tolist() == [best, places, [max(scores[tree]) for tree in best]]
        for rule, found in zip(rules, ends, strict=True):
            assert found[:, probe].T.tolist() == [
                oracle.descend(
                    own[place], trees[tree], None if root == UNKNOWN_SIMILARITY else root, *rule
                )
                for tree, place, root in starts[:, probe].T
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


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="chooses among x86 instruction sets")
def test_the_cpu_kernels_without_avx512():
    portable = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "cpu and not avx512"]
    done = subprocess.run(command, env=os.environ | portable, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
