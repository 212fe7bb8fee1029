"""What reviewers' marks come to, for each pair of subjects."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from gpuiris.core.records import LEFT, RIGHT
from gpuiris.core.templates import Array
from gpuiris.gallery.marks import DIFFERENT, RESET, SAME, UNDO, UNSURE, Mark
from gpuiris.linkage.review.content import history_text

DISPUTED = "disputed"
REOPENED = "reopened"  # marked different, on weaker evidence than there is now
# A match must score so much better than the one that a reviewer saw to be a far stronger one; and
# so much, beyond the rounding on a page, to be another at all.
FAR_STRONGER, STRONGER = 0.05, 0.001


def parse_time(text: str) -> float | None:
    """In seconds. None if there is none, or a spreadsheet has rewritten it."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        return None


def own_time(mark: Mark) -> float | None:
    return parse_time(mark.time)


def _moment(mark: Mark) -> tuple[float, int, float]:
    """A mark with no time, or with one that has yet to come, dates from when it was received."""
    received = mark.received / 1e9
    time = own_time(mark) or received
    return min(time, received), mark.received, time


def in_order(marks: Sequence[Mark]) -> list[Mark]:
    return sorted(marks, key=lambda mark: (_moment(mark), mark.table, mark.line))


def standing(marks: Sequence[Mark]) -> list[Mark]:
    """Of the marks on one pair, each reviewer's latest, unless it has been withdrawn.

    `undo` withdraws the reviewer's own mark. From one who has made none it withdraws everyone's,
    as `reset` does. Tables that are given together, with no times, do not replace each other.
    """
    current: list[Mark] = []
    have_marked: set[str] = set()
    for mark in in_order(marks):
        own = [earlier for earlier in current if earlier.reviewer == mark.reviewer]
        if (time := own_time(mark)) and any((own_time(earlier) or 0) > time for earlier in own):
            continue  # both are dated after their receipt, and the later one came first
        if mark.mark == RESET or (mark.mark == UNDO and mark.reviewer not in have_marked):
            current = []
        else:
            current = [
                earlier
                for earlier in current
                if earlier not in own
                or (_moment(earlier) == _moment(mark) and earlier.table != mark.table)
            ]
        if mark.mark not in (UNDO, RESET):
            current.append(mark)
            have_marked.add(mark.reviewer)
    return current


@dataclass(frozen=True)
class MatchNow:
    """The normalised scores of two subjects' matching eyes, the better first, and the threshold.
    `on_other_eye` has the marks whose reviewer saw another eye than the best that matches now."""

    scores: Sequence[float]
    threshold: float
    on_other_eye: Container[Mark]

    def outweighs(self, mark: Mark) -> bool:
        """Whether an eye matches that the reviewer did not see match, or one matches far better."""
        if mark.mark != DIFFERENT or not mark.seen:
            return False
        only_the_other = mark in self.on_other_eye and math.isnan(self.scores[1])
        return any(
            now < seen - (STRONGER if seen > self.threshold else FAR_STRONGER)
            for now, seen in zip(self.scores, mark.seen[only_the_other:], strict=False)
        )


@dataclass(frozen=True)
class Verdict:
    """`mark` is same, different, unsure, disputed, reopened or empty, and rests on `marks`."""

    mark: str
    marks: Sequence[Mark]

    @classmethod
    def of(cls, marks: Sequence[Mark], match: MatchNow | None = None) -> "Verdict":
        """A reviewer who is unsure does not dispute one who has decided."""
        stand = standing(marks)
        counted = [mark for mark in stand if not (match and match.outweighs(mark))]
        if not counted:
            return cls(REOPENED if stand else "", stand)
        decided = {mark.mark for mark in counted} - {UNSURE}
        return cls(DISPUTED if len(decided) > 1 else min(decided, default=UNSURE), counted)

    @property
    def reviewers(self) -> str:
        return "; ".join(sorted({mark.reviewer for mark in self.marks} - {""}))

    @property
    def notes(self) -> str:
        return "; ".join(
            f"{mark.reviewer or 'A reviewer'}: {mark.mark}"
            + (f" ({mark.note})" if mark.note else "")
            for mark in self.marks
            if mark.note or self.mark in (DISPUTED, REOPENED)
        )


