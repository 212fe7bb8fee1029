"""What the review pages hold, and their pictures."""

import itertools
import stat

import numpy as np
import pytest
from review_content import content, held, page_data, pairs, text
from scipy.sparse.csgraph import connected_components

from gpuiris.core.templates import Templates
from gpuiris.formats.tables import Table
from gpuiris.linkage.evidence.pictures import MASKED, pictures
from gpuiris.linkage.review.sections import has_bridge
from gpuiris.linkage.review.writer import review_files, write_review


def sections_in(folder):
    return [
        section for path in review_files(folder) for section in page_data(path).get("sections", ())
    ]


def names(sections):
    return [(row["subject_a"], row["subject_b"]) for section in sections for row in section["rows"]]


@pytest.mark.parametrize(("rows", "columns"), [(20, 512), (7, 100), (3, 20), (1400, 8)])
def test_pictures_against_a_loop_over_cells(rows, columns):
    random = np.random.default_rng(rows)
    codes = random.random((2, 4, rows, columns)) < 0.8
    masks = random.random(codes.shape) < np.array([0, 0.5, 0.9, 1])[:, None, None]
    shifts = np.array([3, -5, 3, 0])
    drawn = pictures(*map(Templates.pack, codes, masks), shifts)
    row_edges, column_edges = (
        sorted({cell * size // cells for cell in range(cells + 1)})
        for size, cells in ((rows, 5), (columns, 64))
    )
    assert drawn.shape == (4, len(row_edges) - 1, len(column_edges) - 1)
    for pair, y, x in np.ndindex(drawn.shape):
        cell = slice(*row_edges[y : y + 2]), slice(*column_edges[x : x + 2])
        valid = (np.roll(masks[0, pair], shifts[pair], 1) & masks[1, pair])[cell]
        agree = (np.roll(codes[0, pair], shifts[pair], 1) == codes[1, pair])[cell][valid]
        expected = MASKED if valid.mean() < 0.25 else min(10 * agree.sum() // agree.size, 9)
        assert drawn[pair, y, x] == expected
    assert (drawn[0] == MASKED).all()


def test_undecided_work_comes_first_and_the_least_convincing_of_it(here):
    ring = [(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (4, 5), (3, 5)]
    tables = [
        pairs([0], [1], cluster=1, mark="same", eyes_matched=1),
        pairs([2], [3], cluster=0, mark="different"),
        pairs([4, 5], [5, 6], cluster=0, doubt="crowd", score=0.35),
        pairs([7, 9], [8, 10], cluster=[2, 3], score=[0.1, 0.3], mark=["unsure", ""]),
        pairs([11], [12], cluster=4, eyes_matched=1, valid_bits=900),
        pairs(*(20 + np.transpose(ring)), cluster=5),
        pairs([13], [14], cluster=6, mark="disputed", score=0.1),
        pairs([30], [31], cluster=9, mark="reopened", score=0.05),
        pairs([15], [17], cluster=0, mark="different", contradicted=True),
        pairs([15, 16], [16, 17], cluster=7, mark="same"),
        pairs([18], [19], cluster=8, mark="same", matching_pairs=0, score=np.nan, valid_bits=0),
    ]
    write_review(here, content(*tables))
    assert [path.name for path in here.iterdir()] == ["review.html"]
    assert [
        (c["cluster"], c["subjects"], c["shown"], c["weaknesses"]) for c in sections_in(here)
    ] == [
        (7, 3, 3, ["held by a single link"]),
        (6, 2, 1, []),
        (9, 2, 1, []),
        (4, 2, 1, ["one eye only", "low overlap"]),
        (5, 6, 7, ["held by a single link"]),
        (3, 2, 1, []),
        (2, 2, 1, []),
        (0, 3, 2, []),
        (1, 2, 1, ["one eye only"]),
        (8, 2, 1, []),
        (0, 2, 1, []),
    ]


@pytest.mark.parametrize("cluster", [1, 0])
def test_a_flood_shows_every_member_and_can_be_finished(here, cluster):
    a, b = np.triu_indices(330, 1)
    scores, drawn = np.random.default_rng(0).random(len(a)) / 4, []

    def written(marks):
        pieces = np.array_split(np.arange(len(a)), 3)
        columns = ((a[i], b[i], {"score": scores[i], "mark": marks[i]}) for i in pieces)
        tables = (pairs(x, y, cluster=cluster, **more) for x, y, more in columns)
        write_review(here, content(*tables, drawn=drawn))
        (section,) = sections_in(here)
        return section

    section = written(np.full(len(a), ""))
    everyone = {f"s{n}" for n in range(330)}
    assert (section["pairs"], section["shown"], len(drawn)) == (len(a), 329, 329)
    assert set(np.ravel(names([section]))) == {name for name, _ in section["others"]} == everyone
    assert (here / "review.html").stat().st_size < 400_000

    shown = set(names([section]))
    marked = np.array([(f"s{x}", f"s{y}") in shown for x, y in zip(a, b, strict=True)])
    assert scores[marked].max() < 0.01
    scores = scores[::-1]
    again = written(np.where(marked, "same" if cluster else "different", ""))
    assert shown <= set(names([again]))
    assert sum(not row["mark"] for row in again["rows"]) == (0 if cluster else 329)


def test_a_large_run_is_divided_and_loses_nothing(here):
    crowd, chain, single = np.triu_indices(80, 1), 100 + np.arange(2100), 3000 + 2 * np.arange(600)
    tables = [
        pairs(*crowd, cluster=0, doubt="crowd"),
        pairs(chain, chain + 1, cluster=601),
        pairs(single, single + 1),
    ]
    ids = "r" + text(np.arange(5001))
    unusable = Table(id=ids, subject=ids + "s", reason=text(["masked"] * len(ids)))
    (here / "review").mkdir()
    mine = [here / "review" / name for name in ("marks.csv", "pairs-0001 (Ann).html")]
    for path in [*mine, here / "review/.pairs-0001.html.k3x_9.partial"]:
        path.write_text("kept")
    write_review(here, content(*tables, inconclusive=[unusable], held=[held(ids + "h")]))

    expected = [(row["subject_a"], row["subject_b"]) for table in tables for row in table]
    assert sorted(names(sections_in(here))) == sorted(expected)
    directory = page_data(here / "review.html")["directory"]
    assert {here / page["file"] for page in directory} == set(review_files(here)[1:])
    listed, applicants = [], []
    for page in directory:
        data = page_data(here / page["file"])
        listed += [row[1] for row in data.get("inconclusive", ())]
        subjects = np.unique(names(data.get("sections", ()))).tolist()
        applicants += [row[0] for row in data.get("held", ())]
        named = [name + end for name in subjects for end in ("", "_L", "_R", "_again")]
        named += [
            name for row in data.get("inconclusive", data.get("held", ())) for name in row[:2]
        ]
        assert set(page["names"].split("\n")) == set(named) and page.get("pairs", 0) < 2500
    assert listed == ids.tolist() and applicants == (ids + "h").tolist()
    assert {stat.S_IMODE(path.stat().st_mode) for path in review_files(here)} == {0o600}

    write_review(here, content())
    assert review_files(here) == [here / "review.html"]
    assert set((here / "review").iterdir()) == set(mine)


def test_bridges():
    random = np.random.default_rng(0)

    def parts(edges):
        graph = np.zeros((7, 7))
        graph[tuple(np.transpose(edges))] = 1
        return connected_components(graph, directed=False)[0]

    for _ in range(100):
        edges = [
            list(pair) for pair in itertools.combinations(range(7), 2) if random.random() < 0.45
        ]
        if len(edges) > 1 and parts(edges) == 1:
            assert has_bridge(edges) == any(
                parts([e for e in edges if e != cut]) > 1 for cut in edges
            )
