"""The recommendation, from figures written by hand, since real ones depend on timing."""

import pytest

from gpuiris.evaluation.finding import conclude


def row(label, speed_up, lost, thesis_mode=False, fnir=0.0094):
    at_threshold = {"fnir": 0.0278, "fnir_interval": [0.02, 0.04]}
    return {
        "method": label,
        "irex": {
            "one_eye": {"fnir": {"0.01": fnir}, "at_threshold": at_threshold},
            "two_eyes": None,
        },
        "tpir": {"0": 0.97},
        "cmc": [0.99],
        "index_bytes": 56_300_000,
        "build_seconds": 9,
        "label": label,
        "thesis_mode": thesis_mode,
        "speed_up": speed_up,
        "workload_fraction": 0.1,
        "matches_lost": lost,
        "matches": {"exhaustive": 5000},
        "pays_from": {"seconds": {"enrolled": 2718, "extrapolated": False}},
        "probes_per_second": 200 * speed_up,
        "operating_point": {"threshold": 0.35},
        "workload": {"timed_probes": 1000, "by_size": [{"enrolled": 16}]},
    }


def finding(*rows, enrolled=100_000, baseline_speed=1):
    return conclude(
        {
            "methods": [row("exhaustive", baseline_speed, 0), *rows],
            "backend": "cpu (Numba)",
            "settings": {"threshold": None, "fpir": None},
            "data": {"templates": 2000},
            "split": {"enrolled": enrolled, "distractors": 0},
            "eye_rules": None,
            "label_errors": [],
            "label_check": {"threshold": 0.37},
            "failures_to_enrol": {"count": 0},
        }
    )


@pytest.mark.parametrize(
    ("rows", "recommended", "reason"),
    [
        ([row("a", 14, 0), row("b", 20, 0.016)], "a", "b is 20 times as fast as exhaustive"),
        ([row("a", 14, 0), row("b", 20, 0.001)], "b", "lost 0.10% of the matches"),
        ([row("a", 1.2, 0)], "exhaustive", "evaluate a at that size: here it lost no match"),
        ([row("a", 2, 0) | {"workload_fraction": 1}], "exhaustive", "No index was"),
        ([row("a", 9, 0.4)], "exhaustive", "but lost 40.00%"),
        ([row("a", 9, 0, thesis_mode=True)], "exhaustive", "No method that a search can use"),
    ],
)
def test_the_fastest_method_that_keeps_the_matches(rows, recommended, reason):
    found = finding(*rows)
    assert found["recommended"] == recommended and found["headline"].startswith(
        f"Use {recommended} "
    )
    assert reason in " ".join(found["reasons"])
    assert not found["too_small_for_speed"]


def test_what_is_too_small_depends_on_the_backend():
    small = finding(row("a", 3, 0.001), row("b", 2, 0), enrolled=217)
    assert small["recommended"] == "exhaustive" and "evaluate b at" in small["reasons"][1]
    assert "2,700" not in " ".join(small["reasons"])
    assert "--enrolled 100000." in small["size"]
    assert "--enrolled 1000000." in finding(baseline_speed=1000)["size"]
    assert finding(enrolled=1_000_000, baseline_speed=1000)["size"] is None


def test_a_recommended_index_comes_with_its_cost():
    # Each probe takes 0.5 ms in place of 5 ms.
    cost = "Its index of 56 MB took 9 s to build, which it saves again in about 2,000 probes."
    assert finding(row("a", 10, 0))["reasons"][1] == cost


def test_the_misses_are_those_of_a_run():
    assert "0.35, exhaustive search misses 2.78% (2.00 to 4.00%)" in finding()["misses"]


def test_an_index_above_exhaustive_search_is_explained():
    assert finding(row("a", 10, 0), row("b", 10, 0, fnir=0.02))["ranking"] is None
    assert "better for b than" in finding(row("a", 10, 0), row("b", 10, 0, fnir=0.009))["ranking"]


def test_both_thresholds_are_explained():
    note = finding()["threshold"]
    assert "0.35, derived for an FPIR of 0.0001 among the 100,000" in note
    assert "0.37, the default for all 2,000" in note