class Verdicts:
    """The verdicts on pairs of subjects a < b.

    `subjects` is (2, marks): the two that each mark is about, or -1. `sides` has those of the eyes
    that its reviewer saw. A mark that is `by_name` may be about a namesake, and so joins nobody
    whose eyes do not match.
    """

    def __init__(
        self, marks: Sequence[Mark], subjects: Array, by_name: Array, sides: Array
    ) -> None:
        self._marks: dict[tuple[int, int], list[Mark]] = defaultdict(list)
        self._matches: dict[tuple[int, int], MatchNow] = {}
        self._by_number: set[tuple[int, int]] = set()
        for mark, (a, b), named in zip(marks, np.sort(subjects.T).tolist(), by_name, strict=True):
            if 0 <= a < b:
                self._marks[a, b].append(mark)
                if not named:
                    self._by_number.add((a, b))
        in_order_of_subjects = np.where(subjects[0] < subjects[1], sides, sides[::-1])
        self._sides = dict(zip(marks, in_order_of_subjects.T, strict=True))
        self.by_pair = {pair: Verdict.of(self._marks[pair]) for pair in sorted(self._marks)}
        self._pairs = list(self.by_pair)
        self._keys = np.append(_pair_keys(*self.pairs()), np.uint64(np.iinfo(np.uint64).max))

    def pairs(self, mark: str | None = None) -> Array:
        """(2, count): the pairs with this verdict, or with any marks, in order."""
        listed = [pair for pair, verdict in self.by_pair.items() if mark in (None, verdict.mark)]
        return np.array(listed, np.int64).reshape(-1, 2).T

    def joining_pairs(self) -> Array:
        """The pairs that count whether or not they match."""
        listed = [pair for pair in self._by_number if self.by_pair[pair].mark in (SAME, DISPUTED)]
        return np.array(sorted(listed), np.int64).reshape(-1, 2).T

    def _marked(self, a: Array, b: Array) -> list[tuple[int, tuple[int, int]]]:
        """The rows that have marks, each with its pair."""
        keys = _pair_keys(a, b)
        indexes = np.searchsorted(self._keys, keys)
        rows = np.flatnonzero(self._keys[indexes] == keys)
        return [(row, self._pairs[indexes[row]]) for row in rows.tolist()]

    def weigh(self, a: Array, b: Array, scores: Array, sides: Array, threshold: float) -> None:
        """Set aside the marks that these pairs' present matches outweigh. `scores` is (pairs, 2),
        with NaN for an eye that does not match. `sides` is (pairs, 2): those of the best match."""
        for row, pair in self._marked(a, b):
            on_other_eye = [
                m for m in self._marks[pair] if LEFT * RIGHT in self._sides[m] * sides[row]
            ]
            match = MatchNow(np.sort(scores[row]).tolist(), threshold, on_other_eye)
            self._matches[pair] = match
            self.by_pair[pair] = Verdict.of(self._marks[pair], match)

    def _history(self, pair: tuple[int, int]) -> str:
        match = self._matches.get(pair)
        return history_text(
            (
                mark.reviewer,
                REOPENED if match and match.outweighs(mark) else mark.mark,
                _moment(mark)[0],
                own_time(mark) or _moment(mark)[0],
            )
            for mark in in_order(self._marks[pair])
        )

    def column(self, name: str, a: Array, b: Array) -> Array:
        """Each pair's "mark", "reviewers", "notes" or "history"; empty if it has no marks."""
        column = np.zeros(len(a), "U9" if name == "mark" else np.dtypes.StringDType())
        for row, pair in self._marked(a, b):
            if name == "history":
                column[row] = self._history(pair)
            else:
                column[row] = getattr(self.by_pair[pair], name)
        return column


def _pair_keys(a: Array, b: Array) -> Array:
    """One integer for each pair of subjects, which sorts as the pairs do."""
    keys: Array = a.astype(np.uint64) << 32 | b.astype(np.uint64)
    return keys
