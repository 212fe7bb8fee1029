"""Writes a de-duplication's tables and review pages."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuiris.core.progress import track
from gpuiris.core.records import texts
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table, table_writer
from gpuiris.linkage.findings import TABLE_ROWS, Findings
from gpuiris.linkage.review.content import PairsPiece, ReviewContent, score_histogram
from gpuiris.linkage.review.writer import write_review
from gpuiris.linkage.run_folder import RunFolder
from gpuiris.linkage.status import INCONCLUSIVE


def summary_of(findings: Findings) -> dict[str, Any]:
    """The part of the summary that comes from the tables."""
    a, b = (texts(findings.subjects.names(subjects)) for subjects in findings.contradicted)
    return {
        "eyes": findings.rule.eyes,
        "same_side": findings.rule.same_side,
        "marks": len(findings.verdicts.by_pair),
        "contradicted": [list(pair) for pair in zip(a, b, strict=True)],
        "counts": findings.counts,
    }


def _pairs(findings: Findings) -> Iterator[PairsPiece]:
    gallery, groups = findings.gallery, findings.groups
    for pairs in findings.subject_pairs():
        group = groups.of(pairs.evidence.a)
        cluster = np.searchsorted(findings.cluster_names, group) + 1
        joined = group == groups.of(pairs.evidence.b)
        table = pairs.review_table(findings.setup.goal.scoring, gallery.labels, cluster, joined)
        yield PairsPiece(table, partial(pairs.evidence.draw, gallery.templates))


def _records(findings: Findings) -> Iterator[Table]:
    listed: Array = np.empty(0, np.int64)
    for pairs in findings.subject_pairs():
        listed = np.union1d(listed, np.append(pairs.evidence.a, pairs.evidence.b))
    numbers = findings.subjects.records_of(listed)
    for chunk in chunks(len(numbers), TABLE_ROWS):
        labels = findings.gallery.labels(numbers[chunk])
        yield Table(id=labels.ids, subject=labels.names, application=np.zeros(len(labels), int))


def write_results(
    output: RunFolder, findings: Findings, summary: dict[str, Any], token: str, parquet: bool
) -> None:
    """All but the summary itself, which comes last."""
    output.withdraw_results()
    tables = findings.tables()
    with track("Writing", len(tables), "tables") as advance:
        for name, pieces in tables.items():
            for suffix in [".csv", ".parquet"] if parquet else [".csv"]:
                table_writer(suffix)(output.path / f"{name}{suffix}", pieces())
            advance(1)
    histogram = score_histogram(np.empty(0), np.empty(0, bool))
    for hits, _ in findings.matches:
        scores = findings.setup.goal.scoring.score(hits.differing, hits.valid)
        histogram += score_histogram(scores, ~findings.within_subject(hits))
    content = ReviewContent(
        command="dedup",
        gallery=str(findings.gallery.path),
        run=str(output.path.absolute()),
        token=token,
        summary=summary,
        pairs=lambda: _pairs(findings),
        records=lambda: _records(findings),
        held=list,
        inconclusive=lambda: findings.status(only=INCONCLUSIVE),
        conflicts=findings.conflicts,
        histogram=histogram,
    )
    write_review(output.path, content)
