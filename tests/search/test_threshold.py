"""The default threshold admits no impostor, whatever would mislead a simple fit."""

import numpy as np
import pytest
from helpers import TWICE, part, people, real_eyes

import gpuiris
from gpuiris.core.errors import InputError


def outcome(arrays, **settings):
    """False pairs, the share found of same-eye pairs, and the result. `truth` names each eye."""
    truth = np.unique(arrays["truth"], return_inverse=True)[1]
    gpuiris.enroll("g", {"codes": arrays["codes"], "masks": arrays["masks"]}, skip_bad=True)
    result = gpuiris.dedup("g", **settings)
    same = truth[result.pairs.id_a.astype(int)] == truth[result.pairs.id_b.astype(int)]
    sizes = np.bincount(truth)
    return (~same).sum(), same.sum() / (sizes * (sizes - 1) // 2).sum()


def _lids(arrays):
    columns = arrays["masks"].shape[-1]
    return arrays | {"masks": arrays["masks"] & (np.arange(columns) * 8 // columns % 4 % 3 == 0)}


def _zeroed(arrays):
    return arrays | {"codes": arrays["codes"] & arrays["masks"]}


def _thinned(arrays):
    step = arrays["codes"].shape[-1] // 32
    return arrays | {name: arrays[name][..., ::step] for name in ("codes", "masks")}


def _shared_pattern(arrays, share=0.1):
    codes = arrays["codes"].copy()
    rows = round(share * codes.shape[1])
    codes[:, :rows] = codes[0, :rows]
    return arrays | {"codes": codes}


TRAPS = {
    "heavy eyelids": (_lids, {}),
    "zeroed masked bits": (_zeroed, {}),
    "both": (lambda arrays: _zeroed(_lids(arrays)), {}),
    "copies": (lambda arrays: part(arrays, np.r_[np.zeros(1000, int), np.arange(200)]), {}),
    "narrow codes": (_thinned, {}),
    "wide shifts": (lambda arrays: part(arrays, slice(500)), {"max_shift": 128}),
    "a pattern in all codes": (_shared_pattern, {}),
    "tiny": (lambda arrays: part(arrays, slice(60)), {}),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_traps_on_synthetic_eyes(trap, here):
    arrays = people(1500, captures=3, rows=20, columns=512, seed=5)
    arrays["truth"] = np.char.add(arrays["people"], arrays["eyes"])
    false, found = outcome(TRAPS[trap][0](arrays), **TRAPS[trap][1])
    assert false == 0 and found > 0.8


@pytest.mark.parametrize("trap", TRAPS)
def test_traps_on_real_eyes(trap, iitd, here):
    false, found = outcome(TRAPS[trap][0](real_eyes(iitd)), **TRAPS[trap][1])
    assert false == 0 and found > 0.85


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_the_six_people_enrolled_twice(method, iitd, here):
    gpuiris.enroll("g", iitd)
    result, arrays = gpuiris.dedup("g", method=method), real_eyes(iitd)
    assert set(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True)) == TWICE
    truth = dict(zip(arrays["ids"], arrays["truth"], strict=True))
    assert all(truth[pair["id_a"]] == truth[pair["id_b"]] for pair in result.pairs)
    sizes = np.unique(arrays["truth"], return_counts=True)[1]
    assert (
        len(result.pairs)
        >= (0.95 if method == "bloom" else 0.97) * (sizes * (sizes - 1) // 2).sum()
    )


def test_a_covered_real_eye_is_never_new(iitd, here):
    arrays = real_eyes(iitd)
    gpuiris.enroll("g", part(arrays, slice(0, None, 2)))
    probes = part(arrays, slice(1, 400, 2))
    columns = probes["masks"].shape[-1]
    probes["masks"] = probes["masks"] & (np.arange(columns) < 0.2 * columns)
    assert set(gpuiris.identify("g", probes, skip_bad=True).status.status) == {
        "match",
        "inconclusive",
    }


def test_real_encoders_are_told_apart(iitd, here):
    if iitd.stem == "iitd-open-iris":
        pytest.skip("no other file has its geometry")
    other = iitd.with_name("iitd-qsw.npz" if iitd.stem == "iitd-lg" else "iitd-lg.npz")
    arrays = real_eyes(iitd)
    gpuiris.enroll("g", part(arrays, slice(1000)))
    with pytest.raises(InputError, match="another encoder"):
        gpuiris.identify("g", other)
    for row in range(1000, 2224, 60):
        assert gpuiris.enroll("g", part(arrays, [row])).enrolled == 1


def test_valid_bits_where_the_gallery_has_none_are_no_fair_chance(here):
    arrays = _lids(people(200, rows=20, columns=512))
    gpuiris.enroll("g", arrays)
    probes = part(people(2, rows=20, columns=512, seed=1), slice(2))
    probes["masks"] = np.array([arrays["masks"].any(axis=0), ~arrays["masks"].any(axis=0)])
    status = gpuiris.identify("g", probes, allow_mismatch=True).status.status
    assert status.tolist() == ["no_match", "inconclusive"]


def test_the_threshold_tightens_with_the_fpir_and_copies_alone_give_none(here):
    arrays = people(300)
    gpuiris.enroll("g", arrays)
    loose, strict = (gpuiris.dedup("g", fpir=fpir).summary for fpir in (1e-2, 1e-6))
    assert loose["threshold"] > strict["threshold"]
    gpuiris.enroll("copies", arrays["codes"][np.arange(300) % 3])
    with pytest.raises(InputError, match="too few distinct eyes"):
        gpuiris.dedup("copies")
    gpuiris.enroll("alike", _shared_pattern(arrays, 0.5))
    with pytest.raises(InputError, match="codes say too little"):
        gpuiris.dedup("alike")


def test_codes_that_do_not_rotate(here):
    """Binary embeddings, whose bits are far from independent, but look so once rotated."""
    random = np.random.default_rng(0)
    projection, features = random.normal(size=(300, 2048)), random.normal(size=(1000, 300))
    recaptured = features[:500] + 0.5 * random.normal(size=(500, 300))
    gpuiris.enroll("g", (features @ projection > 0).reshape(-1, 8, 256))
    probes = (recaptured @ projection > 0).reshape(-1, 8, 256)
    hits = gpuiris.identify("g", probes, max_shift=0).hits
    assert hits.probe_id.tolist() == hits.gallery_id.tolist() and len(hits) == 500


def test_the_predicted_false_pairs_bound_those_that_are_counted(here):
    gpuiris.enroll("g", people(2000, duplicates=0))
    for fpir in (0.1, 1):
        summary = gpuiris.dedup("g", fpir=fpir).summary
        counted, predicted = summary["counts"]["pairs"], summary["expected_false_pairs"]
        assert predicted / 30 < counted <= predicted


def test_a_nightly_threshold_follows_a_noisier_sensor(here):
    size = {"rows": 20, "columns": 256, "duplicates": 0}
    noisy = people(500, hard=True, seed=1, **size)
    gpuiris.enroll("noisy", noisy)
    gpuiris.enroll("g", people(1500, **size | {"duplicates": 0.1}))
    first = gpuiris.dedup("g", "0").summary["threshold"]
    gpuiris.enroll("g", noisy)
    nightly = gpuiris.dedup("g", "1", since="0")
    threshold, fresh = nightly.summary["threshold"], gpuiris.dedup("g")
    assert threshold < first - 0.02 and not nightly.summary["outgrown"]
    assert threshold == pytest.approx(gpuiris.dedup("noisy").summary["threshold"], abs=0.01)
    assert list(nightly.pairs) == list(fresh.pairs) and nightly.pairs.score.max() <= threshold
    assert not [name for name in nightly.pairs.id_b if name.startswith("s1-")]


def test_the_threshold_does_not_wander_and_compare_keeps_to_it(here):
    arrays = people(460)
    gpuiris.enroll("g", part(arrays, slice(400)))
    thresholds = [gpuiris.dedup("g", "0").summary["threshold"]]
    for first in range(400, 460, 6):
        gpuiris.enroll("g", part(arrays, slice(first, first + 6)))
        thresholds.append(gpuiris.identify("g", part(arrays, [0])).summary["threshold"])
    assert thresholds == sorted(thresholds, reverse=True) and np.ptp(thresholds) < 0.01
    ids = arrays["ids"][:2]
    assert gpuiris.compare(*ids, "g")["threshold"] == thresholds[0] > thresholds[-1]
    latest = gpuiris.dedup("g", since="0").summary["threshold"]
    assert gpuiris.compare(*ids, "g")["threshold"] == latest == thresholds[-1]
    assert gpuiris.compare(*ids, "g", run="0")["threshold"] == thresholds[0]


def test_a_given_threshold_that_is_outgrown_is_named_every_night(here, caplog):
    gpuiris.enroll("g", people(300))
    given = gpuiris.dedup("g").summary["threshold"] + 0.01
    gpuiris.dedup("g", "0", threshold=given)
    for night in (1, 2):
        assert gpuiris.dedup("g", f"{night}", since=f"{night - 1}").summary["outgrown"]
    assert caplog.text.count("Pass --fpir 0.0001") == 2
    summary = gpuiris.dedup("g", since="2", fpir=1e-4).summary
    assert summary["threshold"] < given and summary["threshold_source"].startswith("derived")


def test_decoys_tighten_a_threshold_that_was_derived_too_loosely(here, monkeypatch):
    arrays = people(2000, duplicates=0)
    for name in ("honest", "g"):
        gpuiris.enroll(name, arrays)
    honest = gpuiris.dedup("honest").summary
    assert honest["decoys"]["count"] == 20 and honest["decoys"]["matches"] == 0
    monkeypatch.setattr("gpuiris.search.calibration.MARGIN", -0.55)
    given = gpuiris.dedup("g", threshold=0.41).summary
    assert given["threshold"] == 0.41 and given["decoys"]["matches"] > 10
    assert given["decoys"]["measured_false_pairs"] == pytest.approx(given["counts"]["pairs"], 0.5)
    summary = gpuiris.dedup("g").summary
    assert summary["decoys"]["matches"] > 100 * summary["decoys"]["predicted_matches"]
    assert summary["threshold"] < summary["decoys"]["threshold"] - 0.02
    assert summary["counts"]["pairs"] < 5
    assert gpuiris.identify("g", part(arrays, [0])).summary["threshold"] == summary["threshold"]


def test_a_small_search_at_a_given_threshold_fits_no_calibration(here, small_calibration):
    gpuiris.enroll("g", people(100))
    probes = people(2, visit=1)
    first = gpuiris.identify("g", probes, threshold=0.35)
    assert gpuiris.verify("g", first.hits.gallery_subject[0], probes, threshold=0.35)
    assert gpuiris.compare(*first.hits.gallery_id[:2], "g", threshold=0.35)["threshold"] == 0.35
    assert first.summary["expected_false_pairs"] is None and not list(here.glob("g/index/tails-*"))

    gpuiris.identify("g", probes)
    again = gpuiris.identify("g", probes, threshold=0.35)
    assert again.summary["expected_false_pairs"] > 0 and list(here.glob("g/index/tails-*"))
    assert list(again.hits) == list(first.hits)
