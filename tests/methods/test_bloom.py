"""The rest of the thesis: its model, its counts, and the variants of the forest."""

import numpy as np
import oracle
import pytest
from helpers import cli, pair_set, part, people

import gpuiris
from gpuiris import backends
from gpuiris.core.errors import InputError
from gpuiris.core.templates import Templates
from gpuiris.methods.bloom import Bloom, model
from gpuiris.search.setup import Setup


@pytest.mark.parametrize(
    ("height", "width", "trees", "selected", "compared", "omega", "fraction"),
    [
        (12, 8, 1, None, 16, 8.39e6, 0.094),
        (8, 16, 16, None, 128, 2.10e6, 0.024),
        (12, 32, 16, None, 128, 1.68e7, 0.188),
        (8, 16, 16, 8, 80, 1.31e6, 0.015),
        (8, 16, 16, 1, 24, 3.93e5, 0.004),
    ],
)
def test_the_thesis_workloads(height, width, trees, selected, compared, omega, fraction):
    none = Templates.pack(*np.ones((2, 0, 20, 512), bool))
    options = {"height": height, "width": width, "trees": trees}
    method = Bloom.configure(none, 512, backends.choose("numpy")[0], options)
    bits = method.shape(none.geometry).bits
    assert method.leaves * trees == 512 and model.comparisons(512, trees, selected) == compared
    assert float(f"{compared * bits:.2e}") == omega
    assert round(model.workload_fraction(compared, bits, 512, 10240), 3) == fraction


def test_the_worked_example_and_the_model():
    size = model.filter_size(8, 16, epsilon=8)
    assert round(size, 1) == 7.5 and round(model.root_size(8, 7.5, 25)) == 133
    assert round(model.theta(8, 7.5, 25), 2) == 0.52
    assert (model.comparisons(512, 16, first=True), model.comparisons(512, 256)) == (64, 512)
    random = np.random.default_rng(0)
    overlaps = [
        (random.permutation(256)[:8] < round(model.root_size(8, 8, 25))).sum() for _ in range(5000)
    ]
    measured = np.bincount(overlaps, minlength=17) / 5000
    assert model.hellinger(model.overlap_distribution(8, 16, 8, 25), measured) < 0.03
    assert model.hellinger(np.array([1, 0]), np.array([0, 1])) == 1


def _sets(arrays, row, options):
    """The transform, read directly: reorder, vote, then filters."""
    code, mask = arrays["codes"][row], arrays["masks"][row] | (not options.get("masks", 1))
    order = [
        r
        for first in range(options.get("reorder", 1))
        for r in range(first, 12, options.get("reorder", 1))
    ]
    code, mask = code[order], mask[order]
    if options.get("vote"):
        rows = [[max(r - 1, 0), r, min(r + 1, 11)] for r in range(12)]
        patches = [[code[near][:, [c - 1, c, (c + 1) % 48]] for c in range(48)] for near in rows]
        code = np.sum(patches, axis=(2, 3)) >= 5
    return oracle.bloom_filters(code, mask, 6, 12, [0, 6], options.get("extremes"))


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"trees": 1}, {}),
        ({"trees": 4, "extremes": 1, "masks": 0}, {}),
        ({"trees": 4, "selected": 2, "reorder": 2, "vote": 1}, {}),
        ({"trees": 4, "first": 1}, {"threshold": 0.7}),
        ({"trees": 4, "selected": 3, "first": 1, "quick": 1}, {"threshold": 0.7, "accept": True}),
        ({"trees": 4, "selected": 3, "ordered": 1}, {"drop": 0.08}),
    ],
)
@pytest.mark.parametrize("eyes", [1, 2])
def test_lookups_are_algorithms_4_2_and_5_1(options, rule, eyes, backend, monkeypatch):
    monkeypatch.setattr(backends, "attempt", lambda name: backend)
    shape = {"rows": 12, "columns": 48, "rotation": 0, "duplicates": 0}
    enrolled, probes = (people(count, visit=visit, **shape) for visit, count in ((0, 64), (1, 80)))
    probes = part(probes, slice(56, 72))

    def inputs(arrays, rows=slice(None)):
        return [part(part(arrays, slice(eye, None, 2)), rows) for eye in range(eyes)]

    def fused(arrays, entry):
        return oracle.union([_sets(arrays, 2 * entry + eye, options) for eye in range(eyes)])

    leaves = 32 // options["trees"]
    settings = {name: value for name, value in options.items() if name != "trees"}
    # Inserting into a built forest, after a lookup, must give the forest of all the entries.
    forest = gpuiris.Forest(
        *inputs(enrolled, slice(5)), height=6, width=12, leaves=leaves, turns=0, **settings
    )
    for rows in (slice(5, 6), slice(6, 32)):
        forest.lookup(*inputs(probes))
        forest.insert(*inputs(enrolled, rows))
    found = forest.lookup(*inputs(probes), **rule)

    trees = [
        [fused(enrolled, first + leaf) for leaf in range(leaves)] for first in range(0, 32, leaves)
    ]
    whole = 8 << 16
    enough, leap = (
        int((1 - rule.get("threshold", -9)) * whole) + 1,
        round(rule.get("drop", 9) * whole),
    )
    for probe in range(8):
        filters, roots, compared = fused(probes, probe), dict.fromkeys(range(len(trees))), 0
        if "selected" in options:
            scores = {tree: oracle.similarity(filters, oracle.union(trees[tree])) for tree in roots}
            roots = dict(sorted(scores.items(), key=lambda item: -item[1])[: options["selected"]])
            compared = len(trees)
        expected = []
        for tree, root in roots.items():
            ways = (
                options.get("quick"),
                options.get("ordered"),
                enough if "accept" in rule else 1e9,
                leap,
            )
            node, similarity, steps, gain = oracle.descend(filters, trees[tree], root, *ways)
            span = node and leaves >> node.bit_length() - 1
            accepted = bool(node) and (similarity >= enough or gain >= leap)
            compared += steps
            entry = tree * leaves + node * span % leaves
            expected.append((entry, span, 1 - similarity / whole, accepted))
            if accepted and options.get("first"):
                break
        rows = [row for row in found if row["probe"] == probe]
        assert sorted(
            (r["entry"], r["entries"], r["dissimilarity"], r["accepted"]) for r in rows
        ) == sorted(expected)
        assert rows[0]["comparisons"] == compared


