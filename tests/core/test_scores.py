import numpy as np
import oracle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry

counts = st.integers(1, 1 << 20).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n)))


@given(counts, st.integers(-2, 2), st.integers(-4, 4), st.booleans())
def test_merits_order_and_tie_as_exact_scores_do(pair, more_differing, more_valid, normalised):
    n = min(max(pair[1] + more_valid, 1), 1 << 20)
    other = min(max(pair[0] + more_differing, 0), n), n
    rank_keys = Scoring(Geometry(1024, 1024), 0, normalised).rank_key(*np.array([pair, other]).T)
    a, b = (oracle.closeness(*counts, 1 << 20, normalised) for counts in (pair, other))
    assert np.sign(rank_keys[0] - rank_keys[1]) == (a > b) - (a < b)


@pytest.mark.parametrize("normalised", [True, False])
@pytest.mark.parametrize("threshold", [0, 0.1, 0.3, 0.29999999999999993, 1 / 3, 0.35, 0.5, 0.7, 1])
def test_the_min_key_is_the_threshold_exactly(threshold, normalised):
    scoring = Scoring(Geometry(4, 25), 0, normalised)
    valid, differing = np.tril_indices(101)
    valid, differing = valid[1:], differing[1:]
    pairs = zip(differing, valid, strict=True)
    expected = [oracle.is_match(d, n, 100, normalised, threshold) for d, n in pairs]
    assert (scoring.rank_key(differing, valid) >= scoring.min_key(threshold)).tolist() == expected


def test_the_score_is_daugmans():
    scoring = Scoring(Geometry(10, 40))
    assert scoring.score(np.array([20]), np.array([100])) == pytest.approx(0.5 - 0.3 * 0.5)
    assert scoring.shifts[:5].tolist() == [0, -1, 1, -2, 2]
