"""Nobody is accused by an artefact, and true duplicates still are."""

import numpy as np
import pytest
from helpers import TWICE, part, people, real_eyes, rows_of

import gpuiris
from bench.doubts import SHARES, spoiled

KINDS = tuple(SHARES)


def subject_pairs(table):
    return set(zip(table.subject_a, table.subject_b, strict=True))


def test_real_eyes_with_every_kind_of_artefact(iitd, here):
    arrays = real_eyes(iitd)
    rows = np.random.default_rng(7).permutation(len(arrays["ids"]))[: 50 * len(KINDS)]
    for kind, chosen in zip(KINDS, np.split(rows, len(KINDS)), strict=True):
        arrays = spoiled(arrays, kind, chosen)
    gpuiris.enroll("g", arrays, skip_bad=True, allow_mismatch=True)
    result = gpuiris.dedup("g")
    accused = subject_pairs(result.duplicates)
    assert accused >= TWICE and len(accused - TWICE) <= 2 and len(result.doubtful) > 2000


def test_real_eyes_of_which_a_tenth_have_lost_their_masks(iitd, here):
    arrays = real_eyes(iitd)
    count = len(arrays["ids"])
    rows = np.random.default_rng(11).choice(count, count // 10, replace=False)
    gpuiris.enroll("g", spoiled(arrays, "no mask", rows))
    accused = subject_pairs(gpuiris.dedup("g").duplicates)
    assert accused >= TWICE and len(accused - TWICE) <= 2


def test_few_true_pairs_of_real_eyes_are_doubted(iitd, here):
    """Without labels, so that the captures of one eye are tested too."""
    arrays = real_eyes(iitd)
    gpuiris.enroll("g", {name: arrays[name] for name in ("codes", "masks")})
    doubts = gpuiris.dedup("g").pairs.doubt
    assert len(doubts) > 4900 and (doubts != "").mean() < 0.005


@pytest.fixture(scope="module")
def unrelated():
    return people(800, rows=20, columns=512, duplicates=0, seed=2)


@pytest.mark.parametrize("kind", ["eyelid", "stripes", "lens", "wide lens"])
def test_a_doubted_pair_is_kept_but_accuses_and_clears_nobody(kind, unrelated, here):
    arrays = spoiled(unrelated, kind, np.arange(100, 140))
    gpuiris.enroll("g", arrays)
    result = gpuiris.dedup("g", "run")
    assert len(result.pairs) > 700 and (result.pairs.doubt != "").all()
    assert not rows_of("run/duplicates.csv") and not rows_of("run/clusters.csv")
    assert len(rows_of("run/doubtful.csv")) == 20 * 19 // 2
    assert set(result.status.status[100:140]) == {"inconclusive"}
    assert set(result.subjects.decision[50:70]) == {"review"}
    assert "review" not in result.subjects.decision[70:]

    newcomers = people(5, rows=20, columns=512, seed=9)
    for name in ("codes", "masks"):
        newcomers[name][0] = unrelated[name][0]
    probes = spoiled(newcomers, kind, np.arange(1, 5))
    for top in (None, 1):
        found = gpuiris.identify("g", probes, top=top, allow_mismatch=True)
        assert found.status.status.tolist() == ["match"] + ["inconclusive"] * 4
        assert ((found.hits.doubt != "") == (found.hits.probe_id != probes["ids"][0])).all()


def test_a_blurred_capture_of_an_enrolled_eye_is_not_cleared(unrelated, here):
    gpuiris.enroll("g", unrelated)
    probes = spoiled(part(unrelated, slice(60)), "blur", np.arange(20))
    status = gpuiris.identify("g", probes).status.status
    assert "no_match" not in status and "inconclusive" in status[:20]


@pytest.mark.parametrize("hard", [False, True])
def test_one_person_enrolled_fifty_times_is_a_duplicate(hard, here):
    size = {"rows": 20, "columns": 512, "hard": hard}
    again = people(100, captures=50, seed=3, **size)
    again["subjects"] = np.array([f"again-{capture}" for capture in range(50)] * 2)
    gpuiris.enroll("g", people(600, duplicates=0, **size), again)
    result = gpuiris.dedup("g")
    assert result.clusters.cluster.tolist() == [1] * 50
    assert (result.pairs.doubt != "").mean() < 0.02


@pytest.mark.parametrize("kind", ["stripes", "lens"])
def test_a_crowd_is_set_aside_and_stops_nothing(kind, here, monkeypatch):
    monkeypatch.setattr("gpuiris.search.crowds.MAX_CROWD", 100)
    monkeypatch.setattr("gpuiris.search.crowds.LEAST_PAIRS", 0)
    monkeypatch.setattr("gpuiris.search.crowds.FIRST_SAMPLE", 128)
    clean = people(1200, rows=20, columns=256, duplicates=0.1, seed=4)
    crowd = np.arange(900, 1200)
    arrays = spoiled(clean, kind, crowd)
    gpuiris.enroll("clean", part(clean, slice(900)))
    gpuiris.enroll("g", arrays, allow_mismatch=True)
    gpuiris.identify("g", part(clean, [0]))  # the calibration lists more pairs than this limit
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 30_000)  # the crowd has 44,850
    result = gpuiris.dedup("g", "run")
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 1 << 30)
    expected = gpuiris.dedup("clean", threshold=result.summary["threshold"])
    assert subject_pairs(result.duplicates) == subject_pairs(expected.duplicates) != set()
    assert result.summary["counts"]["set_aside"] > 280 and len(result.pairs) < 3000
    for run in (result, gpuiris.dedup("g", since="run")):
        assert set(run.status.status[crowd]) == {"inconclusive"}
        assert "unique" not in run.subjects.decision[450:]
    found = gpuiris.identify("g", part(arrays, crowd), allow_mismatch=True)
    assert (found.status.status == "inconclusive").mean() > 0.93
