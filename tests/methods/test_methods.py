"""What the inexact methods keep of exhaustive search's result."""

import json
import tempfile
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from fitted import CPU, STANDARD, eyes, setup_on
from helpers import as_dict, cli, part, people

import gpuiris
from bench.galleries import write_gallery
from bench.recall import SPOILERS, THRESHOLDS, kept
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.methods.cascade import Cascade, rule
from gpuiris.methods.planted import plant
from gpuiris.search.recall import _plant_and_search, audited_rows, wilson_interval
from gpuiris.search.runners import find_hits, find_pairs
from gpuiris.search.tasks import ProbeRange, search_segments


def mates_kept(setup, probes, least=400):
    """The share found of the matches of probe i with record i, and the share of the work."""
    gallery, goal, same = setup.gallery, setup.goal, np.array([np.arange(len(probes))] * 2)
    enrolled = gallery.segment(0).templates()
    true = as_dict(
        CPU.score_pairs(probes, enrolled, same, goal.scoring, goal.min_keys(len(probes)))
    )
    batch = ProbeRange(0, len(probes), probes)
    outcome = search_segments(gallery, CPU, goal, setup.method, batch, range(1))
    found, work = as_dict(outcome.hits[outcome.hits.probe == outcome.hits.gallery]), outcome.work
    assert found.items() <= true.items() and len(true) >= least
    whole = work["pairs"] * len(goal.scoring.shifts) * gallery.geometry.bits
    return len(found) / len(true), work["bit_comparisons"] / whole


def matches(result):
    return {
        (hit["probe_id"], hit["gallery_id"], hit["score"]) for hit in result.hits if hit["match"]
    }


def recall(probes, method, least=200, **settings):
    """The share kept of exhaustive's matches, and the method's summary."""
    true = matches(gpuiris.identify("g", probes))
    result = gpuiris.identify("g", probes, method=method, **settings)
    assert matches(result) <= true and len(true) >= least
    return len(matches(result)) / len(true), result.summary


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (STANDARD | {"hard": True}, {}),
        (STANDARD, {"normalised": False}),
        ({"rows": 13, "columns": 331, "hard": True}, {"max_shift": 7, "threshold": 0.32}),
        ({"rows": 64, "columns": 200, "hard": True}, {"max_shift": 15}),
        ({"rows": 40, "columns": 240, "rotation": 0}, {"max_shift": 0}),
    ],
)
def test_the_cascade_keeps_its_recall(options, settings, here):
    setup = setup_on(Cascade, here / "g", eyes(1200, **options), **{"threshold": 0.35} | settings)
    share, work = mates_kept(setup, eyes(1200, visit=1, **options))
    assert share >= 0.999 and work < 0.25


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standard") / "g"
    return setup_on(Cascade, folder, eyes(1200, **STANDARD), 0.37)


def spoiled(templates, kind):
    return Templates.pack(*SPOILERS[kind](*templates.unpack(), np.random.default_rng(0)))


@pytest.mark.parametrize("kind", SPOILERS)
def test_spoiled_probes_make_the_cascade_slower_not_lossy(kind, standard):
    assert mates_kept(standard, spoiled(eyes(1200, visit=1, **STANDARD), kind))[0] >= 0.998


@pytest.mark.parametrize("kind", ["half masked", "alternate columns masked", "noisy sensor"])
def test_so_does_a_spoiled_gallery(kind, here):
    setup = setup_on(Cascade, here / "g", spoiled(eyes(1200, **STANDARD), kind)[:500], 0.37)
    probes = eyes(1200, visit=1, **STANDARD)[:500]
    assert mates_kept(setup, probes, 100)[0] >= 0.998
    assert mates_kept(setup, spoiled(probes, kind), 20)[0] >= 0.998


def test_probes_of_a_rougher_texture_than_the_screen_was_tuned_on(standard, here):
    random = np.random.default_rng(0)
    codes = random.random((500, 20, 512)) < 0.5
    write_gallery(here / "g", Templates.pack(codes, np.ones_like(codes)), 500)
    noisy = np.roll(codes ^ (random.random(codes.shape) < 0.35), 3, axis=-1)
    method = Cascade.fit(standard.gallery, CPU, standard.goal, {"queries": 12})
    setup = replace(standard, gallery=gpuiris.Gallery("g"), method=method)
    assert rule.offsets(setup.goal.scoring, setup.method.queries)[16 - 3] != 0
    assert mates_kept(setup, Templates.pack(noisy, np.ones_like(codes)))[0] >= 0.998


