"""The default threshold admits no impostor, whatever would mislead a simple fit."""

import numpy as np
import pytest
from helpers import part, people

import gpuiris
from gpuiris.core.errors import InputError

TWICE = {
    ("008", "042"),
    ("012", "176"),
    ("053", "183"),
    ("074", "134"),
    ("094", "150"),
    ("140", "144"),
}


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


def _real(path):
    arrays, first = dict(np.load(path)), {later: earlier for earlier, later in TWICE}
    merged = [first.get(subject, subject) for subject in arrays["subjects"]]
    return arrays | {"truth": np.char.add(merged, arrays["eyes"])}


@pytest.mark.parametrize("trap", TRAPS)
def test_traps_on_synthetic_eyes(trap, here):
    arrays = people(1500, captures=3, rows=20, columns=512, seed=5)
    arrays["truth"] = np.char.add(arrays["people"], arrays["eyes"])
    false, found = outcome(TRAPS[trap][0](arrays), **TRAPS[trap][1])
    assert false == 0 and found > 0.8


@pytest.mark.parametrize("trap", TRAPS)
def test_traps_on_real_eyes(trap, iitd, here):
    false, found = outcome(TRAPS[trap][0](_real(iitd)), **TRAPS[trap][1])
    assert false == 0 and found > 0.85


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_the_six_people_enrolled_twice(method, iitd, here):
    gpuiris.enroll("g", iitd)
    result, arrays = gpuiris.dedup("g", method=method), _real(iitd)
    assert set(zip(result.duplicates.subject_a, result.duplicates.subject_b, strict=True)) == TWICE
    truth = dict(zip(arrays["ids"], arrays["truth"], strict=True))
    assert all(truth[pair["id_a"]] == truth[pair["id_b"]] for pair in result.pairs)
    sizes = np.unique(arrays["truth"], return_counts=True)[1]
    assert (
        len(result.pairs)
        >= (0.95 if method == "bloom" else 0.97) * (sizes * (sizes - 1) // 2).sum()
    )


def test_a_covered_real_eye_is_never_new(iitd, here):
    arrays = _real(iitd)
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
    arrays = _real(iitd)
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
    assert loose["expected_false_pairs"] == pytest.approx(1e-2 * 299 / 2, rel=0.05)
    gpuiris.enroll("copies", arrays["codes"][np.arange(300) % 3])
    with pytest.raises(InputError, match="too few distinct eyes"):
        gpuiris.dedup("copies")
    gpuiris.enroll("alike", _shared_pattern(arrays, 0.5))
    with pytest.raises(InputError, match="codes say too little"):
        gpuiris.dedup("alike")
