"""A small run's review page, marks, Parquet, and `compare`."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import TABLES, cli, part, people
from pyarrow import parquet
from review_content import page_data

import gpuiris
from gpuiris.core.errors import InputError

AWKWARD = [
    "=1+1",
    "</script><script>alert(1)</script>",
    "../x",
    "007",
    'Łukasz, "Ł"',
    "<img src=x onerror=alert(1)>",
]


@pytest.fixture
def run(here):
    """Subjects 0 and 1 match on both eyes, 2 and 3 on one; 4 and 5 match only through 6."""
    arrays = people(120, captures=3, duplicates=0, rows=20, columns=512)
    eyes = [0, 3, 1, 4, 6, 9, 7, 12, 18, 21, 24, 27, 19, 28, *range(30, 120, 3)]
    arrays = part(arrays, eyes)
    names = np.repeat([*AWKWARD, *(f"s{n}" for n in range(6, 22))], 2)
    arrays |= {
        "subjects": names,
        "eyes": np.resize(["L", "R"], 44),
        "ids": np.char.add(names, np.resize(["", "R"], 44)),
    }
    arrays["masks"][-1, :, 60:] = False
    gpuiris.enroll("g", arrays)
    return gpuiris.dedup("g", "run", threshold=0.36, parquet=True), arrays


def test_marks_typed_by_hand_last_through_nightly_runs(run, caplog):
    Path("marks.csv").write_text(
        "Subject A;Subject B;Mark\n007;../x;Different\ns7;s8;same\ns9;s10;\n"
    )
    decided = gpuiris.recluster("g", "run", "decided", marks="marks.csv")
    gpuiris.enroll("g", people(2, rows=20, columns=512, seed=4))
    for result in (decided, gpuiris.dedup("g", since="decided")):
        assert "007" not in result.duplicates.subject_b
        assert set(result.clusters.subject) == {*AWKWARD, "s6", "s7", "s8"} - {"007", "../x"}
    Path("marks.csv").write_text(
        f'subject_a,subject_b,mark\n../x,007,same\n{AWKWARD[5]},"Łukasz, ""Ł""",different\n',
        "utf-8",
    )
    assert "007" in gpuiris.recluster("g", "decided", marks="marks.csv").clusters.subject
    assert "still in one cluster" in caplog.text
    for line, message in (
        ("7,../x,same", "'7' is not in the gallery"),
        ("007,../x,maybe", "one of same, different"),
    ):
        Path("marks.csv").write_text(f"subject_a,subject_b,mark\n{line}\n")
        with pytest.raises(InputError, match=message):
            gpuiris.recluster("g", "run", marks="marks.csv")


def test_the_page_has_the_evidence_and_no_code_bits(run):
    data = page_data(Path("run/review.html"))
    assert [(section["cluster"], section["weaknesses"]) for section in data["sections"]] == [
        (3, ["one eye only", "held by a single link"]),
        (2, ["one eye only"]),
        (1, []),
    ]
    assert [row[:2] for row in data["inconclusive"]] == [["s21", "s21R"]]
    for row in (row for section in data["sections"] for row in section["rows"]):
        for eye in ("", "other_"):
            compared = gpuiris.compare(row[f"{eye}id_a"], row[f"{eye}id_b"], "g")
            assert row[f"{eye}picture"] == "".join(compared["picture"])
            assert row[f"{eye}score"] == pytest.approx(compared["score"], abs=1e-6)

    # Inverting every code changes every bit, and nothing on the page.
    gpuiris.enroll("inverted", run[1] | {"codes": ~run[1]["codes"]})
    gpuiris.dedup("inverted", "same", threshold=0.36)
    assert page_data(Path("same/review.html")) | {"token": data["token"]} == data


def test_parquet_arrow_and_pandas_keep_text_exact(run):
    result, arrays = run
    for name in TABLES:
        assert parquet.read_table(f"run/{name}.parquet").equals(getattr(result, name).to_arrow())
    assert result.clusters.to_pandas()["subject"].tolist()[:6] == AWKWARD
    gpuiris.identify("g", part(arrays, slice(0, 12, 2)), output="h.parquet", top=1, threshold=0.3)
    assert parquet.read_table("h.parquet")["gallery_id"].to_pylist() == AWKWARD
    assert parquet.read_table("h.status.parquet")["id"].to_pylist() == AWKWARD


def test_compare(run):
    pair = next(iter(run[0].pairs))
    explained = json.loads(cli("compare", "g", pair["id_a"], pair["id_b"], "--json").stdout)
    assert all(
        explained[name] == pair[name] for name in ("score", "distance", "shift", "valid_bits")
    )
    assert explained["match"] and min(explained["by_shift"].values()) == pair["score"]
    codes = run[1]["codes"][[0, 0]]
    codes[1, :, :128] ^= True
    np.savez("a.npz", codes=codes[0], masks=np.broadcast_to(np.arange(512) < 384, (20, 512)))
    np.savez("b.npz", codes=codes[1])
    printed = cli("compare", "a.npz", "b.npz", "--max-shift", 0, "--threshold", 0.3).stdout
    assert "No match" in printed and printed.count(f"|{'.' * 16}{'#' * 32}{' ' * 16}|") == 5
    assert "no record 'nobody'" in cli("compare", "g", "007", "nobody", ok=False).stderr
