"""The generator against the published statistics of the IITD and MMU1 sets under USIT's `lg`."""

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import gpuiris
from gpuiris.backends import choose
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Templates
from gpuiris.formats import texture


def statistics(**options):
    arrays = gpuiris.synth(count=6000, captures=2, duplicates=0, seed=7, **options)
    templates, backend = Templates(arrays["codes"], arrays["masks"], 512), choose("cpu")[0]
    raw, unshifted = (Scoring(templates.geometry, shift, normalised=False) for shift in (16, 0))
    min_keys, eyes = np.full(6000, NO_MIN_KEY), templates[::2]
    hits = [
        backend.score_pairs(templates, templates, np.arange(6000).reshape(-1, 2).T, raw, min_keys)
    ]
    hits += [
        backend.scan(eyes[:800], eyes, slice(2200, 3000), scoring, min_keys)
        for scoring in (raw, unshifted)
    ]
    same, different, upright = (found.differing / found.valid for found in hits)
    return templates, same, different, 0.25 / upright.var(), hits[0].shift


def test_clean():
    templates, same, different, freedom, shifts = statistics()
    assert (same.mean(), same.std()) == approx((0.149, 0.058), abs=0.008)
    assert np.percentile(same, [50, 90, 99]) == approx([0.13, 0.22, 0.39], abs=0.025)
    assert (different.mean(), different.std()) == approx((0.470, 0.014), abs=0.003)
    assert freedom == approx(551, rel=0.1)
    valid = templates.valid_bits / 10240
    assert (valid.mean(), np.percentile(valid, 1)) == approx((0.87, 0.60), abs=0.02)
    assert texture.correlations(templates[:300]) == approx(
        [0.84, 0.68, 0.39, -0.03, 0, 0.28], abs=0.07
    )
    assert 3 < shifts.std() < 6


def test_hard():
    templates, same, different, freedom, _ = statistics(hard=True)
    assert (same.mean(), same.std()) == approx((0.261, 0.076), abs=0.008)
    assert (different.mean(), different.std()) == approx((0.459, 0.022), abs=0.004)
    assert freedom == approx(260, rel=0.1)
    assert different.min() < 0.28 and templates.valid_bits.min() < 1500


def test_files_are_repeatable_and_hold_the_truth(here):
    arrays = gpuiris.synth(count=301, duplicates=0.1, rows=7, columns=90)
    gpuiris.synth("t.npz", count=301, duplicates=0.1, rows=7, columns=90)
    with np.load("t.npz") as file:
        assert set(file) == set(arrays) and all(np.array_equal(file[n], arrays[n]) for n in file)
    assert len(set(arrays["subjects"])) - len(set(arrays["people"])) == 15
    with pytest.raises(gpuiris.GpuirisError, match="--overwrite"):
        gpuiris.synth("t.npz")
