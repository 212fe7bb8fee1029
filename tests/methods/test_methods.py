"""What the inexact methods keep of exhaustive search's result."""

import numpy as np
import pytest
from helpers import cli, pair_set, part, people

import gpuiris
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry
from gpuiris.methods.cascade.screen import Layout
from gpuiris.search.recall import audited_rows, wilson_interval

STANDARD = {"rows": 20, "columns": 512, "rotation": 8}


def matches(result):
    return {row[:1] + row[2:] for row in pair_set(result.hits) if row[-1]}


def recall(probes, method="cascade", least=200, **settings):
    """The share kept of exhaustive's matches, and the method's summary."""
    common = {name: settings[name] for name in settings.keys() - {"recall", "top", "options"}}
    true = matches(gpuiris.identify("g", probes, **common))
    result = gpuiris.identify("g", probes, method=method, **settings)
    assert matches(result) <= true and len(true) >= least
    return len(matches(result)) / len(true), result.summary


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (STANDARD | {"hard": True, "seed": 11}, {}),
        (STANDARD | {"seed": 12}, {"score": "raw"}),
        (STANDARD | {"seed": 13, "rotation": 24}, {}),
        ({"rows": 13, "columns": 331, "hard": True, "seed": 14}, {"max_shift": 7}),
        ({"rows": 64, "columns": 200, "hard": True, "seed": 15}, {"max_shift": 15}),
        ({"rows": 40, "columns": 240, "rotation": 0, "seed": 16}, {"max_shift": 0}),
    ],
)
def test_the_cascade_keeps_its_recall(options, settings, here):
    gpuiris.enroll("g", people(4000, **options))
    kept, summary = recall(people(4000, visit=1, **options), least=1500, **settings)
    assert kept >= 0.999 and summary["workload"]["fraction"] < 0.25
    assert summary["estimated_misses"]["mates"] > 500 and summary["estimated_misses"]["rate"] < 0.01


def test_the_cascade_on_real_eyes(iitd, here):
    gpuiris.enroll("g", iitd)
    # The stricter thresholds put many more of the real mates near them.
    for threshold in (None, 0.3, 0.22):
        kept, summary = recall(iitd, least=3000, threshold=threshold)
        assert kept >= 0.999 and summary["workload"]["fraction"] < 0.25


def _window(random, count, width):
    return ((np.arange(512) - random.integers(512, size=(count, 1))) % 512 < width)[:, None, :]


def _flips(random, rate):
    return random.random((1500, 20, 512)) < rate


HARDSHIPS = {
    "heavily masked": lambda a, random: a | {"masks": a["masks"] & _window(random, 1500, 230)},
    "a few heavily masked": lambda a, random: (
        a
        | {"masks": a["masks"] & (_window(random, 1500, 200) | (random.random((1500, 1, 1)) < 0.9))}
    ),
    "alternate columns masked": lambda a, random: (
        a | {"masks": a["masks"] & (np.arange(512) % 2 == 1)}
    ),
    "speckled": lambda a, random: a | {"codes": a["codes"] ^ _flips(random, 0.18)},
}


@pytest.mark.parametrize("side", ["probes", "gallery", "both"])
@pytest.mark.parametrize("hardship", HARDSHIPS)
def test_the_cascade_is_slower_not_lossy(hardship, side, here):
    random = np.random.default_rng(0)
    gallery, probes = (people(1500, visit=visit, **STANDARD) for visit in (0, 1))
    gpuiris.enroll(
        "g", gallery if side == "probes" else HARDSHIPS[hardship](gallery, random), skip_bad=True
    )
    probes = probes if side == "gallery" else HARDSHIPS[hardship](probes, random)
    kept, _ = recall(probes, threshold=0.37, skip_bad=True, allow_mismatch=True)
    assert kept >= 0.997


def test_unstructured_codes_and_a_loose_threshold(here):
    random = np.random.default_rng(0)
    codes = _flips(random, 0.5)
    gpuiris.enroll("g", codes)
    rates = random.uniform(0.3, 0.41, (4, 1500, 1, 1))
    noisy = np.concatenate([codes ^ _flips(random, rate) for rate in rates])
    probes = np.array([np.roll(code, random.integers(-16, 17), -1) for code in noisy])
    kept, summary = recall(probes, threshold=0.4, least=5000)
    assert kept >= 0.999 and summary["workload"]["fraction"] < 0.25
    kept, summary = recall(probes[:50], threshold=0.487)
    assert kept == summary["workload"]["fraction"] == 1


