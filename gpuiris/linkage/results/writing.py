"""Writes the tables and review pages of any findings."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.files import write_json
from gpuiris.core.progress import track
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.tables import Table, table_writer
from gpuiris.linkage.evidence.doubts import DOUBTS
from gpuiris.linkage.evidence.weighing import scores_of
from gpuiris.linkage.findings import TABLE_ROWS, Findings
from gpuiris.linkage.marks.people import UNLIKE
from gpuiris.linkage.marks.sheets import evidence_text
from gpuiris.linkage.results.folder import RunFolder, command_of
from gpuiris.linkage.review.content import PairsPiece, ReviewContent, score_histogram
from gpuiris.linkage.review.writer import write_review
from gpuiris.search.presentations import way_names, without_ways


def _pairs(findings: Findings) -> Iterator[PairsPiece]:
    groups, subjects, stored = findings.groups, findings.subjects, findings.stored_numbers
    for pairs in findings.subject_pairs():
        evidence = pairs.evidence
        best, other, group = evidence.best, evidence.other, groups.of(evidence.a)
        scores = np.sort(np.nan_to_num(evidence.normalised_scores(findings.scoring), nan=UNLIKE))
        unusable = [(end >= 0) & ~findings.usable(end) for end in (other.probe, other.gallery)]
        table = pairs.table(
            findings.scoring,
            subjects.records.labels,
            doubt=DOUBTS[evidence.doubt],
            application_a=findings.applications(evidence.a),
            application_b=findings.applications(evidence.b),
            other_shift=without_ways(other).shift,
            other_unusable=unusable[0] | unusable[1],
            presented=way_names(best),
            evidence=evidence_text(stored(best.probe), stored(best.gallery), scores),
            cluster=(np.searchsorted(findings.cluster_names, group) + 1) * pairs.duplicate,
            contradicted=pairs.cleared & (group == groups.of(evidence.b)),
            note=pairs.column("notes"),
            history=pairs.column("history"),
        )
        yield PairsPiece(table, partial(evidence.draw, subjects))


def _records(findings: Findings) -> Iterator[Table]:
    listed: Array = np.empty(0, np.int64)
    for pairs in findings.subject_pairs():
        listed = np.union1d(listed, np.append(pairs.evidence.a, pairs.evidence.b))
    numbers = findings.subjects.records_of(listed)
    for chunk in chunks(len(numbers), TABLE_ROWS):
        labels = findings.subjects.records.labels(numbers[chunk])
        applications = findings.applications(findings.subjects.of(numbers[chunk]))
        yield Table(id=labels.ids, subject=labels.names, application=applications)


def review_content(
    findings: Findings,
    output: RunFolder,
    record: Mapping[str, Any],
    summary: dict[str, Any],
    inconclusive: Callable[[], Iterable[Table]],
    held: Sequence[Table] = (),
) -> ReviewContent:
    """`record` is that of the folder's checkpoint."""
    histogram = score_histogram(np.empty(0), np.empty(0, bool))
    for hits, _ in findings.matches():
        hits = hits[hits.valid > 0]
        scores = scores_of(hits, findings.scoring)
        histogram += score_histogram(scores, ~findings.within_subject(hits))
    return ReviewContent(
        command=command_of(record),
        gallery=str(findings.setup.gallery.path),
        run=output.shown,
        token=record.get("token") or record["admission"],  # release 0.2.0 kept none for `admit`
        summary=summary,
        pairs=lambda: _pairs(findings),
        records=lambda: _records(findings),
        held=lambda: held,
        inconclusive=inconclusive,
        conflicts=lambda: [findings.conflicts.table],
        histogram=histogram,
    )


def write_results(
    output: RunFolder,
    files: Mapping[str, Iterable[Table]],
    content: ReviewContent,
    started: float | None = None,
    save_checkpoint: Callable[[Path], None] | None = None,
) -> None:
    """Replace the folder's results whole. `files` has the pieces of each table under its file's
    name. The summary gets the `seconds` since the command `started`, if that is given."""
    with output.replacing_results(content.token) as drafts:
        if save_checkpoint:
            save_checkpoint(drafts.state)
        with track("Writing", len(files), "tables") as advance:
            for name, pieces in files.items():
                path = drafts.path / name
                table_writer(path.suffix)(path, pieces)
                advance(1)
        write_review(drafts.path, content)
        if started is not None:
            content.summary["seconds"] = time.perf_counter() - started
        write_json(drafts.summary, content.summary)
