"""Two eyes that match only together."""

from pathlib import Path

import numpy as np
import pytest
from helpers import part, people, rows_of, tables, write_marks

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.search.calibration import Calibration, Tail
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.threshold import Threshold
from gpuiris.search.together import TwoEyeRule

SIZE = {"rows": 20, "columns": 256, "duplicates": 0}
ENROLLED = people(300, **SIZE)
ENROLLED["masks"][:] = True
ALONE = "neither eye matches alone"


@pytest.fixture
def rule(here, small_calibration):
    """The threshold, and that of leads."""
    gpuiris.enroll("g", ENROLLED, allow_mismatch=True)
    summary = gpuiris.dedup("g", "first").summary
    return summary["threshold"], summary["together"]["lead_threshold"]


def lookalike(name, person, scores):
    """Eyes with these scores against an enrolled person's: parts of them, and of a stranger's."""
    captures = part(ENROLLED, slice(2 * person, 2 * person + 2))
    stranger = people(2, seed=100 + person, **SIZE)["codes"]
    order = np.random.default_rng(person).permutation(20 * 32).reshape(20, 32).repeat(8, axis=1)
    codes = captures["codes"].copy()
    for eye, score in enumerate(scores):
        mixes = [np.where(order < count, stranger[eye], codes[eye]) for count in range(641)]
        codes[eye] = min(mixes, key=lambda mix: abs((mix != codes[eye]).mean() - score))
    names = np.array([name] * 2)
    return captures | {"codes": codes, "ids": np.char.add(names, ["-L", "-R"]), "subjects": names}


def enrol(*captures):
    gpuiris.enroll("g", *captures, allow_mismatch=True)


def test_independent_impostors_match_together_no_more_often_than_one_eye():
    tail = Tail(score=0.4, rate=1e-4, slope=0.01)
    rule = TwoEyeRule.of(Threshold(0.39, Calibration(100, (tail,))), templates=100)
    assert (rule.chance, rule.lead) == pytest.approx((1e-5, 0.4), abs=1e-9)
    rates = np.random.default_rng(0).random((2, 4_000_000))
    surprise = rule.surprise(0.4 + 0.01 * np.log10(rates / 1e-4))
    assert np.allclose(surprise, -np.log(rates))
    assert 20 <= np.count_nonzero(surprise.sum(axis=0) >= rule.needed) <= 60  # 40 are expected


def test_the_sieve_finds_leads_and_searches_the_held(rule, monkeypatch):
    monkeypatch.setattr("gpuiris.linkage.admission.matching.EXHAUSTIVE_RECORDS", 0)
    near, settings = rule[0] + 0.005, {"method": "sieve", "options": {"size": 64}}
    alike = [lookalike(f"like {person}", person, (near, near)) for person in range(1, 5)]
    later = lookalike("like 1 again", 1, (0.1, 0.1))
    first = gpuiris.admit("g", *alike, allow_mismatch=True, **settings)
    assert first.summary["method_settings"]["rounds"]
    assert list(first.decisions.decision) == ["review"] * 4
    (decision,) = gpuiris.admit("g", later, allow_mismatch=True, **settings).decisions.decision
    assert decision == "duplicate"
    enrol(*alike)
    assert len(gpuiris.dedup("g", **settings).doubtful) == 4


@pytest.mark.parametrize("method", ["exhaustive", "cascade"])
def test_a_pair_that_matches_only_together_goes_to_review(method, rule):
    near = rule[0] + 0.005
    enrol(lookalike("both", 1, (near, near)), lookalike("one", 2, (near, 0.5)))
    together = gpuiris.dedup("g", "together", method=method)
    either = gpuiris.dedup("g", "either", method=method, eyes="either")
    (row,) = together.doubtful
    assert (row["subject_b"], row["doubt"], row["eyes_matched"]) == ("both", ALONE, 0)
    flagged = together.subjects.where(together.subjects.decision != "unique")
    assert [*flagged.subject, *flagged.decision] == ["s0-000001", "both", "review", "review"]
    assert not len(either.doubtful) and tables("together")["pairs"] == tables("either")["pairs"]
    # Only the leads that the other eye bears out are stored.
    stored = Checkpoint.load(Path("together/checkpoint"))
    assert {number for hits in stored.hits() for number in hits.gallery} <= {300, 301}
    gpuiris.recluster("g", "together", "alone", eyes="either")
    assert tables("alone") == tables("either")
    assert len(gpuiris.recluster("g", "alone", eyes="together").doubtful) == 1
    with pytest.raises(InputError, match="needs a full run"):
        gpuiris.dedup("g", since="either", eyes="together")


def test_nightly_runs_find_a_pair_whose_weaker_eye_comes_later(rule):
    threshold, lead = rule
    late, renamed = (lookalike(f"p{n}", n, (threshold + 0.002, lead + 0.004)) for n in (1, 2))
    enrol(part(late, [0]), renamed | {"subjects": np.array(["p2", "mistyped"])})
    assert not len(gpuiris.dedup("g", "monday", since="first").doubtful)
    enrol(part(late, [1]))
    Path("fix.csv").write_text("id,subject\np2-R,p2\n")
    gpuiris.relabel("g", "fix.csv")
    gpuiris.dedup("g", "tuesday", since="monday")
    gpuiris.dedup("g", "fresh")
    assert tables("tuesday") == tables("fresh") and len(rows_of("fresh/doubtful.csv")) == 2


def test_an_artefact_on_both_eyes_does_not_count_twice(rule):
    arrays = people(40, seed=7, **SIZE)
    arrays["masks"][:] = True
    arrays["codes"][:20, 15:] = arrays["codes"][-1, 15:]  # a printed lens
    arrays["codes"][20::2, :, 20:80] = arrays["codes"][21::2, :, 150:210] = False  # a reflection
    enrol(arrays)
    assert ALONE not in gpuiris.dedup("g").doubtful.doubt


def test_admit_holds_whoever_matches_together(rule):
    near = rule[0] + 0.005
    one_eyed = part(people(2, seed=5, **SIZE), [0])
    batch = [lookalike("both", 1, (near, near)), lookalike("one", 2, (0.1, 0.5)), one_eyed]

    def decisions(**options):
        table = gpuiris.admit("g", *batch, allow_mismatch=True, **options).decisions
        return table.decision.tolist(), table.reason[2]

    assert decisions(dry_run=True, eyes="either")[0] == ["new", "duplicate", "new"]
    assert decisions(dry_run=True, eyes="both")[0] == ["new", "new", "new"]
    assert decisions() == (["review", "duplicate", "new"], "only one eye was given")
    marks = write_marks("marks.csv", ("s0-000001", "both", "different"))
    assert gpuiris.decide("g", marks).enrolled == ["both"]
    assert set(gpuiris.dedup("g", since="first").subjects.decision) == {"unique"}


def test_decoys_of_both_eyes_tighten_a_rule_that_is_too_loose(rule, monkeypatch):
    """Every eye is given a twin that is turned as the decoys are."""
    monkeypatch.setattr("gpuiris.linkage.evidence.leads.PROBES_PER_DECOY", 1)
    near = rule[0] + 0.005
    twins = [lookalike(f"twin {n}", n, (near, near)) for n in range(3)]
    enrol(*(twin | {"codes": np.roll(twin["codes"], -64, axis=-1)} for twin in twins))
    before = gpuiris.recluster("g", "first").summary["together"]["expected_false_pairs"]
    together = gpuiris.dedup("g", since="first", threshold=rule[0]).summary["together"]
    assert together["decoys"]["matches"] >= 2 and together["expected_false_pairs"] < before / 100
