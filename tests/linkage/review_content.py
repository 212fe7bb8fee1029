"""Made-up content for the review pages, so that large runs need no search."""

import json
import re

import numpy as np

from gpuiris.formats.tables import Table
from gpuiris.linkage.review.content import PairsPiece, ReviewContent, history_text
from gpuiris.linkage.review.selection import subjects_in

SUMMARY = {
    "method": "exhaustive",
    "threshold": 0.36,
    "threshold_source": "given",
    "expected_false_pairs": None,
    "settings": {"score": "normalised"},
    "time": "2020-01-02T03:04:05Z",
    "user": "operator",
    "counts": {"templates": 1000},
}


def text(values):
    return np.asarray(values).astype(np.dtypes.StringDType())


def pairs(a, b, **columns):
    """Subjects are names, or numbers that become s0, s1 and so on. Each row is its own cluster."""
    a, b = (text(x) if isinstance(x[0], str) else "s" + text(x) for x in (a, b))
    defaults = {
        "subject_a": a,
        "subject_b": b,
        "id_a": a + "_L",
        "id_b": b + "_L",
        "other_id_a": a + "_R",
        "other_id_b": b + "_R",
        "score": 0.2,
        "other_score": 0.2,
        "shift": 0,
        "other_shift": 0,
        "valid_bits": 8000,
        "eyes_matched": 2,
        "swapped": False,
        "matching_pairs": 2,
        "cluster": 1 + np.arange(len(a)),
        "contradicted": False,
        "application_a": 0,
        "application_b": 0,
        "other_unusable": False,
    } | dict.fromkeys(("doubt", "mark", "reviewer", "note", "history", "presented", "evidence"), "")
    whole = {name: np.broadcast_to(x, len(a)) for name, x in (defaults | columns).items()}
    return Table(**{name: text(x) if x.dtype.kind == "U" else x for name, x in whole.items()})


def marked(*verdicts):
    """The columns for pairs that each have a verdict, such as ("same", "Ann same", "Bo unsure")."""
    marks = [[entry.split() for entry in verdict[1:]] for verdict in verdicts]
    return {
        "mark": [verdict[0] for verdict in verdicts],
        "reviewer": ["; ".join(reviewer for reviewer, _ in pair) for pair in marks],
        "history": [
            history_text((*x, 1e9 + n, 1e9 + n) for n, x in enumerate(pair)) for pair in marks
        ],
    }


def held(names, **columns):
    """Applicants who are held because their names are taken."""
    defaults = {"decision": "review", "candidate": names, "reason": "the name is taken"}
    defaults |= {"advice": "Apply under another name.", "applied": SUMMARY["time"]}
    texts = {name: text(np.broadcast_to(x, len(names))) for name, x in (defaults | columns).items()}
    return Table(subject=text(names), application=1 + np.arange(len(names)), **texts)


def content(*tables, held=(), inconclusive=(), conflicts=(), drawn=None, **more):
    """Every subject has the records _L, _R and _again. `drawn` collects the rows asked for."""

    def draw(rows):
        if drawn is not None:
            drawn.extend(rows)
        return np.full((2, len(rows), 5, 64), 8, np.uint8)

    def records():
        subjects = {x for t in tables for side in ("_a", "_b") for x in subjects_in(t, side)}
        names, numbers = text([x[0] for x in subjects]), np.array([x[1] for x in subjects])
        ends = ("_L", "_R", "_again")
        return [Table(id=names + end, subject=names, application=numbers) for end in ends]

    defaults = {"command": "dedup", "gallery": "the-gallery", "run": "the-run", "summary": SUMMARY}
    return ReviewContent(
        **defaults | more,
        token="token",
        pairs=lambda: [PairsPiece(table, draw) for table in tables],
        records=records,
        held=lambda: held,
        inconclusive=lambda: inconclusive,
        conflicts=lambda: conflicts,
        histogram=np.ones((2, 50), int),
    )


def page_data(path):
    """A page's data, in which each section has its `rows` as dictionaries."""
    block = re.search(r'application/json">(.*?)</script>', path.read_text(encoding="utf-8"))
    data = json.loads(block[1])
    rows = iter(data.get("pairs", ()))
    for section in data.get("sections", ()):
        values = (next(rows) for _ in range(section["shown"]))
        section["rows"] = [dict(zip(data["columns"], row, strict=True)) for row in values]
    return data
