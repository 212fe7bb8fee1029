"""`evaluate` from its inputs to its files."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import oracle
import pytest
from helpers import contents, part, people, rows_of
from typer.testing import CliRunner

import gpuiris
from gpuiris.cli.app import app
from gpuiris.core.errors import InputError, OutputError
from gpuiris.linkage.rule import EYE_RULES

LABELLED = people(360, captures=3, duplicates=0, rows=20, columns=256)
SMALL = people(120, captures=3, duplicates=0)
QUICK = {"max_shift": 8, "threshold": 0.33, "splits": 2}

pytestmark = pytest.mark.usefixtures("short_timings")


class Listing:
    """Gives every probe the same list."""

    def __init__(self, listed=range):
        self.listed = listed

    def build(self, codes, masks):
        assert codes.dtype == masks.dtype == bool and codes.shape == masks.shape
        self.size = len(codes)

    def candidates(self, codes, masks):
        return [self.listed(self.size) for _ in codes]


def test_the_command_its_files_and_its_counts(here):
    arrays = LABELLED | {"subjects": LABELLED["subjects"].astype("U30")}
    arrays["subjects"][2:6] = "<script>[red]"
    np.savez("in.npz", **arrays)
    np.savez("extra.npz", **people(600, rows=20, columns=256, seed=9))
    thesis = "bloom:rescore=0,turns=0,trees=16"
    methods = ["cascade", "bloom", thesis, f"{thesis},selected=4,both_eyes=1", "bloom:both_eyes=1"]
    methods.append(f"{thesis},first=1,accept=1,drop=1")
    command = "evaluate in.npz -o out --distractors extra.npz --enrolled 512 --max-shift 8"
    options = ["--splits=2", "--sweep=recall=0.9", *(f"--method={name}" for name in methods)]
    done = CliRunner().invoke(app, command.split() + options, catch_exceptions=False)
    results = json.loads(Path("out/results.json").read_text())
    finding = results["finding"]

    printed = done.stdout
    assert printed.startswith("Probable label errors.") and "'<script>[red]' L" in printed
    assert (
        printed.index(finding["headline"]) < printed.index("matches lost") < printed.index("FNIR")
    )
    assert printed.index(finding["misses"]) < printed.index(finding["headline"])
    assert "break-even" not in printed
    assert finding["too_small_for_speed"] and "--enrolled 100000 and no --distractors" in printed
    assert finding["threshold"] in printed and "%*" in printed and "no subject" not in done.output

    found = {row["label"]: row for row in results["methods"]}
    baselines = ["exhaustive", "exhaustive:both_eyes=1"]
    assert list(found) == [*baselines, "cascade:recall=0.9", *methods[1:]]
    for row in found.values():
        assert list(row["tpir"]) == ["0", "0.001", "0.01"] and row["hit_rate"] >= row["cmc"][-1]
        if "accept" in row["label"]:  # it stops early, and has no curve
            assert row["workload_fraction"] < found[thesis]["workload_fraction"]
        else:
            assert row["tpir"]["0.01"] > 0.8 and row["irex"]["two_eyes"]["fnir"]["0.01"] < 0.2
        assert (row["irex"]["one_eye"] is None) == row["both_eyes"]
        exact = row["method"] == "exhaustive"
        assert (row["workload_fraction"] == row["penetration_rate"] == 1) == exact
        # The table, the plot and the speed-up all rest on one timing.
        baseline, last = found[baselines[row["both_eyes"]]], row["workload"]["by_size"][-1]
        assert row["probes_per_second"] * last["seconds"] == pytest.approx(1)
        speed_up = baseline["workload"]["by_size"][-1]["seconds"] / last["seconds"]
        assert row["speed_up"] == pytest.approx(speed_up)
    # An index's candidates include those that do not match: here a leaf from each of 16 trees.
    assert found["bloom"]["penetration_rate"] >= 16 / 512
    # 16 descents of five levels, against the formula's four; each of 32 filters of 256 bits.
    work = found[thesis]["workload"]
    assert (work["omega"]["worst"], work["formula"]["omega"]) == (160 * 8192, 128 * 8192)
    assert work["baseline_omega"] == 512 * 17 * 5120
    assert found[thesis]["pays_from"]["bits"]["enrolled"] == 16

    for line, row in zip(rows_of("out/results.csv"), results["methods"], strict=True):
        assert (line["label"], json.loads(line["settings"])) == (row["label"], row["settings"])
        assert float(line["speed_up"]) == row["speed_up"]
        assert float(line["tpir_interval.0.001.low"]) == row["tpir_interval"]["0.001"][0]
        assert (line["irex.one_eye.fnir.0.01"] == "") == row["both_eyes"]
    figures = sorted(Path("out/figures").iterdir())
    assert len(figures) == 8
    for path in set(figures) - {Path("out/figures/scores.svg")}:
        assert thesis in ElementTree.parse(path).getroot().itertext()
    page = Path("out/report.html").read_text()
    assert page.count("<svg") == 8 and "&lt;script&gt;[red]" in page and "<script" not in page
    assert (
        page.index("Probable label errors") < page.index(finding["headline"]) < page.index("<svg")
    )
    assert not re.search(r"""(src|href)=["'](?!#)""", page)
    assert not any(path.stat().st_mode & 0o077 for path in Path("out").rglob("*"))
    before = contents("out")
    with pytest.raises(OutputError, match="--overwrite"):
        gpuiris.evaluate("in.npz", output="out")
    assert contents("out") == before


