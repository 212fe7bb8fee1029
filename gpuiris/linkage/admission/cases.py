"""The evidence on each applicant and each subject whom they match.

The records concerned are copied into a scratch gallery, each applicant's as they were presented
when they matched. The evidence is then gathered just as a de-duplication gathers it.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuiris.core.records import Labels, texts
from gpuiris.core.templates import Array
from gpuiris.gallery.marks import Mark, MarkedSubject
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.linkage.admission.applicants import UPRIGHT, Applicants
from gpuiris.linkage.admission.matching import Matches
from gpuiris.linkage.doubts import ONLY_A_MARK
from gpuiris.linkage.evidence import Evidence, gather_evidence, marked_pairs
from gpuiris.linkage.marks import SAME, Verdicts, locate
from gpuiris.linkage.probe_matches import subject_numbers
from gpuiris.linkage.subject_pairs import SubjectPairs
from gpuiris.linkage.subjects import Subjects


def subject_keys(labels: Labels) -> list[tuple[str, bool]]:
    """Each record's subject as marks name it: (name, by_id)."""
    return list(zip(texts(labels.names), (labels.subjects == b"").tolist(), strict=True))


class Cases:
    """`pairs` has a candidate as `a` and an applicant as `b`, in the scratch gallery's numbers.

    `applicant` gives each of those numbers' applicant, or -1 for an enrolled record.
    """

    def __init__(
        self, applicants: Applicants, matches: Matches, marks: Sequence[Mark], scratch: Path
    ) -> None:
        self._applicants, self._records = applicants, matches.records
        self._end = end = matches.records.gallery.end
        self._numbers = numbers = self._numbers_concerned(matches, marks)
        self._labels = labels = matches.records.labels(numbers)
        in_batch = numbers >= end
        self.applicant = np.full(len(numbers), -1)
        self.applicant[in_batch] = applicants.applicant[
            applicants.record_of(numbers[in_batch] - end)
        ]

        # An applicant is another subject than an enrolled one, even if they have one name.
        keys = np.where(in_batch, -1 - self.applicant, subject_numbers(labels)).astype("S")
        self.gallery = scratch_gallery(
            scratch / "cases", matches.records.templates(numbers), Labels(keys, keys, labels.eyes)
        )
        setup, subjects = replace(matches.setup, gallery=self.gallery), Subjects(self.gallery)
        self._subjects = subjects
        subject = subjects.of(np.arange(len(numbers)))
        # Where an applicant has an enrolled subject's name, marks are about the enrolled one.
        by_name = dict(zip(subject_keys(labels)[::-1], subject[::-1].tolist(), strict=True))
        verdicts = Verdicts(marks, by_name)
        a, b = verdicts.pairs(SAME)
        a, b = a[in_batch[b]], b[in_batch[b]]
        marked = marked_pairs(setup, subjects, a, b), np.full(len(a), ONLY_A_MARK, np.uint8)
        hits = replace(
            matches.pairs,
            probe=np.searchsorted(numbers, matches.pairs.probe),
            gallery=np.searchsorted(numbers, matches.pairs.gallery),
        )
        pieces = gather_evidence(setup, subjects, lambda: [(hits, matches.doubts), marked], False)
        self.pairs = SubjectPairs(Evidence.join(list(pieces)), verdicts)

    def _numbers_concerned(self, matches: Matches, marks: Sequence[Mark]) -> Array:
        """All the records of each subject and applicant in a match, or in a mark of `same`."""
        applicants, gallery, end = self._applicants, self._records.gallery, self._end
        keys = subject_keys(applicants.records.labels)
        in_batch = set(keys)
        joined = [mark for mark in marks if mark.mark == SAME and mark.pair & in_batch]
        marked = {name for mark in joined for name in mark.pair}
        ends = np.union1d(matches.pairs.probe, matches.pairs.gallery)

        # Record 0 is always there, because a gallery cannot be empty.
        enrolled = np.union1d(ends[ends < end], [0, *locate(gallery, joined).values()])
        enrolled = np.union1d(enrolled, gallery.find("subjects", gallery.labels(enrolled).subjects))

        rows = np.union1d(ends[ends >= end] - end, np.flatnonzero([key in marked for key in keys]))
        # For each presented row: the row of its applicant's first record, presented the same way.
        everyone = np.arange(len(applicants.presented))
        record = applicants.record_of(everyone)
        firsts = everyone - record + applicants.applicant[record]
        return np.concatenate([enrolled, end + np.flatnonzero(np.isin(firsts, firsts[rows]))])

    def labels(self, numbers: Array) -> Labels:
        """The true labels of the scratch gallery's records."""
        return self._labels[numbers]

    def labels_of_all_concerned(self) -> Labels:
        subjects = np.union1d(self.pairs.evidence.a, self.pairs.evidence.b)
        return self._labels[self._subjects.records_of(subjects)]

    def ways(self) -> Array:
        """How each pair's eye was presented, where that was not upright."""
        best, names = self.pairs.evidence.best, []
        for numbers in (self._numbers[best.probe], self._numbers[best.gallery]):
            names.append(self._applicants.way_of(np.maximum(numbers - self._end, 0)))
        way = np.where(names[1] == UPRIGHT, names[0], names[1])
        return np.where(way == UPRIGHT, "", way)

    def marked_subject(self, subject: int) -> MarkedSubject:
        name, by_id = subject_keys(self._labels[subject : subject + 1])[0]
        number = int(self._numbers[subject])
        return MarkedSubject(name, by_id, number if number < self._end else -1)
