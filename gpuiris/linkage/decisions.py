"""One decision for each person, in the terms that `dedup` and `admit` share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from gpuiris.core.columns import Columns
from gpuiris.core.erasure import ERASED
from gpuiris.core.records import UNKNOWN_EYE
from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.marks import SAME, UNSURE
from gpuiris.linkage.evidence.doubts import DOUBTS, NO_DOUBT, ONLY_TOGETHER
from gpuiris.linkage.evidence.weighing import Evidence
from gpuiris.linkage.marks.verdicts import DISPUTED, REOPENED
from gpuiris.search.presentations import way_names

# In order of precedence. A subject for whom nothing was found is new, or unique.
DUPLICATE, REVIEW, RECAPTURE = range(3)
DECISIONS = ("duplicate", "review", "recapture")
NOBODY, SOMEONE_ERASED = -1, -2  # in place of a candidate


@dataclass(frozen=True)
class Grounds(Columns):
    """Grounds for decisions. `candidate` is the other subject, and `score` may be NaN."""

    subject: Array
    decision: Array
    candidate: Array
    score: Array
    reason: Array

    @classmethod
    def without_candidate(cls, subjects: Array, decision: int, reasons: Array | bytes) -> "Grounds":
        return cls.unscored(subjects, np.full(len(subjects), NOBODY), decision, reasons)

    @classmethod
    def unscored(
        cls, subjects: Array, candidates: Array, decision: int, reasons: Array | bytes
    ) -> "Grounds":
        count = len(subjects)
        return cls(
            subjects.astype(np.int64),
            np.full(count, decision),
            candidates,
            np.full(count, np.nan),
            np.broadcast_to(reasons, count),
        )


def strongest(parts: Iterable[Grounds]) -> Grounds:
    """For each subject, in order: the ground of highest precedence, and then of best score."""
    best = Grounds.without_candidate(np.empty(0, np.int64), RECAPTURE, b"")
    for part in parts:
        both = Grounds.join([best, part])
        order = np.lexsort(
            (both.candidate, both.candidate == NOBODY, both.score, both.decision, both.subject)
        )
        best = both[order[np.diff(both.subject[order], prepend=-1) != 0]]
    return best


def grounds_in(evidence: Evidence, scores: Array, marks: Array) -> tuple[Grounds, Grounds]:
    """What pairs that have not been cleared mean for subject `a`, and for subject `b`.

    `marks` holds each pair's verdict, or an empty string.
    """
    doubted = evidence.doubt != NO_DOUBT
    cases = [
        (marks == SAME, DUPLICATE, b"a reviewer marked them the same"),
        (marks == DISPUTED, REVIEW, b"the reviewers disagree"),
        (marks == UNSURE, REVIEW, b"a reviewer is unsure"),
        (marks == REOPENED, REVIEW, b"marked different, but the match has become stronger"),
        *(
            (evidence.doubt == doubt, REVIEW, b"a doubtful match: " + DOUBTS[doubt])
            for doubt in range(NO_DOUBT + 1, ONLY_TOGETHER)
        ),
        (
            evidence.doubt == ONLY_TOGETHER,
            REVIEW,
            b"the two eyes match together, but neither alone",
        ),
        (evidence.both_eyes & ~doubted, DUPLICATE, b"both eyes match"),
        (np.ones(len(evidence), bool), DUPLICATE, b"one eye matches"),
    ]
    case = np.argmax([condition for condition, _, _ in cases], axis=0)
    decision = np.array([decision for _, decision, _ in cases])[case]
    reason = np.array([reason for _, _, reason in cases])[case]
    ways = way_names(evidence.best)
    reason = np.where(ways == b"", reason, reason + b", presented " + ways)
    return (
        Grounds(evidence.a, decision, evidence.b, scores, reason),
        Grounds(evidence.b, decision, evidence.a, scores, reason),
    )


def left_matches_right(subjects: Array, doubts: Array) -> Grounds:
    """For subjects whose two eyes match each other, with these doubts."""
    reasons = np.where(
        doubts == NO_DOUBT,
        b"one eye is given as both left and right",
        b"both eyes have an artefact",
    )
    return Grounds.without_candidate(subjects, RECAPTURE, reasons)


def unusable_eyes(subjects: Array, eyes: Array, usable: Array) -> Array:
    """The rows of the records of each eye that has no usable capture.

    A person cannot be cleared on the other eye alone, since the unusable one may be the one that
    is enrolled. A record of unknown side counts as an eye of its own.
    """
    keys = 3 * subjects + eyes
    replaced = np.isin(keys, keys[usable]) & (eyes != UNKNOWN_EYE)
    return np.flatnonzero(~usable & ~replaced)


def decided(grounds: Grounds, subjects: Array) -> Grounds:
    """A row for each of `subjects`, from the result of `strongest`. Where nothing was found, the
    decision is the one after the last."""
    nothing = Grounds.without_candidate(np.array([np.iinfo(np.int64).max]), len(DECISIONS), b"")
    padded = Grounds.join([grounds, nothing])
    rows = np.searchsorted(padded.subject, subjects)
    found = padded[np.where(padded.subject[rows] == subjects, rows, -1)]
    return replace(found, subject=subjects)


def decisions_table(found: Grounds, names: Callable[[Array], Array], otherwise: str) -> Table:
    """From the result of `decided`. `names` names any subjects."""
    unnamed = np.where(found.candidate == SOMEONE_ERASED, ERASED.encode(), b"")
    return Table(
        subject=names(found.subject),
        decision=np.array([*DECISIONS, otherwise], "S")[found.decision],
        candidate=np.where(found.candidate >= 0, names(found.candidate.clip(0)), unnamed),
        score=found.score,
        reason=found.reason,
    )
