"""Made-up content for the review pages, so that large runs need no search."""

import json
import re

import numpy as np

from gpuiris.formats.tables import Table
from gpuiris.linkage.review.content import PairsPiece, ReviewContent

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
    } | dict.fromkeys(("doubt", "mark", "reviewer", "note"), "")
    whole = {name: np.broadcast_to(x, len(a)) for name, x in (defaults | columns).items()}
    return Table(**{name: text(x) if x.dtype.kind == "U" else x for name, x in whole.items()})


def content(*tables, inconclusive=(), conflicts=(), drawn=None, command="dedup"):
    """Every subject has the records _L, _R and _again. `drawn` collects the rows asked for."""

    def draw(rows):
        if drawn is not None:
            drawn.extend(rows)
        return np.full((2, len(rows), 5, 64), 8, np.uint8)

    def records():
        names = {name for t in tables for side in "ab" for name in t[f"subject_{side}"].tolist()}
        subjects = text(sorted(names))
        return [Table(id=subjects + end, subject=subjects) for end in ("_L", "_R", "_again")]

    return ReviewContent(
        command,
        "the-gallery",
        "the-run",
        "token",
        SUMMARY,
        lambda: [PairsPiece(table, draw) for table in tables],
        records,
        list,
        lambda: inconclusive,
        lambda: conflicts,
        np.ones((2, 50), int),
    )


def page_data(path):
    """A page's data, in which each case has its `rows` as dictionaries."""
    blocks = re.findall(r'application/json">(.*?)</script>', path.read_text(encoding="utf-8"))
    data, rows = map(json.loads, blocks)
    rows = iter(rows)
    for case in data.get("cases", ()):
        values = (next(rows) for _ in range(case["shown"]))
        case["rows"] = [dict(zip(data["columns"], row, strict=True)) for row in values]
    return data
