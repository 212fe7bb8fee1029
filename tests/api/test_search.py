"""`identify` and `dedup`, from arrays to tables."""

import json
from pathlib import Path

import numpy as np
import oracle
import pytest
from helpers import cli, contents, pair_set, part, people, rows_of, tables

import gpuiris
from gpuiris.core.errors import InputError, OutputError

pytestmark = pytest.mark.usefixtures("small_calibration")


@pytest.fixture
def tied(here, small_segments):
    """Small codes with copies and periodic rows, so that scores and shifts tie."""
    arrays = people(280, rows=2, columns=24, captures=2)
    arrays["codes"][[30, 100, 270]] = arrays["codes"][5]
    arrays["masks"][[5, 30, 100, 270, 7, 260, 261]] = True
    for row, shift in ((7, 0), (260, 2), (261, 2)):
        arrays["codes"][row] = np.roll(np.arange(24) // 2 % 2, shift)
    gpuiris.enroll("g", arrays)
    return arrays


@pytest.mark.parametrize("score", ["normalised", "raw"])
@pytest.mark.parametrize("top", [None, 1, 3, 500])
def test_identify_is_the_oracle(score, top, tied):
    probes, normalised = part(tied, slice(12)), score == "normalised"
    bits = [(arrays["codes"], arrays["masks"]) for arrays in (probes, tied)]
    scored = oracle.all_pairs(*bits, 3, normalised)
    expected = []
    for probe in range(12):
        ranked = [(row, *result) for (p, row), result in scored.items() if p == probe]
        ranked.sort(key=lambda hit: -oracle.closeness(hit[1], hit[2], 48, normalised))
        for rank, (row, d, n, shift) in enumerate(ranked[:top], 1):
            match = oracle.is_match(d, n, 48, normalised, 0.25)
            value = 0.5 - (0.5 - d / n) * (n / 48) ** 0.5 if normalised else d / n
            if top or match:
                ids = tied["ids"]
                expected.append(
                    [ids[probe], rank, ids[row], pytest.approx(value), d / n, shift, n, match]
                )
    hits = gpuiris.identify("g", probes, top=top, threshold=0.25, max_shift=3, score=score).hits
    assert [list(row.values())[:8] for row in hits] == expected


def test_dedup_is_the_oracle(tied):
    codes, masks, ids = tied["codes"], tied["masks"], tied["ids"]
    expected = []
    for b in range(280):
        for a in range(b):
            d, n, shift = oracle.compare(codes[a], masks[a], codes[b], masks[b], 2, True)
            if oracle.is_match(d, n, 48, True, 0.2):
                expected.append((ids[a], ids[b], d / n, shift, n))
    pairs = gpuiris.dedup("g", threshold=0.2, max_shift=2).pairs
    columns = (pairs[name].tolist() for name in ("id_a", "id_b", "distance", "shift", "valid_bits"))
    assert list(zip(*columns, strict=True)) == expected
    assert (ids[7], ids[260], 0, -2, 48) in expected


def test_the_files_of_identify(here):
    arrays = people(60)
    awkward = ["=1+1", "-2", "@x", "+y", 'Łukasz, "Ł"', "007", "a\rb", "c\nd", "<script>"]
    arrays["ids"] = np.array(awkward + list(arrays["ids"][9:]))
    gpuiris.enroll("g", part(arrays, slice(50)))
    arrays["masks"][58, :, 12:] = arrays["masks"][59] = False
    np.savez("p.npz", **arrays)
    assert "empty mask" in cli("identify", "g", "p.npz", "-o", "h.csv", ok=False).stderr
    assert not list(here.glob("h*"))
    done = cli("identify", "g", "p.npz", "-o", "h.csv", "--skip-bad", "--top", 1)
    assert "derived for an FPIR of 0.0001" in done.stderr and "false pairs" in done.stderr
    header = (
        "probe_id,rank,gallery_id,score,distance,shift,valid_bits,match,gallery_subject,doubt\n"
    )
    assert Path("h.csv").read_bytes().startswith(header.encode())
    hits = rows_of("h.csv")
    guarded = ["'" + name for name in awkward[:4]] + awkward[4:]
    assert [hit["gallery_id"] for hit in hits[:9]] == guarded
    assert [hit["match"] for hit in hits] == ["true"] * 50 + ["false"] * 9
    statuses = [row["status"] for row in rows_of("h.status.csv")]
    assert statuses == ["match"] * 50 + ["no_match"] * 8 + ["inconclusive"] * 2
    assert gpuiris.identify("g", part(arrays, slice(9))).hits.probe_id.tolist() == awkward


@pytest.mark.parametrize("method", ["exhaustive", "bloom", "cascade"])
def test_no_probes_and_a_gallery_of_one(method, here):
    arrays = people(2)
    gpuiris.enroll("g", part(arrays, slice(1)))
    settings = {"method": method, "threshold": 0.3}
    gpuiris.identify("g", part(arrays, slice(0)), output="h.csv", audit=3, **settings)
    assert rows_of("h.csv") == rows_of("h.status.csv") == []
    assert gpuiris.identify("g", arrays, top=5, **settings).hits.match.tolist() == [True, False]
    gpuiris.dedup("g", "run", audit=3, **settings)
    assert [len(table.splitlines()) for table in tables("run").values()] == [1, 1, 1, 1, 1, 2, 2]
    with pytest.raises(InputError, match="Pass --threshold"):
        gpuiris.identify("g", arrays, method=method)


def _cast(*records):
    """Records (id, subject, eye, true eye), each a fresh capture."""
    captures = people(2 * 20 * 6, captures=20, rows=20, columns=512, duplicates=0, seed=3)
    rows = [20 * true + capture for capture, (*_, true) in enumerate(records)]
    ids, subjects, eyes, _ = map(np.array, zip(*records, strict=True))
    return part(captures, rows) | {"ids": ids, "subjects": subjects, "eyes": eyes}


@pytest.fixture
def registry(here):
    arrays = _cast(
        *[("aL", "A", "L", 0), ("aR", "A", "R", 1), ("bL", "B", "L", 2), ("bR", "B", "R", 3)],
        *[("cL", "C", "L", 0), ("cR", "C", "R", 1)],  # A again
        *[("dL", "D", "L", 3), ("dR", "D", "R", 2)],  # B again, sides swapped
        *[("eL", "E", "L", 0), ("eR", "E", "R", 4)],  # one of A's eyes
        *[("f1", "F", "L", 5), ("f2", "F", "L", 6), ("f3", "F", "L", 5)],  # two people
        ("F", "", "", 5),  # no subject, and an id that is another's subject
        *[("g1", "G", "L", 7), ("g2", "G", "L", 7), ("h", "H", "R", 8)],
    )
    arrays["codes"][15] = arrays["codes"][14]
    arrays["masks"][14:16] = np.arange(512) < 150  # covered, yet a match for each other
    gpuiris.enroll("g", arrays)


def _duplicates(result):
    names = ("subject_a", "subject_b", "eyes_matched", "swapped")
    return list(zip(*(result.duplicates[name].tolist() for name in names), strict=True))


@pytest.mark.parametrize("method", ["exhaustive", "bloom"])
def test_subjects_and_both_eyes(method, registry):
    result = gpuiris.dedup("g", "run", threshold=0.36, method=method)
    assert _duplicates(result) == [
        ("A", "C", 2, False),
        ("A", "E", 1, False),
        ("B", "D", 2, True),
        ("C", "E", 1, False),
        ("F", "F", 1, False),
    ]
    both, one, *_, unlabelled = rows_of("run/duplicates.csv")
    assert {both["id_a"], both["other_id_a"]} == {"aL", "aR"} and float(both["other_score"]) < 0.36
    assert (one["other_id_a"], one["other_id_b"]) == ("aR", "eR") and float(
        one["other_score"]
    ) > 0.4
    assert (unlabelled["other_score"], unlabelled["matching_pairs"]) == ("", "2")
    clusters = [tuple(row.values()) for row in result.clusters]
    assert clusters == [("A", 1), ("C", 1), ("E", 1), ("B", 2), ("D", 2), ("F", 3), ("F", 3)]
    assert pair_set(result.conflicts) == {
        ("F", "L", "f1", 1),
        ("F", "L", "f3", 1),
        ("F", "L", "f2", 2),
    }
    status = dict(zip(result.status.id, result.status.status, strict=True))
    assert ("g1", "g2") in set(zip(result.pairs.id_a, result.pairs.id_b, strict=True))
    assert [status[name] for name in ("aL", "eR", "f2", "g1", "h")] == [
        *("match", "no_match", "no_match", "inconclusive", "no_match")
    ]
    counts = json.loads(Path("run/summary.json").read_text())["counts"]
    assert (counts["swapped"], counts["clusters"], counts["inconclusive"]) == (1, 3, 2)

    def subjects(**rule):
        return ["".join(row[:2]) for row in _duplicates(gpuiris.recluster("g", "run", **rule))]

    assert subjects(eyes="both") == ["AC", "BD"]
    assert subjects(same_side=True) == ["AC", "AE", "CE", "FF"]
    assert subjects(eyes="both", same_side=True) == ["AC"]


def test_tables_do_not_depend_on_how_many_pairs_are_held_at_once(tied, monkeypatch):
    gpuiris.dedup("g", "whole", threshold=0.2)
    monkeypatch.setattr("gpuiris.linkage.evidence.weighing.PASS_PAIRS", 50)
    monkeypatch.setattr("gpuiris.linkage.evidence.weighing.SUBJECT_BINS", 100)
    monkeypatch.setattr("gpuiris.linkage.evidence.subjects.BUCKET_RECORDS", 30)
    monkeypatch.setattr("gpuiris.linkage.evidence.subjects.SCAN_RECORDS", 100)
    monkeypatch.setattr("gpuiris.linkage.findings.TABLE_ROWS", 100)
    monkeypatch.setattr("gpuiris.core.spool.MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr("gpuiris.search.checkpoint.PART_HITS", 70)
    gpuiris.dedup("g", "pieces", threshold=0.2)
    assert tables("whole") == tables("pieces")
    assert min(len(rows_of(f"whole/{name}.csv")) for name in ("duplicates", "doubtful")) > 150


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_nightly_runs_add_up_to_a_full_one(method, here, small_segments):
    arrays = people(900, duplicates=0.2, rows=20, columns=256)
    gpuiris.enroll("g", part(arrays, slice(501)))
    threshold = gpuiris.dedup("g", "0", method=method).summary["threshold"]
    for night, rows in enumerate((slice(501, 502), slice(502, 502), slice(502, 900)), 1):
        gpuiris.enroll("g", part(arrays, rows))
        gpuiris.remove("g", arrays["ids"][[night]])
        summary = gpuiris.dedup("g", f"{night}", since=f"{night - 1}").summary
        assert summary["threshold"] <= threshold and summary["method"] == method
        threshold = summary["threshold"]
        assert summary["workload"].get("pairs", 0) <= (rows.stop - rows.start) * rows.stop
    full = gpuiris.dedup("g", "full")
    assert full.summary["threshold"] == threshold
    if method == "bloom":
        found = {tuple(row.values()) for row in rows_of("3/pairs.csv")}
        true = {tuple(row.values()) for row in rows_of("full/pairs.csv")}
        assert found <= true and len(found) > 0.9 * len(true)
    else:
        assert tables("3") == tables("full") and len(full.duplicates) > 80


def test_reclustering_equals_a_stricter_run(here):
    gpuiris.enroll("g", people(400, duplicates=0.3))
    gpuiris.dedup("g", "loose", threshold=0.33)
    gpuiris.dedup("g", "strict", threshold=0.15)
    gpuiris.enroll("g", people(40, visit=1))
    cli("recluster", "g", "loose", "-o", "again", "--threshold", 0.15)
    assert tables("again") == tables("strict") != tables("loose")
    assert "pairs" not in json.loads(Path("again/summary.json").read_text())["workload"]
    with pytest.raises(InputError, match="needs a full run"):
        gpuiris.recluster("g", "strict", threshold=0.2)
    with pytest.raises(InputError, match="cannot change"):
        gpuiris.dedup("g", since="strict", max_shift=2)
    gpuiris.enroll("other", people(400, duplicates=0.3))
    with pytest.raises(gpuiris.GpuirisError, match="not the gallery that the run was made on"):
        gpuiris.dedup("other", since="strict")


def test_nothing_is_overwritten_but_a_commands_own_results(here):
    np.savez("p.npz", **people(40))
    gpuiris.enroll("g", "p.npz")
    gpuiris.dedup("g", "run")
    gpuiris.identify("g", "p.npz", output="h.csv")
    Path("run/decisions.csv").write_text("mine")
    Path("theirs").mkdir()
    Path("theirs/status.csv").write_text("theirs")
    before = contents(".")
    for output, overwrite in (
        ("run", False),
        ("g", True),
        ("g/run", True),
        ("theirs", True),
        ("p.npz", True),
    ):
        with pytest.raises(OutputError):
            gpuiris.dedup("g", output, overwrite=overwrite)
    for output, overwrite in (
        ("h.csv", False),
        ("p.npz", True),
        ("g/manifest.json", True),
        ("run", True),
    ):
        with pytest.raises(OutputError):
            gpuiris.identify("g", "p.npz", output=output, overwrite=overwrite)
    with pytest.raises(InputError):
        gpuiris.dedup("g", "run", overwrite=True, threshold=2)
    assert contents(".") == before
    gpuiris.dedup("g", "run", overwrite=True, threshold=0.45)
    assert len(rows_of("run/pairs.csv")) > 10 and Path("run/decisions.csv").read_text() == "mine"


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "fast"},
        {"backend": "gpu"},
        {"score": "normal"},
        {"threshold": float("nan")},
        {"threshold": 32},
        {"threshold": 0.3, "fpir": 0.1},
        {"fpir": 0},
        {"max_shift": -1},
        {"top": 0},
        {"workers": 0},
        {"recall": 0.99},
        {"method": "cascade", "recall": 99},
        {"method": "bloom", "options": {"leaves": 12}},
        {"method": "bloom", "options": {"height": 2.5}},
    ],
)
def test_bad_settings_are_named(settings, here):
    gpuiris.enroll("g", people(20))
    name = [*settings.get("options", settings)][-1]
    with pytest.raises(InputError, match=name):
        gpuiris.identify("g", people(2), **settings)


def test_a_long_exhaustive_run_names_the_cascade(here, monkeypatch, caplog):
    gpuiris.enroll("g", people(300))
    gpuiris.dedup("g")
    assert "cascade" not in caplog.text
    monkeypatch.setattr("gpuiris.search.driver.TIMED_FROM_BITS", 0)
    monkeypatch.setattr("gpuiris.search.driver.LONG_SECONDS", 0)
    gpuiris.dedup("g")
    assert "--method cascade" in caplog.text
