"""From a batch's matches to one decision for each applicant."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuiris.core.records import LEFT, RIGHT, Labels
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import Mark
from gpuiris.linkage import decisions
from gpuiris.linkage.admission.applicants import Applicants
from gpuiris.linkage.admission.cases import Cases
from gpuiris.linkage.admission.matching import Matches
from gpuiris.linkage.admission.results import AdmissionResults
from gpuiris.linkage.decisions import DUPLICATE, RECAPTURE, REVIEW, Grounds
from gpuiris.linkage.groups import Groups
from gpuiris.linkage.marks import OPEN
from gpuiris.linkage.probe_matches import add_matches, status_table, unsearched_flags
from gpuiris.linkage.review.content import score_histogram
from gpuiris.linkage.status import statuses


@dataclass(frozen=True)
class Outcome:
    """`to_enrol` lists the batch's rows. `open_marks` name the pairs that await a reviewer."""

    results: AdmissionResults
    to_enrol: Array
    open_marks: list[Mark]


class Decider:
    """`faults` has the intake's finding on each record. `admitted` lists the enrolment numbers
    that an earlier pass over this batch gave out."""

    def __init__(
        self,
        applicants: Applicants,
        matches: Matches,
        faults: Array,
        admitted: Array,
        scratch: Path,
    ) -> None:
        self._applicants, self._matches, self._faults = applicants, matches, faults
        self._gallery: Gallery = matches.records.gallery
        self._labels, self._applicant = applicants.records.labels, applicants.applicant
        self._marks = self._gallery.marks()
        self._cases = Cases(applicants, matches, self._marks, scratch)
        enrolled_rows = np.isin(self._labels.ids, self._gallery.ids(admitted))
        self._already_in = np.unique(self._applicant[enrolled_rows])
        self._unsearched = unsearched_flags(
            matches.setup, applicants.records.templates, matches.set_aside
        )
        self._usable = (self._unsearched == 0) & (faults == b"")
        evidence, labels = self._cases.pairs.evidence, self._cases.labels
        a, b = labels(evidence.a), labels(evidence.b)
        self._same_name = (a.names == b.names) & (a.subjects == b.subjects)

    def _of_pairs(self) -> list[Grounds]:
        """Of two applicants who match, the later is the duplicate. A doubt holds back both."""
        cases, scoring = self._cases, self._matches.setup.goal.scoring
        standing = ~cases.pairs.cleared
        ways, same_name = cases.ways()[standing].astype("S"), self._same_name[standing]
        of_candidate, of_applicant = cases.pairs.grounds(scoring)
        reason = np.where(
            ways == b"", of_applicant.reason, of_applicant.reason + b", presented " + ways
        )
        returning = same_name & (of_applicant.decision == DUPLICATE)
        reason = np.where(returning, b"already enrolled under this name", reason)
        earlier, later = (
            cases.applicant[of_candidate.subject],
            cases.applicant[of_applicant.subject],
        )
        holds_earlier = (of_candidate.decision == REVIEW) | np.isin(later, self._already_in)
        return [
            replace(of_applicant, subject=later, reason=reason),
            replace(of_candidate, subject=earlier, reason=reason)[(earlier >= 0) & holds_earlier],
        ]

    def _of_taken_labels(self) -> list[Grounds]:
        """Enrolling these would fuse two people, or repeat an id."""
        found = []
        for column, reason in (
            ("subjects", b"the name is that of an enrolled subject with other eyes"),
            ("ids", b"the id is that of an enrolled record"),
        ):
            given = getattr(self._labels, column)
            taken = getattr(self._gallery.labels(self._gallery.find(column, given)), column)
            applicants = np.unique(self._applicant[np.isin(given, taken)])
            found.append(Grounds.without_candidate(applicants, REVIEW, reason))
        return found

    def _batch_pairs(self) -> tuple[Array, Array, Array]:
        """The two records of each match within the batch, and its doubt."""
        pairs, end = self._matches.pairs, self._gallery.end
        within = pairs.gallery >= end
        later = self._applicants.record_of(pairs.probe[within] - end)
        return later, pairs.gallery[within] - end, self._matches.doubts[within]

    def _of_captures(self) -> list[Grounds]:
        eyes, applicant = self._labels.eyes, self._applicant
        rows = decisions.unusable_eyes(applicant, eyes, self._usable)
        _, reasons = statuses(self._unsearched[rows])
        reasons = np.where(self._faults[rows] != b"", self._faults[rows], reasons)
        later, earlier, doubts = self._batch_pairs()
        twice = (applicant[later] == applicant[earlier]) & (
            eyes[later] * eyes[earlier] == LEFT * RIGHT
        )
        return [
            Grounds.without_candidate(applicant[rows], RECAPTURE, reasons),
            decisions.left_matches_right(applicant[later[twice]], doubts[twice]),
        ]

    def _decisions(self) -> Table:
        grounds = decisions.strongest(
            [*self._of_pairs(), *self._of_taken_labels(), *self._of_captures()]
        )
        grounds = grounds[~np.isin(grounds.subject, self._already_in)]
        # Applicants go by their rows, and candidates after them by their numbers in the cases.
        count = len(self._labels)
        candidate = np.where(grounds.candidate >= 0, grounds.candidate + count, -1)
        case_labels = self._cases.labels(np.arange(self._cases.gallery.end))
        names = Labels.join([self._labels, case_labels]).names
        return decisions.decisions_table(
            replace(grounds, candidate=candidate), np.unique(self._applicant), names.take, "new"
        )

    def _statuses(self) -> Table:
        pairs, doubts, end = self._matches.pairs, self._matches.doubts, self._gallery.end
        seen, enrolled = self._unsearched.copy(), pairs.gallery < end
        rows = self._applicants.record_of(pairs.probe[enrolled] - end)
        subjects = self._gallery.labels(pairs.gallery[enrolled]).subjects
        same_subject = (subjects != b"") & (subjects == self._labels.subjects[rows])
        add_matches(seen, rows, same_subject, doubts[enrolled])
        later, earlier, doubts = self._batch_pairs()
        across = self._applicant[later] != self._applicant[earlier]
        for rows in (later[across], earlier[across]):
            add_matches(seen, rows, np.zeros(len(rows), bool), doubts[across])
        return status_table(self._labels, seen, self._faults)

    def _review(self) -> tuple[Table, tuple[Array, Array]]:
        """The pairs for the review pages. A subject cannot be marked as different from itself."""
        cases = self._cases
        pairs, ways = cases.pairs[~self._same_name], cases.ways()[~self._same_name]
        a, b, groups = pairs.evidence.a, pairs.evidence.b, Groups()
        groups.link(a[pairs.duplicate], b[pairs.duplicate])
        cluster = np.searchsorted(np.unique(groups.names), groups.of(a)) + 1
        table = pairs.review_table(
            self._matches.setup.goal.scoring, cases.labels, cluster, groups.of(a) == groups.of(b)
        )
        table = Table(**{**table.columns, "presented": ways})
        return table, pairs.evidence.draw(cases.gallery.templates, np.arange(len(table)))

    def _open_marks(self) -> list[Mark]:
        cases, known = self._cases, {mark.pair for mark in self._marks}
        evidence = cases.pairs.evidence[~self._same_name]
        marks = (
            Mark(cases.marked_subject(a), cases.marked_subject(b), OPEN)
            for a, b in zip(evidence.a.tolist(), evidence.b.tolist(), strict=True)
        )
        return [mark for mark in marks if mark.pair not in known]

    def outcome(self) -> Outcome:
        table, (pairs, pictures) = self._decisions(), self._review()
        new = np.setdiff1d(np.unique(self._applicant)[table.decision == "new"], self._already_in)
        to_enrol = np.flatnonzero(np.isin(self._applicant, new) & self._usable)
        concerned = self._cases.labels_of_all_concerned()
        _, distinct = np.unique(concerned.ids, return_index=True)
        matches, scoring = self._matches.pairs, self._matches.setup.goal.scoring
        names = [
            self._matches.records.labels(end).names for end in (matches.probe, matches.gallery)
        ]
        results = AdmissionResults(
            decisions=table,
            status=self._statuses(),
            pairs=pairs,
            records=Table(
                id=concerned.ids[distinct],
                subject=concerned.names[distinct],
                application=0 * distinct,
            ),
            pictures=np.stack(pictures, axis=1),
            histogram=score_histogram(
                scoring.score(matches.differing, matches.valid), names[0] != names[1]
            ),
        )
        return Outcome(results, to_enrol, self._open_marks())
