"""What a de-duplication has found."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.records import LEFT, RIGHT, texts
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.register import Register
from gpuiris.linkage.decisions import DECISIONS, RECAPTURE, REVIEW
from gpuiris.linkage.evidence.doubts import NO_DOUBT, ONLY_TOGETHER, Doubts
from gpuiris.linkage.evidence.leads import Leads
from gpuiris.linkage.evidence.status import INCONCLUSIVE, FairChance, Seen, status_counts, statuses
from gpuiris.linkage.findings import Findings
from gpuiris.linkage.marks.people import locate, sides_seen, with_evidence
from gpuiris.linkage.marks.verdicts import DISPUTED, Verdicts
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.results.writing import review_content, write_results
from gpuiris.linkage.rule import Rule
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.evasion import convincing
from gpuiris.search.noise import noisy_records


def _matches(leads: Leads, checkpoint: Checkpoint) -> Iterator[tuple[Hits, Array]]:
    """The stored pairs that count, with their doubts."""
    setup, subjects = leads.setup, leads.subjects

    def matching() -> Iterator[Hits]:
        for hits in checkpoint.hits():
            yield hits[setup.goal.matches(hits) & convincing(setup, subjects.presenter, hits)]

    def of_one_eye(hits: Hits) -> Array:
        """Such a pair accuses nobody."""
        one_eye: Array = subjects.eye_of(hits.probe) == subjects.eye_of(hits.gallery)
        return one_eye

    yield from Doubts(setup, subjects.views, subjects.eye_of, matching, exempt=of_one_eye)
    for hits in checkpoint.hits() if leads.rule else ():
        together = leads.kept(hits[~setup.goal.matches(hits)])
        yield together, np.full(len(together), ONLY_TOGETHER, np.uint8)


def _findings(leads: Leads, checkpoint: Checkpoint, scratch: Path | None) -> Findings:
    setup, subjects, rule = leads.setup, leads.subjects, Rule.from_json(checkpoint.record["rule"])
    gallery = setup.gallery
    matches = _matches(leads if rule.eyes == "together" else replace(leads, rule=None), checkpoint)
    flags = ~FairChance(setup).of_gallery(gallery) * np.uint8(Seen.TOO_MASKED)
    flags[noisy_records(gallery, setup.goal)] |= np.uint8(Seen.TOO_NOISY)
    flags[checkpoint.set_aside] |= np.uint8(Seen.SET_ASIDE)
    register = Register.latest(gallery)
    marks = with_evidence([*register.marks, *rule.marks], register)
    marked, by_name = locate(marks, register, gallery.end)
    verdicts = Verdicts(
        marks, np.where(marked >= 0, subjects.of(marked), -1), by_name, sides_seen(marks, register)
    )
    return Findings(setup, subjects, matches, flags, verdicts, rule, scratch)


def _counts(findings: Findings) -> dict[str, int]:
    subjects = findings.subjects
    counts = Counter(templates=int(subjects.live.sum()), pairs=0, doubted_pairs=0, subjects=0)
    for _, doubts in findings.matches():
        doubts = doubts[doubts != ONLY_TOGETHER]
        counts["pairs"] += len(doubts)
        counts["doubted_pairs"] += int(np.count_nonzero(doubts))
    for numbers in findings.live_numbers():
        counts["subjects"] += int(np.count_nonzero(subjects.of(numbers) == numbers))
        counts.update(status_counts(statuses(findings.seen[numbers])[0]))
        counts["set_aside"] += int(np.count_nonzero(findings.seen[numbers] & Seen.SET_ASIDE.value))
    for pairs in findings.subject_pairs():
        best = pairs.evidence.best[pairs.duplicate]
        sides = subjects.eyes[best.probe] * subjects.eyes[best.gallery]
        counts["duplicates"] += len(best)
        counts["swapped"] += int(np.count_nonzero(sides == LEFT * RIGHT))
        counts["doubtful"] += int(pairs.doubtful.sum())
        counts["together"] += int((pairs.evidence.doubt[pairs.doubtful] == ONLY_TOGETHER).sum())
    for pairs in findings.all_subject_pairs():
        undoubted = pairs.evidence.doubt == NO_DOUBT
        counts["one_eye_only"] += int((undoubted & ~pairs.evidence.both_eyes).sum())
    counts["contradicted_marks"] = findings.contradicted.shape[1]
    counts["disputed_marks"] = findings.verdicts.pairs(DISPUTED).shape[1]
    counts["clusters"] = len(findings.cluster_names)
    counts["conflicts"] = findings.conflicts.eye_count
    for decision in (REVIEW, RECAPTURE):
        count = np.count_nonzero(findings.decided.decision == decision)
        counts[f"subjects_to_{DECISIONS[decision]}"] = int(count)
    return dict(counts)


class Deduplication:
    """A run's `summary`, and its tables, each made when it is first asked for. Nothing that is done
    to the run's folder afterwards changes them."""

    def __init__(
        self, leads: Leads, checkpoint: Checkpoint, summary: dict[str, Any], scratch: Path | None
    ) -> None:
        self._findings = findings = _findings(leads, checkpoint, scratch)
        self._record, self.any_named = checkpoint.record, findings.subjects.any_named
        a, b = (texts(findings.subjects.names(subjects)) for subjects in findings.contradicted)
        self.summary: dict[str, Any] = summary | {
            "eyes": findings.rule.eyes,
            "same_side": findings.rule.same_side,
            "marks": sum(bool(verdict.mark) for verdict in findings.verdicts.by_pair.values()),
            "contradicted": [list(pair) for pair in zip(a, b, strict=True)],
            "counts": _counts(findings),
        }
        if findings.rule.evasion:
            self.summary["searched"] = list(findings.subjects.presenter.ways)

    @cached_property
    def pairs(self) -> Table:
        return Table.join(self._findings.pairs())

    @cached_property
    def duplicates(self) -> Table:
        return Table.join(self._findings.duplicates())

    @cached_property
    def doubtful(self) -> Table:
        return Table.join(self._findings.doubtful())

    @cached_property
    def subjects(self) -> Table:
        return Table.join(self._findings.decisions())

    @cached_property
    def clusters(self) -> Table:
        return Table.join(self._findings.clusters())

    @property
    def conflicts(self) -> Table:
        return self._findings.conflicts.table

    @cached_property
    def status(self) -> Table:
        return Table.join(self._findings.status())

    def write(self, output: RunFolder, parquet: bool, started: float | None = None) -> None:
        findings = self._findings
        tables: dict[str, Callable[[], Iterable[Table]]] = {
            "pairs": findings.pairs,
            "duplicates": findings.duplicates,
            "doubtful": findings.doubtful,
            "clusters": findings.clusters,
            "conflicts": lambda: [self.conflicts],
            "status": findings.status,
            "subjects": findings.decisions,
        }
        suffixes = (".csv", ".parquet") if parquet else (".csv",)
        files = {name + suffix: pieces() for name, pieces in tables.items() for suffix in suffixes}

        def inconclusive() -> Iterator[Table]:
            return findings.status(only=INCONCLUSIVE)

        content = review_content(findings, output, self._record, self.summary, inconclusive)
        write_results(output, files, content, started)

    def __repr__(self) -> str:
        return f"Deduplication({self.summary['counts']})"
