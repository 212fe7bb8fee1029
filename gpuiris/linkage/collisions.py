"""Finds subjects' names that two sources give to different people.

Appending more captures under a subject's name is ordinary. But two regions that number their
people alike would fuse different people into one subject.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from gpuiris.backends import choose
from gpuiris.core.errors import InputError
from gpuiris.core.records import UNKNOWN_EYE, Labels, quoted
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery

TESTED_SUBJECTS, TESTED_RECORDS = 100, 4  # the records of each subject, from each source
# A pair of captures is of two eyes if it scores above this, over at least this share of the bits.
IMPOSTOR_SCORE, LEAST_OVERLAP = 0.42, 0.4
# A few of a person's captures fail to match. These shares of the tested subjects are too many.
TWO_EYE_SHARE, ONE_EYE_SHARE, LEAST_ONE_EYED = 0.1, 0.5, 3


@dataclass(frozen=True)
class Source:
    """The input `name` gave the enrolment numbers from `first` on."""

    name: str
    first: int
    is_gallery: bool = False


def _shared_subjects(labels: Labels, source: Array) -> list[Array]:
    """The rows of each subject that has records from more than one source."""
    rows = np.flatnonzero(labels.subjects != b"")
    rows = rows[np.argsort(labels.subjects[rows], kind="stable")]
    names = labels.subjects[rows]
    starts = np.flatnonzero(np.append(True, names[1:] != names[:-1]))[: len(rows)]
    stops = np.append(starts[1:], len(rows))[: len(starts)]
    shared = source[rows[starts]] != source[rows[stops - 1]]
    return [rows[start:stop] for start, stop in zip(starts[shared], stops[shared], strict=True)]


def _unlike_eyes(gallery: Gallery, first: Array, last: Array) -> int | None:
    """How many eyes the two sets of records have in common, if none matches; 0 if any does; and
    None if they cannot be compared."""
    scoring = Scoring(gallery.geometry, max(1, gallery.geometry.columns // 16))
    pairs = np.array(list(product(range(len(first)), range(len(last))))).T
    hits = choose("cpu")[0].score_pairs(
        gallery.templates(first),
        gallery.templates(last),
        pairs,
        scoring,
        np.full(len(first), NO_MIN_KEY),
    )
    if (scoring.score(hits.differing, hits.valid) <= IMPOSTOR_SCORE).any():
        return 0
    hits = hits[hits.valid >= LEAST_OVERLAP * gallery.geometry.bits]
    sides = gallery.labels(first).eyes[hits.probe]
    compared = sides[(sides == gallery.labels(last).eyes[hits.gallery]) & (sides != UNKNOWN_EYE)]
    return len(np.unique(compared)) or None


def refuse_collisions(gallery: Gallery, sources: Sequence[Source], first_new: int) -> None:
    """`gallery` already holds the records of `sources`, from the number `first_new` on.

    A name that an input gallery shares with another source is always refused. Between other
    inputs, the eyes must show that the names are of different people.
    """
    new = np.arange(first_new, gallery.end)
    new_labels = gallery.labels(new)
    numbers = np.union1d(gallery.find("subjects", new_labels.subjects), new) if first_new else new
    labels = gallery.labels(numbers)
    source = np.searchsorted([each.first for each in sources], numbers, "right") - 1
    shared = _shared_subjects(labels, source)
    from_gallery = np.array([each.is_gallery for each in sources])
    colliding = [rows for rows in shared if from_gallery[source[rows]].any()]
    count, finding = len(colliding), "also stand in"
    if not colliding:
        tested = shared[:: -(-len(shared) // TESTED_SUBJECTS) or 1]
        unlike = [
            _unlike_eyes(
                gallery,
                numbers[rows[source[rows] == source[rows[0]]][:TESTED_RECORDS]],
                numbers[rows[source[rows] == source[rows[-1]]][:TESTED_RECORDS]],
            )
            for rows in tested
        ]
        compared, two_eyed = len(unlike) - unlike.count(None), unlike.count(2)
        colliding = [rows for rows, eyes in zip(tested, unlike, strict=True) if eyes]
        if two_eyed <= TWO_EYE_SHARE * compared and (
            len(colliding) < max(LEAST_ONE_EYED, ONE_EYE_SHARE * compared)
        ):
            return
        count, finding = len(colliding) * len(shared) // len(tested), "have other eyes in"
    rows = colliding[0]
    earlier, later = sources[source[rows[0]]].name, sources[source[rows[-1]]].name
    raise InputError(
        f"{later}: {count:,} of its subjects, such as {quoted(labels.subjects[rows[0]])}, "
        f"{finding} {earlier}. If they are different people, enrol this input by itself with "
        "--prefix. If they are the same people, pass --same-subjects. Nothing was enrolled."
    )
