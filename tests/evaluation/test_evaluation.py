import json
import re
from pathlib import Path

import numpy as np
import oracle
import pytest
from helpers import cli, contents, part, people

import gpuiris
from gpuiris.core.errors import InputError, OutputError
from gpuiris.evaluation import identification, verification, workload
from gpuiris.evaluation.answers import Answers
from gpuiris.evaluation.dataset import Dataset
from gpuiris.evaluation.splits import make_split
from gpuiris.formats.intake import read_records

LABELLED = people(720, captures=3, duplicates=0, rows=20, columns=256)


def test_rates_by_hand():
    genuine = [(0.1, 1), (0.3, 1), (0.41, 1), (0.2, 2), (np.inf, 0)]
    score, rank = np.array(genuine + [(0.3, 0), (0.4, 0)] + [(0.45, 0)] * 298).T
    answers = Answers(score, score < 0.3, np.full(305, 10), rank > 0, rank, score, score < 0.3)
    rates = identification.rates(answers, 5, 50)
    assert rates["tpir"] == {"0": 0.2, "0.001": 0.2, "0.01": 0.6}
    assert rates["fpir_supported"] == {"0": False, "0.001": False, "0.01": True}
    assert rates["cmc"][:3] == [0.6, 0.8, 0.8]
    assert (rates["hit_rate"], rates["penetration_rate"]) == (0.8, 0.2)
    assert (rates["gamma"], rates["tau"]) == pytest.approx((0.8, 0.2 * 2**0.5))


def test_the_equal_error_rate_of_two_bells():
    centres = (np.arange(4000) + 0.5) / 4000
    bells = np.exp(-(((centres - [[0.3], [0.5]]) / 0.05) ** 2) / 2)
    summary = verification.summarise((1e6 * bells).astype(int))
    assert (summary["eer"], summary["d_prime"]) == pytest.approx((0.02275, 4), rel=1e-3)


def test_where_an_index_starts_to_pay():
    def size(*costs):
        curves = [
            [{"enrolled": n, "x": x} for n, x in zip((10, 20, 40), own, strict=True)]
            for own in (costs, (10, 20, 40))
        ]
        return tuple(workload.pays_from(*curves, "x").values())

    assert size(1, 2, 4) == (10, False) and size(30, 30, 30) == (30, False)
    assert size(60, 60, 60) == (60, True) and size(11, 22, 44) == (None, True)


@pytest.mark.parametrize("both_eyes", [False, True])
def test_the_split_is_open_set_and_seeded(both_eyes):
    dataset, extra = (
        Dataset.from_labels(read_records([LABELLED])),
        read_records([people(400, rows=20, columns=256, seed=9)]),
    )
    sets, again, other = (
        make_split(dataset, extra.templates, 150, seed, both_eyes) for seed in (1, 1, 2)
    )
    row_of = {code.tobytes(): row for row, code in enumerate(dataset.records.templates.codes)}

    def rows(templates):
        return np.array([row_of.get(code.tobytes(), -1) for code in templates.codes])

    assert (
        rows(sets.probes[0]).tolist()
        == rows(again.probes[0]).tolist()
        != rows(other.probes[0]).tolist()
    )
    eyes = 1 if both_eyes else 2
    counts = {"enrolled": 75 * eyes, "distractors": 15 * eyes, "genuine": 120 * eyes}
    assert sets.counts() == counts | {"impostor": 162 * eyes, "training": 18 * eyes}
    for enrolled, probes, training in zip(
        *(map(rows, own) for own in (sets.enrolled, sets.probes, sets.training)), strict=True
    ):
        genuine, impostors = np.split(probes, [counts["genuine"]])
        assert (dataset.eye[genuine] == dataset.eye[enrolled[sets.mates[: len(genuine)]]]).all()
        enrolled = enrolled[enrolled >= 0]
        assert len(set(dataset.eye[enrolled])) == len(enrolled) and not set(enrolled) & set(probes)
        subjects = [set(dataset.person[own]) for own in (enrolled, impostors, training)]
        assert len(set().union(*subjects)) == sum(map(len, subjects)) == 120