def test_heavy_masks_are_searched_exactly_and_together(standard, here, small_segments):
    codes, masks = eyes(1200, **STANDARD)[np.arange(600) % 300].unpack()
    masks[::7] &= np.arange(512) < 100
    write_gallery(here / "g", Templates.pack(codes, masks), 600)
    setup = replace(standard, gallery=gpuiris.Gallery("g"))
    assert setup.method.unindexed(setup.gallery.valid_bits(np.arange(0, 600, 7))).all()
    found = as_dict(find_pairs(setup))
    assert set(found) == {(row, row + 300) for row in range(300)}
    probes = setup.gallery.templates(np.arange(200))
    assert set(as_dict(find_hits(setup, probes))) == {
        (p, p + k) for p in range(200) for k in (0, 300)
    }


def test_the_cascade_on_real_eyes(iitd):
    with np.load(iitd) as real:
        templates = Templates.pack(real["codes"], real["masks"])
    with tempfile.TemporaryDirectory() as folder:
        setup = setup_on(Cascade, Path(folder, "g"), templates, THRESHOLDS[iitd.stem[5:]])
        for kind in ("rotated past the limit", "reflections"):
            found, true = kept(setup, spoiled(templates[::12], kind))
            assert found >= 0.998 * true > 100


def test_unstructured_codes_and_a_loose_threshold(here):
    codes = np.random.default_rng(0).random((1200, 20, 512)) < 0.5
    templates = Templates.pack(codes, np.ones_like(codes))
    setup = setup_on(Cascade, here / "g", templates, 0.4)
    share, work = mates_kept(setup, plant(templates, CPU, setup.goal, 77, speckled=True)[0])
    assert share >= 0.997 and work < 0.25
    assert setup_on(Cascade, here / "loose", templates[:300], 0.487).method.exact


def test_sizes_can_be_pinned_and_come_back_from_a_record(standard):
    arguments = (standard.gallery, CPU, standard.goal)
    pinned = Cascade.fit(*arguments, {"bits": 1536, "queries": 17, "wide_bits": 4096})
    assert (pinned.bits, pinned.queries, pinned.wide_bits) == (1536, 17, 4096)
    assert Cascade.restore(json.loads(json.dumps(asdict(pinned))), *arguments) == pinned
    assert (
        Cascade.restore({"recall": 0.999, "cells": 19, "groups": 8}, *arguments) == standard.method
    )
    assert Cascade.restore({"recall": 0.999, "cells": 0}, *arguments).exact
    with pytest.raises(InputError, match="multiple of 256"):
        Cascade.fit(*arguments, {"bits": 1000})


def test_the_miss_estimate_outlasts_appends_and_not_removals(here, small_segments, monkeypatch):
    planted = []

    def noting(setup, position, seed):
        planted.append(position)
        return _plant_and_search(setup, position, seed)

    def estimate():
        found = gpuiris.identify("g", people(2, visit=1), method="bloom", threshold=0.3)
        return found.summary["estimated_misses"]

    monkeypatch.setattr("gpuiris.search.recall.PLANTED_ROWS", 64)
    monkeypatch.setattr("gpuiris.search.recall._plant_and_search", noting)
    arrays = people(330)
    gpuiris.enroll("g", arrays)
    first = estimate()
    gpuiris.enroll("g", people(10, seed=1))
    assert estimate() == first and first["mates"] and planted == [0, 1]
    gpuiris.remove("g", arrays["ids"][260])
    estimate()
    assert planted == [0, 1, 1]


def test_the_recall_setting_and_the_estimates_tell_the_truth(here):
    gpuiris.enroll("g", people(1200, **STANDARD))
    probes = people(500, visit=1, hard=True, **STANDARD)
    loose, strict, exact = (
        gpuiris.identify("g", part(probes, slice(20)), method="cascade", recall=r).summary
        for r in (0.8, 0.999, 1)
    )
    work = [summary["workload"]["fraction"] for summary in (loose, strict, exact)]
    assert work == sorted(work) and work[2] == 1
    assert (
        0.25 > loose["estimated_misses"]["interval"][0] > strict["estimated_misses"]["interval"][1]
    )
    assert strict["estimated_misses"]["mates"] > 500 and strict["estimated_misses"]["rate"] < 0.004

    share, summary = recall(probes, "bloom", audit=5000)
    assert share < 0.98 and (summary["audit"]["recall"], summary["audit"]["probes"]) == (share, 500)
    audit = gpuiris.identify("g", probes, method="bloom", audit=100).summary["audit"]
    assert audit["recall"] == recall(part(probes, audited_rows(100, 0, 500)), "bloom", 40)[0]
    assert audit["interval"] == wilson_interval(audit["found"], audit["matches"])
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_the_audit_of_a_deduplication(here):
    gpuiris.enroll("g", people(1000, hard=True, duplicates=0.4, **STANDARD))
    true, result = gpuiris.dedup("g"), gpuiris.dedup("g", method="bloom", audit=1000)
    audit = result.summary["audit"]
    assert (audit["found"], audit["matches"]) == (len(result.pairs), len(true.pairs))
    assert audit["found"] < audit["matches"]
    printed = cli("dedup", "g", "-o", "run", "--method", "bloom", "--audit", 50).stdout
    assert "Estimated miss rate" in printed and "Audit of 50 probes" in printed