def test_a_method_of_ones_own_is_scored_exactly(here):
    everything, nothing = Listing(), Listing(lambda size: [])
    even = Listing(lambda size: np.r_[-1, 0, 0:size:2])
    even.name, even.nbytes = "=$x^$ <b>", 123
    one_eye = part(SMALL, SMALL["eyes"] == "L")
    Path("out/figures").mkdir(parents=True)
    Path("out/figures/fnir-two-eyes.svg").write_text("an earlier run's")
    results = gpuiris.evaluate(
        one_eye, method=[everything, nothing, even], output="out", overwrite=True, **QUICK
    )
    exhaustive, everything, nothing, even = results["methods"]
    assert (everything["label"], nothing["label"]) == ("Listing", "Listing 2")
    assert everything["description"] == "Gives every probe the same list."
    for figure in ("irex", "tpir", "cmc", "operating_point", "penetration_rate", "matches_lost"):
        assert everything[figure] == exhaustive[figure]
    assert nothing["matches_lost"] == nothing["irex"]["one_eye"]["fnir"]["0.01"] == 1
    assert (even["hit_rate"], even["penetration_rate"], even["index_bytes"]) == (0.5, 0.5, 123)
    assert even["workload_fraction"] is even["irex"]["two_eyes"] is None
    assert even["workload"]["enlarged"]["enrolled"] == 256
    assert rows_of("out/results.csv")[3]["label"] == "'=$x^$ <b>"
    assert "<b>" not in Path("out/report.html").read_text()
    assert "=$x^$ <b>" in ElementTree.parse("out/figures/ranks.svg").getroot().itertext()
    assert not Path("out/figures/fnir-two-eyes.svg").exists()


def test_faiss_finds_the_mates_among_distractors_made_from_the_input():
    pytest.importorskip("faiss")
    results = gpuiris.evaluate(LABELLED, method="faiss", enrolled=200, max_shift=8, splits=1)
    assert (results["split"]["enrolled"], results["split"]["distractors"]) == (200, 140)
    exhaustive, faiss = results["methods"]
    assert exhaustive["operating_point"]["tpir"] > 0.95 and faiss["matches_lost"] < 0.02
    assert exhaustive["operating_point"]["fpir"] == 0 and faiss["penetration_rate"] <= 0.1


def test_failures_to_enrol_count_as_misses_for_every_method():
    # Each eye's three captures are copies, so that nothing else is missed.
    copies = SMALL | {name: SMALL[name][::3].repeat(3, axis=0) for name in ("codes", "masks")}
    arrays = {name: array.copy() for name, array in copies.items()}
    arrays["masks"][:6] = False  # both eyes of one subject
    arrays["codes"][6:9] = False  # one eye of another
    methods = ["bloom", "bloom:rescore=0", Listing()]
    clean = gpuiris.evaluate(copies, methods=[], **QUICK)["methods"][0]["irex"]
    results = gpuiris.evaluate(arrays, methods=methods, **QUICK)
    failures = results["failures_to_enrol"]
    assert failures["ids"] == SMALL["ids"][:9].tolist()
    assert (failures["count"], failures["rate"], failures["two_eye_rate"]) == (9, 9 / 120, 3 / 60)
    # Over two splits, each of the 40 eyes is searched for twice with its mate enrolled.
    for eyes, missed in (("one_eye", 3 / 40), ("two_eyes", 1 / 20)):
        assert clean[eyes]["fnir"]["0"] == 0
        assert results["methods"][0]["irex"][eyes]["fnir"]["0"] == pytest.approx(missed)
        assert all(row["irex"][eyes]["fnir"]["0"] > missed - 1e-9 for row in results["methods"])
    assert results["verification"]["codes"]["genuine"]["count"] == 3 * 37