def test_verification_counts_each_pair_once():
    arrays = people(60, captures=3, duplicates=0, rows=8, columns=64, hard=True)
    codes = gpuiris.evaluate(arrays, methods=["bloom"], max_shift=2, score="raw", threshold=0.3)[
        "verification"
    ]
    bits = arrays["codes"], arrays["masks"]
    scored = oracle.all_pairs(bits, bits, 2, normalised=False)
    filters = [oracle.bloom_filters(*own, 8, 16, [0]) for own in zip(*bits, strict=True)]
    bloom = next(row for row in codes["bloom"] if (row["height"], row["width"]) == (8, 16))
    for name, same in (("genuine", True), ("impostor", False)):
        pairs = [(a, b) for a, b in scored if a > b and (a // 3 == b // 3) == same]
        distances = [scored[pair][0] / scored[pair][1] for pair in pairs]
        expected = {"count": len(pairs), "mean": np.mean(distances), "deviation": np.std(distances)}
        assert codes["codes"][name] == pytest.approx(expected, abs=3e-4)
        alike = np.mean([oracle.similarity(filters[a], filters[b]) for a, b in pairs]) / (4 << 16)
        assert bloom[name]["mean"] == pytest.approx(1 - alike, abs=3e-4)


def test_the_command_its_files_and_its_counts(here):
    arrays = LABELLED | {"subjects": LABELLED["subjects"].astype("U30")}
    arrays["subjects"][3:6] = arrays["subjects"][2] = "<script>[red]"
    np.savez("in.npz", **arrays)
    np.savez("extra.npz", **people(1000, rows=20, columns=256, seed=9))
    thesis = "bloom:rescore=0,turns=0,trees=16"
    methods = ["cascade", "bloom:share=0.5", thesis, f"{thesis},selected=4,both_eyes=1"]
    methods.append("bloom:both_eyes=1")
    options = [f"--method={name}" for name in methods] + [
        "--sweep",
        "recall=0.9,0.999",
        "--max-shift",
        8,
    ]
    done = cli(
        "evaluate", "in.npz", "-o", "out", "--distractors", "extra.npz", "--enrolled", 512, *options
    )
    assert "'<script>[red]' L" in done.stdout and "%*" in done.stdout
    results = json.loads(Path("out/results.json").read_text())
    found = {method["label"]: method for method in results["methods"]}
    assert list(found) == [
        "exhaustive",
        "exhaustive:both_eyes=1",
        "cascade:recall=0.9",
        "cascade:recall=0.999",
        *methods[1:],
    ]
    for method in found.values():
        assert list(method["tpir"]) == ["0", "0.001", "0.01"] and method["tpir"]["0.01"] > 0.8
        assert method["probes_per_second"] > 0 and method["hit_rate"] >= method["cmc"][-1]
        exact = method["method"] == "exhaustive"
        assert (method["workload_fraction"] == method["penetration_rate"] == 1) == exact
    # 16 descents of five levels, against the formula's four; each of 32 filters of 256 bits.
    work = found[thesis]["workload"]
    assert (work["omega"]["worst"], work["formula"]["omega"]) == (160 * 8192, 128 * 8192)
    assert (
        work["baseline_omega"] == 512 * 17 * 5120
        and found[thesis]["pays_from"]["bits"]["enrolled"] == 16
    )

    page = Path("out/report.html").read_text()
    assert page.count("<svg") == 6 and "&lt;script&gt;[red]" in page and "<script" not in page
    assert not re.search(r"""(src|href)=["'](?!#)""", page)
    before = contents("out")
    with pytest.raises(OutputError, match="--overwrite"):
        gpuiris.evaluate("in.npz", output="out")
    assert contents("out") == before


def test_label_errors_are_found_and_merged():
    arrays = people(900, captures=3, duplicates=0.2, rows=20, columns=256)
    planted = {(a, b) for a, b in zip(arrays["people"], arrays["subjects"], strict=True) if a != b}
    given, merged = (
        gpuiris.evaluate(arrays, methods=[], merge_labels=merge) for merge in (False, True)
    )
    assert {tuple(error["subjects"]) for error in given["label_errors"]} == planted
    assert (given["data"]["eyes"], merged["data"]["eyes"]) == (300, 240)
    assert given["methods"][0]["tpir"]["0"] < 0.5 < 0.95 < merged["methods"][0]["tpir"]["0"]


def test_the_thesis_on_real_eyes(iitd):
    if iitd.stem == "iitd-open-iris":
        pytest.skip("the thesis used the other two encoders")
    common = "bloom:rescore=0,turns=0,"
    systems = ["trees=8,selected=4", "height=12,trees=8,selected=2,both_eyes=1", "width=64,trees=1"]
    results = gpuiris.evaluate(iitd, methods=[common + own for own in systems], merge_labels=True)
    selective, both, overfull = results["methods"][2:]
    assert len({tuple(error["subjects"]) for error in results["label_errors"]}) == 6
    assert selective["tpir"]["0.001"] > 0.97 and both["tpir"]["0.001"] > 0.99
    assert overfull["theta"] > 0.99 and overfull["tpir"]["0.001"] < 0.5


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"codes": LABELLED["codes"]}, {}, "has no subject"),
        (people(60), {}, "two or more each"),
        (part(LABELLED, slice(12)), {"threshold": 0.3}, "at least 4 subjects"),
        (LABELLED, {"enrolled": 512}, "--distractors"),
        (LABELLED, {"distractors": people(4)}, "distractors are 16 x 128"),
        (LABELLED, {"methods": ["cascade:rescore=0"]}, "no setting 'rescore'"),
        (LABELLED, {"methods": ["blom"]}, "method must be one of"),
        (LABELLED, {"sweep": {"hight": [8]}}, "'hight'"),
    ],
)
def test_bad_requests(arrays, options, message):
    with pytest.raises(InputError, match=message):
        gpuiris.evaluate(arrays, **options)
