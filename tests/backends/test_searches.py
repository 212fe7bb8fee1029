"""Batches against blocks, on every backend, with the reference's primitives as the truth."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import as_dict, bits

from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.protocol import Descent, ForestSearch, Request, mirrored
from gpuiris.backends.reference import NumpyBackend
from gpuiris.backends.sketches import LEVELS, Screen, SketchShape, Stage, lagged_agreement
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Templates, count_bits
from gpuiris.gallery.store import Store
from gpuiris.methods.bloom import Bloom

REFERENCE, UNSHIFTED = NumpyBackend(), np.zeros(1, int)
FIRST = 3_000_000_000  # record numbers need more than 31 bits
GALLERY = Templates.pack(*bits(1, 700, 9, 100))
PROBES, SCORING = GALLERY[::29].rotated(1), Scoring(GALLERY.geometry, 4)
STOPS = FIRST + np.arange(len(PROBES)) // 2 * 61
REQUEST = Request(PROBES, SCORING, np.full(len(PROBES), SCORING.min_key(0.35)), STOPS)
EVERY = REFERENCE.scan(PROBES, GALLERY, slice(0, 700), SCORING, np.full(len(PROBES), NO_MIN_KEY))
EVERY = EVERY.offset(0, FIRST)
MET = EVERY[EVERY.gallery < STOPS[EVERY.probe]]
SCREENS = [
    (512, [-4, 0, 4], [0, 3, 7, 9], 2),
    (1280, range(-4, 5), range(10), 0),
    (2048, [0], [0, 9], 4),
]


def blocks(build=lambda templates: {}):
    """Two blocks, of which the first has two parts."""
    parts = [MemoryPart(GALLERY[a:b], FIRST + a) for a, b in ((0, 64), (64, 592), (592, 700))]
    indexes = {part.first: Store(build(part.held)) for part in parts}
    return [Block(run, index_of=lambda part: indexes[part.first]) for run in (parts[:2], parts[2:])]


def test_scans_stop_at_each_probes_own_record(backend):
    found = backend.prepare(REQUEST).scan(blocks())().hits
    assert as_dict(found) == as_dict(MET[MET.rank_key(SCORING) >= REQUEST.min_keys[0]]) != {}


@pytest.mark.parametrize("top", [1, 7, 130])
def test_the_top_k_and_all_that_reach_the_kept_key(backend, top):
    request = replace(REQUEST, min_keys=np.full(len(PROBES), NO_MIN_KEY), top=top)
    found = backend.prepare(request).scan(blocks())().hits
    assert as_dict(found.ranked(SCORING, top)) == as_dict(MET.ranked(SCORING, top))
    assert len(found) < len(MET) / 2
    request = replace(request, kept_key=SCORING.min_key(0.3))
    found = backend.prepare(request).scan(blocks())().hits
    assert as_dict(MET[MET.rank_key(SCORING) >= request.kept_key]).items() <= as_dict(found).items()


def test_mirrored_scoring_gives_the_shifts_of_the_exchanged_pairs(backend):
    min_keys = np.full(100, SCORING.min_key(0.3))
    forward = REFERENCE.scan(GALLERY[:100], GALLERY, slice(0, 100), SCORING, min_keys)
    found = backend.scan(GALLERY[:100], GALLERY, slice(0, 100), mirrored(SCORING), min_keys)
    assert as_dict(found.swapped()) == as_dict(forward) != as_dict(forward.swapped())


@pytest.mark.parametrize("sizes", SCREENS)
def test_screens(backend, sizes):
    size, shifts, groups, lag = sizes
    shapes = SketchShape(GALLERY.geometry, size, 32), SketchShape(GALLERY.geometry, 2048)
    table = np.arange(LEVELS + 1, dtype=np.int32) // 8 + 20
    narrow, wide = (
        Stage(shapes[0], np.array(shifts), table),
        Stage(shapes[1], np.arange(-4, 5), table),
    )
    screen = Screen(narrow, wide, np.array(groups), lag, 500, 100)

    def build(templates):
        rows = [REFERENCE.sketch(templates, shape, UNSHIFTED, False).bits[:, 0] for shape in shapes]
        rows[0][:, -1] = templates.valid_bits % 256
        return {"narrow": rows[0], "wide": rows[1], "bias": templates.valid_bits % 11 - 5}

    index = build(GALLERY)
    queries = [
        REFERENCE.sketch(PROBES, stage.shape, stage.shifts, True) for stage in (narrow, wide)
    ]
    narrow_cuts = screen.narrow_cuts(queries[0], PROBES.valid_bits, lagged_agreement(PROBES, lag))
    wide_cuts, passing = wide.cuts(queries[1], PROBES.valid_bits), set()
    for probe, shift in np.ndindex(len(PROBES), 9):
        group = np.searchsorted(groups, shift, "right") - 1
        first = (
            count_bits(queries[0].bits[probe, group] & index["narrow"]) >= narrow_cuts[probe, group]
        )
        second = count_bits(queries[1].bits[probe, shift] & index["wide"]) + index["bias"]
        numbers = FIRST + np.flatnonzero(first & (second >= wide_cuts[probe, shift]))
        passing |= {(probe, number) for number in numbers[numbers < STOPS[probe]].tolist()}

    found = backend.prepare(REQUEST).screen(blocks(build), screen)()
    matches = as_dict(MET[MET.rank_key(SCORING) >= REQUEST.min_keys[0]])
    assert as_dict(found.hits) == {pair: hit for pair, hit in matches.items() if pair in passing}
    assert found.scored.sum() == len(passing) and 20 < len(found.hits) < len(passing) < len(MET) / 2


@pytest.mark.parametrize(
    ("rule", "count"), [(Descent(), 3), (Descent(True, True), 4), (Descent(), 99)]
)
def test_forests(backend, rule, count):
    method = Bloom(8, 10, 2, leaves=16)
    forests = blocks(lambda templates: method.build(templates, REFERENCE))
    shifts = np.array([0] if count == 99 else [0, 3])
    search = ForestSearch(
        PROBES, method.shape(GALLERY.geometry), shifts, 16, rule, lambda trees: min(count, trees)
    )
    found, expected = (
        b.prepare(REQUEST).search_forests(forests, search)() for b in (backend, REFERENCE)
    )
    assert as_dict(found.hits) == as_dict(expected.hits) and found.compared.any()
    assert as_dict(found.hits).items() <= as_dict(MET).items() and len(found.hits)
    assert (found.scored == expected.scored).all() and (found.compared == expected.compared).all()


@pytest.mark.parametrize("top", [1, 5, 300])
def test_pruning_keeps_the_top_and_the_kept_key(top):
    request = replace(REQUEST, top=top, kept_key=SCORING.min_key(0.3))
    pruned = request.pruned(MET)
    assert as_dict(pruned.ranked(SCORING, top)) == as_dict(MET.ranked(SCORING, top))
    assert as_dict(MET[MET.rank_key(SCORING) >= request.kept_key]).keys() <= as_dict(pruned).keys()
    assert len(pruned) < len(MET)
