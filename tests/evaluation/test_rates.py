"""The arithmetic of the figures, on answers written by hand."""

import numpy as np
import pytest

from gpuiris.evaluation import identification, verification, workload
from gpuiris.evaluation.answers import Answers
from gpuiris.evaluation.identification import Searches

NONE = np.inf
THRESHOLD = 0.35


def searches(genuine, impostors, person=None, baseline_matched=None):
    """`genuine` holds each mated probe's best score, its mate's rank and its mate's score."""
    rows = [*genuine, *((score, 0, NONE) for score in impostors)]
    best, rank, mate = np.array(rows).T
    count, matched = len(rows), mate <= THRESHOLD
    answers = Answers(best, best <= THRESHOLD, np.full(count, 10), rank > 0, rank, mate, matched)
    if baseline_matched is not None:
        matched = np.pad(baseline_matched, (0, len(impostors)))
    person = np.arange(count) if person is None else person
    return Searches(answers, person, np.arange(count) < len(genuine), matched, enrolled=50)


GENUINE = [(0.1, 1, 0.1), (0.3, 1, 0.3), (0.41, 1, 0.41), (0.2, 2, 0.25), (NONE, 0, NONE)]
IMPOSTORS = [0.3, 0.4] + [0.45] * 298


def test_rates_by_hand():
    exhaustive_matched = np.array([True, True, False, True, True])
    split = searches(GENUINE, IMPOSTORS, baseline_matched=exhaustive_matched)
    rates = identification.figures([split], THRESHOLD)
    assert rates["tpir"] == {"0": 0.2, "0.001": 0.2, "0.01": 0.6}
    # Unlike the TPIR, the FNIR does not ask the mate to rank first.
    assert rates["irex"]["fnir"] == pytest.approx({"0": 0.6, "0.001": 0.6, "0.01": 0.2})
    assert rates["irex"]["det"][:3] == pytest.approx(
        np.array([[0, 0.6], [1 / 300, 0.4], [2 / 300, 0.2]])
    )
    assert rates["irex"]["at_threshold"]["fnir"] == pytest.approx(0.4)
    assert (rates["operating_point"]["tpir"], rates["operating_point"]["fpir"]) == (0.4, 1 / 300)
    assert (rates["matches_lost"], rates["matches"]) == (0.25, {"exhaustive": 4, "lost": 1})
    assert rates["fpir_supported"] == {"0": False, "0.001": False, "0.01": True}
    assert rates["cmc"][:3] == [0.6, 0.8, 0.8]
    assert (rates["hit_rate"], rates["penetration_rate"]) == (0.8, 0.2)
    assert (rates["gamma"], rates["tau"]) == pytest.approx((0.8, 0.2 * 2**0.5))


def test_each_split_sets_its_own_threshold():
    splits = [searches(GENUINE, IMPOSTORS), searches(GENUINE, [0.45] * 300)]
    assert identification.figures(splits, THRESHOLD)["tpir"]["0"] == (1 + 3) / 10


def test_with_two_eyes_the_better_one_counts():
    one_eye = searches(GENUINE[:2] + GENUINE[4:] * 2, [0.45, 0.32, 0.45, 0.45])
    left_and_right = np.array([[0, 2, 3, 4, 6], [2, 1, 2, 5, 7]])
    errors = identification.either_eye_figures([one_eye.either_eye(left_and_right)])
    assert errors["fnir"]["0"] == errors["at_threshold"]["fnir"] == pytest.approx(1 / 3)
    assert errors["at_threshold"]["fpir"] == 0.5


def test_intervals_widen_when_the_errors_belong_to_few_subjects():
    genuine = [(NONE, 0, NONE)] * 100 + [(0.1, 1, 0.1)] * 900

    def interval(person):
        split = searches(genuine, [0.45] * 1000, person)
        return identification.figures([split], THRESHOLD)["irex"]["fnir_interval"]["0.01"]

    # A tenth of 1,000 independent probes, against 4 of 40 subjects: the binomial's middle 95%.
    assert interval(np.arange(2000)) == pytest.approx([0.082, 0.119], abs=0.005)
    assert interval(np.arange(2000) // 25) == pytest.approx([0.025, 0.2], abs=0.026)


def test_no_error_seen_still_leaves_an_interval_that_more_splits_do_not_shrink():
    split = searches([(0.1, 1, 0.1)] * 100, IMPOSTORS)
    for count in (2, 8):
        rates = identification.figures([split] * count, THRESHOLD)
        assert rates["matches_lost_interval"] == pytest.approx([0, 3.84 / 203.84], abs=1e-4)


def test_the_equal_error_rate_of_two_bells():
    centres = (np.arange(4000) + 0.5) / 4000
    bells = np.exp(-(((centres - [[0.3], [0.5]]) / 0.05) ** 2) / 2)
    summary = verification.summarise((1e6 * bells[None]).astype(int))
    assert (summary["eer"], summary["d_prime"]) == pytest.approx((0.02275, 4), rel=1e-3)


@pytest.mark.parametrize(
    ("costs", "enrolled", "extrapolated"),
    [
        ((1, 2, 4), 10, False),
        ((30, 30, 30), 30, False),
        ((60, 60, 60), 60, True),
        ((900, 35, 60), None, True),
        ((11, 22, 44), None, True),
    ],
)
def test_where_an_index_starts_to_pay(costs, enrolled, extrapolated):
    sizes = (10, 20, 40)
    curve = [{"enrolled": size, "bits": cost} for size, cost in zip(sizes, costs, strict=True)]
    baseline = [{"enrolled": size, "bits": size} for size in sizes]
    expected = {"enrolled": enrolled, "extrapolated": extrapolated}
    assert workload.pays_from(curve, baseline, "bits") == expected