def test_the_dial_and_the_estimates_tell_the_truth(here):
    arrays = people(3000, **STANDARD)
    gpuiris.enroll("g", arrays)
    probes = people(3000, visit=1, hard=True, **STANDARD)
    (_, loose), (_, strict), (whole, exact) = (recall(probes, recall=r) for r in (0.8, 0.999, 1))
    work = [summary["workload"]["fraction"] for summary in (loose, strict, exact)]
    assert work == sorted(work) and whole == work[2] == 1
    assert loose["estimated_misses"]["interval"][0] > strict["estimated_misses"]["interval"][1]

    kept, _ = recall(probes, "bloom")
    audit = gpuiris.identify("g", probes, method="bloom", audit=5000).summary["audit"]
    assert kept < 0.98 and audit["recall"] == kept and audit["probes"] == 3000
    audit = gpuiris.identify("g", probes, method="bloom", audit=400).summary["audit"]
    assert audit["recall"] == recall(part(probes, audited_rows(400, 0, 3000)), "bloom")[0]
    assert audit["interval"] == wilson_interval(audit["found"], audit["matches"])
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)


def test_the_audit_of_a_deduplication(here):
    gpuiris.enroll("g", people(2000, hard=True, duplicates=0.4, **STANDARD))
    true, result = gpuiris.dedup("g"), gpuiris.dedup("g", method="bloom", audit=2000)
    audit = result.summary["audit"]
    assert (audit["found"], audit["matches"]) == (len(result.pairs), len(true.pairs))
    assert audit["found"] < audit["matches"]
    printed = cli("dedup", "g", "-o", "run", "--method", "cascade", "--audit", 500).stdout
    assert "Estimated miss rate" in printed and "Audit of 500 probes" in printed


@pytest.mark.parametrize("method", ["cascade", "bloom"])
def test_top_k_is_always_full_and_exactly_scored(method, here):
    gpuiris.enroll("g", people(3000, **STANDARD))
    probes = people(200, visit=1, duplicates=0, **STANDARD)
    every = gpuiris.identify("g", probes, top=3000).hits
    scores = dict(zip(zip(every.probe_id, every.gallery_id, strict=True), every.score, strict=True))
    for top in (1, 5, 400):
        hits = gpuiris.identify("g", probes, top=top, method=method).hits
        assert hits.rank.tolist() == list(range(1, top + 1)) * 200
        assert all(scores[hit["probe_id"], hit["gallery_id"]] == hit["score"] for hit in hits)
        assert (
            hits.match.sum()
            >= (0.93 if method == "bloom" else 1) * every.match[every.rank <= top].sum()
        )


@pytest.mark.parametrize("reach", [0, 1, 7, 16, 40])
def test_the_groups_cover_every_shift(reach):
    scoring = Scoring(Geometry(8, 128), reach)
    for groups in range(min(2, reach + 1), 2 * reach + 2):
        assert set(Layout(4, 2, groups).shifts(scoring).ravel()) == set(scoring.shifts)


def test_bloom_keeps_most_identifications_with_a_small_share_of_the_work(here):
    gpuiris.enroll("g", people(8000, **STANDARD))
    kept, summary = recall(people(1000, visit=1, duplicates=0, **STANDARD), "bloom")
    assert kept > 0.95 and summary["workload"]["fraction"] < 0.03


def test_bloom_finds_mates_in_a_probes_own_tree_and_several_in_one_tree(here):
    arrays = people(3000, duplicates=0, **STANDARD)
    copies = [[32, 33], [100, 1600, 1601, 1602, 2999], list(range(7, 3000, 50))]
    for rows in copies:
        for name in ("codes", "masks"):
            arrays[name][rows] = arrays[name][rows[0]]
    gpuiris.enroll("g", arrays)
    expected = gpuiris.dedup("g", threshold=0.2).pairs
    assert len(expected) == 1 + 10 + 60 * 59 // 2
    assert list(gpuiris.dedup("g", threshold=0.2, method="bloom").pairs) == list(expected)
    hits = gpuiris.identify("g", part(arrays, [32, 100, 7]), threshold=0.2, method="bloom").hits
    assert len(hits) == 67


def test_bloom_finds_the_mates_in_trees_of_heavily_masked_records(here):
    arrays = people(3000, duplicates=0, **STANDARD)
    arrays["masks"][:64] &= np.arange(512) < 256
    gpuiris.enroll("g", arrays)
    kept, _ = recall(people(64, visit=1, duplicates=0, **STANDARD), "bloom", least=40)
    assert kept > 0.8


def test_emptied_trees_do_not_crowd_out_the_others(here):
    arrays = people(3000, duplicates=0, **STANDARD)
    gpuiris.enroll("g", arrays)
    gpuiris.remove("g", arrays["ids"][1000:])
    assert recall(people(1000, visit=1, duplicates=0, **STANDARD), "bloom")[0] > 0.95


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
