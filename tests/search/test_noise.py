"""A code that is too noisy to match its own eye is never taken for a new one."""

import numpy as np
import pytest
from helpers import part, people, rows_of

import gpuiris

NOISY = "too noisy to match its own eye"


def flipped(arrays, share):
    flips = np.random.default_rng(0).random(arrays["codes"].shape) < share
    return arrays | {"codes": arrays["codes"] ^ flips}


def statuses(gallery, probes, **options):
    table = gpuiris.identify(gallery, probes, **options).status
    return list(zip(table.status.tolist(), table.reason.tolist(), strict=True))


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("noise") / "g"
    gpuiris.enroll(folder, people(100, rows=20, columns=512, duplicates=0))
    return folder


@pytest.mark.parametrize("score", ["normalised", "raw"])
def test_a_noisy_probe_is_inconclusive_and_a_slightly_noisy_one_is_not(score, gallery):
    strangers = people(20, rows=20, columns=512, seed=1)
    options = {"threshold": 0.36, "score": score}
    for share in (0.3, 0.5):
        found = statuses(gallery, flipped(strangers, share), **options)
        assert set(found) == {("inconclusive", NOISY)}
    assert set(statuses(gallery, flipped(strangers, 0.05), **options)) == {("no_match", "")}


def test_random_bits_are_not_admitted(here):
    gpuiris.enroll("g", people(100))
    gpuiris.admit("g", flipped(people(2, seed=1), 0.5), output="night", threshold=0.3)
    (row,) = rows_of("night/decisions.csv")
    assert row["decision"] == "recapture" and NOISY in row["reason"]


def test_an_enrolled_record_of_random_bits_is_not_unique(here):
    gpuiris.enroll("g", people(100), flipped(people(2, seed=1), 0.5))
    gpuiris.dedup("g", output="run", threshold=0.3)
    noisy = [row["id"] for row in rows_of("run/status.csv") if row["reason"] == NOISY]
    assert noisy == ["s1-000000-L1", "s1-000000-R1"]
    assert rows_of("run/subjects.csv")[-1]["decision"] == "recapture"


def test_an_encoder_of_independent_bits_is_not_called_noisy(here):
    codes = np.random.default_rng(0).random((60, 8, 256)) < 0.5
    gpuiris.enroll("g", codes[:40])
    assert set(statuses("g", codes[40:], threshold=0.3)) == {("no_match", "")}


def test_real_templates(iitd, here):
    arrays = dict(np.load(iitd))
    gpuiris.enroll("g", part(arrays, slice(200)))
    others = part(arrays, slice(600, None, 10))
    assert NOISY not in {reason for _, reason in statuses("g", others, threshold=0.36)}
    noise = flipped(others, 0.4)
    assert {status for status, _ in statuses("g", noise, threshold=0.36)} == {"inconclusive"}
