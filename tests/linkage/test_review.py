"""The review page in a real browser, marks, Parquet, and `compare`."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import need
from helpers import TABLES, cli, part, people, rows_of
from pyarrow import parquet
from scipy.sparse.csgraph import connected_components

import gpuiris
from gpuiris.core.errors import InputError
from gpuiris.linkage.review import has_bridge

AWKWARD = [
    "=1+1",
    "</script><script>alert(1)</script>",
    "../x",
    "007",
    'Łukasz, "Ł"',
    "<img src=x onerror=alert(1)>",
]
QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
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


def test_the_page_in_a_browser(run, here):
    need(shutil.which("chromium"), "chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, trouble, requests = browser.new_page(), [], []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: trouble.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((here / "run/review.html").as_uri())

        def order():
            return [
                int(re.match(r"Cluster (\d+)", text)[1])
                for text in page.locator(".cluster").all_inner_texts()
            ]

        assert order() == [3, 2, 1] and page.locator("canvas").count() == 8
        assert page.locator(".cluster").first.locator(".doubt").all_inner_texts() == [
            "one eye only",
            "held by a single link",
        ]
        assert all(name in page.inner_text("body") for name in (*AWKWARD, "s21R"))
        page.select_option("#order", "number")
        assert order() == [1, 2, 3]
        for search, mark in (("=1+1", "different"), ("007", "same")):
            page.fill("#search", search)
            page.click(f"button.{mark}")
        with page.expect_download() as download:
            page.click("#save")
        download.value.save_as("run/marks.csv")
        page.reload()
        assert page.locator("button[aria-pressed=true]").count() == 2
        assert not trouble and set(requests) == {page.url}
        browser.close()
    assert '''"'=1+1"''' in Path("run/marks.csv").read_text(encoding="utf-8")
    cli("recluster", "g", "run", "-o", "decided", "--marks", "run/marks.csv", "--eyes", "both")
    assert [row["subject"] for row in rows_of("decided/clusters.csv")] == ["../x", "007"]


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


def test_the_page_holds_no_code_bits_and_a_bounded_number_of_clusters(run, monkeypatch):
    def data(folder):
        text = Path(folder, "review.html").read_text(encoding="utf-8")
        return text, json.loads(re.search(r'application/json">(.*?)</script>', text)[1])["clusters"]

    # Inverting every code changes every bit, and nothing on the page.
    gpuiris.enroll("inverted", run[1] | {"codes": ~run[1]["codes"]})
    gpuiris.dedup("inverted", "same", threshold=0.36)
    assert data("same")[1] == data("run")[1]
    monkeypatch.setattr("gpuiris.linkage.review.CLUSTERS", 2)
    gpuiris.recluster("g", "run", "few")
    assert "Showing 2 of 3" in data("few")[0] and data("few")[1] == data("run")[1][:2]


def test_bridges():
    random = np.random.default_rng(0)

    def parts(edges):
        graph = np.zeros((7, 7))
        graph[tuple(np.transpose(edges))] = 1
        return connected_components(graph, directed=False)[0]

    for _ in range(200):
        edges = [
            list(pair) for pair in itertools.combinations(range(7), 2) if random.random() < 0.45
        ]
        if len(edges) > 1 and parts(edges) == 1:
            assert has_bridge(edges) == any(
                parts([e for e in edges if e != cut]) > 1 for cut in edges
            )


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