@pytest.mark.parametrize("method", ["cascade", "bloom"])
def test_top_k_is_always_full_and_exactly_scored(method, here):
    gpuiris.enroll("g", people(3000, rows=16, columns=256))
    probes = people(40, visit=1, duplicates=0, rows=16, columns=256)
    every = gpuiris.identify("g", probes, top=3000).hits
    scores = dict(zip(zip(every.probe_id, every.gallery_id, strict=True), every.score, strict=True))
    for top in (1, 5, 400):
        result = gpuiris.identify("g", probes, top=top, method=method)
        hits = result.hits
        assert top == 400 or result.summary["workload"]["fraction"] < 0.5
        assert hits.rank.tolist() == list(range(1, top + 1)) * 40
        assert all(scores[hit["probe_id"], hit["gallery_id"]] == hit["score"] for hit in hits)
        assert (
            hits.match.sum()
            >= (0.93 if method == "bloom" else 1) * every.match[every.rank <= top].sum()
        )


@pytest.mark.parametrize(
    ("max_shift", "queries", "lag"), [(0, 1, 0), (16, 12, 1), (16, 33, 0), (7, 4, 2)]
)
def test_the_queries_lie_at_the_limits_and_near_every_shift(max_shift, queries, lag):
    scoring = Scoring(Geometry(8, 128), max_shift)
    offsets = rule.offsets(scoring, queries)
    assert offsets[0] == offsets[-1] == 0 and np.abs(offsets).max() == lag
    assert set(np.arange(-max_shift, max_shift + 1) + offsets) == set(
        rule.query_shifts(scoring, queries)
    )


@pytest.fixture(scope="module")
def population():
    return people(3000, duplicates=0, **STANDARD)


def bloom_finds(count, **settings):
    """The share of the first `count` eyes that a second capture finds, of those that match."""
    probes = people(count, visit=1, duplicates=0, **STANDARD)
    return recall(probes, "bloom", least=0.6 * count, **settings)


def test_bloom_finds_mates_in_a_probes_own_tree_and_several_in_one_tree(population, here):
    arrays = deepcopy(population)
    copies = [[32, 33], [100, 1600, 1601, 1602, 2999], list(range(7, 3000, 50))]
    for rows in copies:
        for name in ("codes", "masks"):
            arrays[name][rows] = arrays[name][rows[0]]
    gpuiris.enroll("g", arrays)
    assert len(gpuiris.dedup("g", threshold=0.2, method="bloom").pairs) == 1 + 10 + 60 * 59 // 2
    hits = gpuiris.identify("g", part(arrays, [32, 100, 7]), threshold=0.2, method="bloom").hits
    assert len(hits) == 67


def test_bloom_finds_the_mates_in_trees_of_heavily_masked_records(population, here):
    arrays = deepcopy(population)
    arrays["masks"][:64] &= np.arange(512) < 256
    gpuiris.enroll("g", arrays)
    assert bloom_finds(64)[0] > 0.8


def test_bloom_keeps_most_identifications_with_little_work_and_after_removals(population, here):
    gpuiris.enroll("g", population)
    share, summary = bloom_finds(300)
    assert share > 0.95 and summary["workload"]["fraction"] < 0.03
    gpuiris.remove("g", population["ids"][1000:])  # emptied trees must not crowd out the others
    assert bloom_finds(300)[0] > 0.95


def test_index_keeps_its_settings_and_replaces_the_old_forest(here):
    gpuiris.enroll("g", people(100))
    gpuiris.index("g", "bloom")
    assert (
        "height: 10"
        in cli("index", "g", "--method", "bloom", "--set", "height=10", "--set", "share=0.5").stdout
    )
    assert gpuiris.info("g")["side_files"]["bloom"] == 1
    gpuiris.enroll("g", people(10, seed=1))
    used = gpuiris.dedup("g", method="bloom").summary["method_settings"]
    assert (used["height"], used["share"]) == (10, 0.5)