def test_variants_save_work_and_invent_nothing(here):
    gpuiris.enroll("g", people(2000, duplicates=0.1, rows=20, columns=512))
    true, plain = (gpuiris.dedup("g", method=method) for method in ("exhaustive", "bloom"))
    for options in ({"first": 1}, {"quick": 1}, {"ordered": 1}, {"selected": 2}):
        varied = gpuiris.dedup("g", method="bloom", options=options)
        found, every = (pair_set(result.pairs) for result in (varied, true))
        assert found <= every and len(found) > 0.85 * len(every) > 100
        work = [result.summary["workload"]["node_comparisons"] for result in (varied, plain)]
        assert work[0] < work[1]
    with pytest.raises(InputError, match="no setting 'rescore'"):
        gpuiris.dedup("g", method="bloom", options={"rescore": 0})


def test_the_quality_check_is_off_by_default_and_lists_what_it_rejects(here):
    arrays = people(4)
    arrays["masks"][1:3] = np.arange(128) < [[[64]], [[65]]]
    np.savez("t.npz", **arrays)
    assert gpuiris.enroll("all", "t.npz").enrolled == 4
    printed = cli("enroll", "g", "t.npz", "--min-valid", 0.5).stdout
    assert f"'{arrays['ids'][1]}': only 50.0% of its bits" in printed and "Enrolled 3" in printed


def test_plan_predicts_what_index_builds(here, monkeypatch):
    monkeypatch.setattr("gpuiris.evaluation.planning.TRIAL_SECONDS", 0.01)
    monkeypatch.setattr("gpuiris.evaluation.planning.TRIAL_BITS", 1 << 25)
    gpuiris.enroll("g", people(3000, rows=20, columns=512))
    made = gpuiris.plan(3000, sample="g")
    built, forest = gpuiris.index("g", "bloom"), made["forests"][0]
    assert all(forest[name] == built[name] for name in ("height", "width", "leaves"))
    assert 6 < forest["epsilon"] < 10 and forest["hellinger"] < 0.4
    assert forest["theta"] == pytest.approx(forest["measured_theta"], abs=0.15)
    assert made["threshold"] == pytest.approx(
        Setup.make(gpuiris.Gallery("g"), gpuiris.Settings()).goal.threshold, abs=0.015
    )
    stored = sum(path.stat().st_size for path in (here / "g").rglob("*.h5"))
    assert made["methods"][2]["disk_bytes"] == pytest.approx(stored, rel=0.03)
    assert made["recommended"] == "exhaustive"
    large = gpuiris.plan(people=10**7, nightly=50, rows=8, columns=256, method=["cascade", "sieve"])
    _, cascade, sieve = large["methods"]
    assert large["recommended"] == "sieve" and 10**4 < sieve["pays_from"] < 10**6
    assert sieve["pairs_per_second"] > 3 * 2e7 / sieve["seconds_per_probe"]
    assert cascade["night_seconds"] == pytest.approx(5 * 100 * cascade["seconds_per_probe"])
    assert large["false_pairs"]["dedup"] == pytest.approx(1000, rel=0.2)
    assert [cascade["miss_rate"], sieve["miss_rate"]] == pytest.approx([0.001, 0.04])