def test_verification_counts_each_pair_once():
    arrays = people(30, captures=3, duplicates=0, rows=8, columns=64, hard=True)
    verified = gpuiris.evaluate(
        arrays, method="bloom", max_shift=2, score="raw", threshold=0.3, splits=1
    )["verification"]
    bits = arrays["codes"], arrays["masks"]
    scored = oracle.all_pairs(bits, bits, 2, normalised=False)
    filters = [oracle.bloom_filters(*template, 8, 16, [0]) for template in zip(*bits, strict=True)]
    bloom = next(row for row in verified["bloom"] if (row["height"], row["width"]) == (8, 16))
    for name, same in (("genuine", True), ("impostor", False)):
        pairs = [(a, b) for a, b in scored if a > b and (a // 3 == b // 3) == same]
        distances = [scored[pair][0] / scored[pair][1] for pair in pairs]
        expected = {"count": len(pairs), "mean": np.mean(distances), "deviation": np.std(distances)}
        assert verified["codes"][name] == pytest.approx(expected, abs=3e-4)
        alike = np.mean([oracle.similarity(filters[a], filters[b]) for a, b in pairs]) / (4 << 16)
        assert bloom[name]["mean"] == pytest.approx(1 - alike, abs=3e-4)


def test_label_errors_are_found_weighed_and_merged():
    arrays = people(300, captures=3, duplicates=0.2, rows=20, columns=256)
    planted = {(a, b) for a, b in zip(arrays["people"], arrays["subjects"], strict=True) if a != b}
    given, merged = (
        gpuiris.evaluate(arrays, methods=[], merge_labels=merge) for merge in (False, True)
    )
    assert {tuple(error["subjects"]) for error in given["label_errors"]} == planted
    assert (given["data"]["eyes"], merged["data"]["eyes"]) == (100, 80)
    assert given["methods"][0]["tpir"]["0"] < 0.5 < 0.95 < merged["methods"][0]["tpir"]["0"]
    assert given["label_check"]["subjects"] == 20
    assert given["label_check"]["fnir_without_them"]["0"] < 0.05


def test_the_thesis_on_real_eyes(iitd, monkeypatch):
    if iitd.stem == "iitd-open-iris":
        pytest.skip("the thesis used the other two encoders")
    monkeypatch.setattr("gpuiris.evaluation.verification.HEIGHTS", ())
    monkeypatch.setattr("gpuiris.evaluation.verification.CODE_BLOCK", 64)
    systems = ["trees=8,selected=4", "height=12,trees=8,selected=2,both_eyes=1", "width=64,trees=1"]
    systems.append("trees=16,first=1,accept=1")
    methods = [f"bloom:rescore=0,turns=0,{settings}" for settings in systems]
    results = gpuiris.evaluate(iitd, methods=methods, merge_labels=True, splits=1)
    selective, both, overfull, accepting = results["methods"][2:]
    assert len({tuple(error["subjects"]) for error in results["label_errors"]}) == 6
    assert selective["tpir"]["0.001"] > 0.97 and both["tpir"]["0.001"] > 0.99
    point = accepting["operating_point"]
    assert point["tpir"] > 0.97 and point["fpir"] < 0.05
    assert overfull["theta"] > 0.99 and overfull["tpir"]["0.001"] < 0.5


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"codes": SMALL["codes"]}, {}, "has no subject"),
        (SMALL | {"masks": SMALL["masks"] & False}, {}, "Every template has an empty mask"),
        (people(60), {}, "two or more each"),
        (part(SMALL, slice(12)), {}, "at least 4 subjects"),
        (SMALL, {"enrolled": 512, "distractors": people(4)}, "needs 492 --distractors, not 4"),
        (SMALL, {"enrolled": 10**7}, "enrolled must be"),
        (SMALL, {"enrolled": 10**6, "splits": 5}, "fewer --splits"),
        (SMALL, {"splits": 0}, "splits must be"),
        (LABELLED, {"distractors": people(4)}, "distractors are 16 x 128"),
        (SMALL, {"methods": ["cascade:rescore=0"]}, "no setting 'rescore'"),
        (SMALL, {"method": "blom"}, "method must be one of"),
        (SMALL, {"method": "bloom", "methods": []}, "not both"),
        (SMALL, {"metod": "bloom"}, "Did you mean 'method'"),
        (SMALL, {"sweep": {"hight": [8]}}, "'hight'"),
        (SMALL, {"method": Listing}, r"not its class: Listing\(\)"),
        (SMALL, {"method": len}, "an object with build"),
        (SMALL, {"method": Listing(lambda size: [size])}, "gave row 20"),
        (SMALL, {"method": Listing(lambda size: np.ones(size, bool))}, "whole row numbers"),
        (LABELLED, {"method": Listing(), "enrolled": 10**6}, "limits it to 838,860"),
    ],
)
def test_bad_requests(arrays, options, message):
    with pytest.raises(InputError, match=message):
        gpuiris.evaluate(arrays, **QUICK | options)


def test_people_missed_by_each_rule():
    arrays = people(320, captures=2, duplicates=0, hard=True)
    results = gpuiris.evaluate(arrays, method="exhaustive", splits=2)
    together, either, both = (results["eye_rules"][rule]["missed"] for rule in EYE_RULES)
    errors = results["methods"][0]["irex"]
    one_eye, two_eyes = (errors[eyes]["at_threshold"]["fnir"] for eyes in ("one_eye", "two_eyes"))
    assert together < either == pytest.approx(two_eyes)
    # Each missed eye is either its person's only one, or one of two.
    assert both + either == pytest.approx(2 * one_eye)
    assert f"{either:.2%} by --eyes either" in results["finding"]["misses"]
