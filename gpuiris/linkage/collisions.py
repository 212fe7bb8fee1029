"""Checks that a name means one person and a person has one spelling, as records are enrolled.

Appending more captures under a subject's name is ordinary, and so is replacing a poor capture. But
two regions that number their people alike would fuse different people into one subject, and a
stranger's eye in place of a person's own would let that person enrol again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from gpuiris.backends import choose
from gpuiris.core.errors import InputError
from gpuiris.core.records import UNKNOWN_EYE, Labels, among, quoted
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.subject_names import loose_spellings
from gpuiris.core.templates import Array, Templates, chunks, index_in_run
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Goal
from gpuiris.search.quality import Quality
from gpuiris.search.redundancy import typical_sample

TESTED_SUBJECTS, TESTED_RECORDS = 100, 4  # the records of each subject, from each input
IMPOSTOR_SCORE = 0.42  # two captures that are compared one to one match up to this
USABLE_SHARE = 0.5  # of a typical record's valid bits, which a capture or a pair needs to count
USABLE_THRESHOLD = 0.35  # a capture too noisy for a search at this threshold does not count
PAIRS_AT_ONCE = 4096


@dataclass(frozen=True)
class InputRange:
    """The input `name` gave the enrolment numbers from `first` on."""

    name: str
    first: int
    is_gallery: bool = False


class _Likeness(Enum):
    """What two sets of captures show of whether they are one person's."""

    SAME = auto()
    UNKNOWN = auto()  # they cannot be compared
    UNLABELLED_EYES_DIFFER = auto()  # one may be the left eye, and the other the right
    ONE_EYE_DIFFERS = auto()
    BOTH_EYES_DIFFER = auto()


# A few of a person's captures fail to match. Names collide if at least so many of the tested
# subjects, and over such a share of them, differ in one of these ways.
_TOO_MANY = (
    ({_Likeness.BOTH_EYES_DIFFER}, 1, 0.1),
    ({_Likeness.BOTH_EYES_DIFFER, _Likeness.ONE_EYE_DIFFERS}, 3, 0.5),
    (set(_Likeness) - {_Likeness.SAME, _Likeness.UNKNOWN}, 8, 0.9),
)


class _SubjectCaptures:
    """Compares captures one to one. `gallery` says what is typical."""

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self._scoring = Scoring(gallery.geometry, max(1, gallery.geometry.columns // 16))

    @cached_property
    def _least_bits(self) -> float:
        return USABLE_SHARE * float(np.median(typical_sample(self._gallery).valid_bits))

    def usable(self, templates: Templates) -> Array:
        goal = Goal(self._scoring, USABLE_THRESHOLD)
        quality = Quality.of(templates, self._gallery, goal)
        spoilt = quality.noisy | quality.no_texture
        return np.asarray((templates.valid_bits >= self._least_bits) & ~spoilt)

    def compare(self, first: Templates, second: Templates, pairs: Array) -> tuple[Array, Array]:
        """For (2, N) pairs of rows: which match, and which overlap enough to differ for sure."""
        min_keys = np.full(len(first), NO_MIN_KEY)
        hits = choose("cpu")[0].score_pairs(first, second, pairs, self._scoring, min_keys)
        asked, scored = pairs[0] * len(second) + pairs[1], hits.probe * len(second) + hits.gallery
        matching = self._scoring.score(hits.differing, hits.valid) <= IMPOSTOR_SCORE
        differing = ~matching & (hits.valid >= self._least_bits)
        return np.isin(asked, scored[matching]), np.isin(asked, scored[differing])

    def likeness(self, first: Array, second: Array) -> _Likeness:
        """Of two sets of the gallery's records."""
        first, second = first[:TESTED_RECORDS], second[:TESTED_RECORDS]
        numbers = np.concatenate([first, second])
        templates, sides = self._gallery.templates(numbers), self._gallery.labels(numbers).eyes
        shape = (len(numbers), len(numbers))
        compared = self.compare(templates, templates, np.indices(shape).reshape(2, -1))
        matching, differing = (each.reshape(shape) for each in compared)
        ours, theirs = slice(len(first)), slice(len(first), None)
        if matching[ours, theirs].any():
            return _Likeness.SAME
        rows, columns = np.nonzero(differing[ours, theirs])
        our_sides, their_sides = sides[ours][rows], sides[theirs][columns]
        if not len(rows):
            return _Likeness.UNKNOWN
        if UNKNOWN_EYE not in (*our_sides, *their_sides):
            shared_eyes = len(np.unique(our_sides[our_sides == their_sides]))
            too_few = _Likeness.UNKNOWN
        else:
            # A set with two captures that differ has both eyes, so it has any eye of the other.
            shared_eyes = int(differing[ours, ours].any()) + int(differing[theirs, theirs].any())
            too_few = _Likeness.UNLABELLED_EYES_DIFFER
        return (too_few, _Likeness.ONE_EYE_DIFFERS, _Likeness.BOTH_EYES_DIFFER)[shared_eyes]


def _shared_names(names: Array, input_of: Array) -> list[Array]:
    """The rows of each name that has records from more than one input."""
    rows = np.flatnonzero(names != b"")
    rows = rows[np.argsort(names[rows], kind="stable")]
    names = names[rows]
    starts = np.flatnonzero(np.append(True, names[1:] != names[:-1]))[: len(rows)]
    stops = np.append(starts[1:], len(rows))[: len(starts)]
    shared = input_of[rows[starts]] != input_of[rows[stops - 1]]
    return [rows[start:stop] for start, stop in zip(starts[shared], stops[shared], strict=True)]


def _tested(subjects: int) -> slice:
    """Up to TESTED_SUBJECTS of so many, evenly spaced."""
    return slice(None, None, max(1, -(-subjects // TESTED_SUBJECTS)))


def _with_other_eyes(
    gallery: Gallery, numbers: Array, input_of: Array, shared: list[Array]
) -> list[Array]:
    """Those of the `shared` names' rows whose first and last inputs have other eyes, if they are
    too many to be chance."""
    captures = _SubjectCaptures(gallery)
    found = [
        captures.likeness(
            *(numbers[rows[input_of[rows] == input_of[rows[end]]]] for end in (0, -1))
        )
        for rows in shared
    ]
    compared = len(found) - found.count(_Likeness.UNKNOWN)
    for ways, least, share in reversed(_TOO_MANY):
        unlike = [rows for rows, likeness in zip(shared, found, strict=True) if likeness in ways]
        if len(unlike) >= least and len(unlike) > share * compared:
            return unlike
    return []


def refuse_collisions(gallery: Gallery, inputs: Sequence[InputRange], first_new: int) -> None:
    """`gallery` already holds the records of `inputs`, from the number `first_new` on.

    A name that an input gallery shares with another input is always refused. Between other
    inputs, the eyes must show that the names are of different people.
    """
    new = np.arange(first_new, gallery.end)
    new_labels = gallery.labels(new)
    numbers = np.union1d(gallery.find("subjects", new_labels.subjects), new) if first_new else new
    labels = gallery.labels(numbers)
    input_of = np.searchsorted([each.first for each in inputs], numbers, "right") - 1
    shared = _shared_names(labels.subjects, input_of)
    from_gallery = np.array([each.is_gallery for each in inputs])
    colliding = [rows for rows in shared if from_gallery[input_of[rows]].any()]
    count, finding = len(colliding), "also stand in"
    if not colliding:
        tested = shared[_tested(len(shared))]
        colliding = _with_other_eyes(gallery, numbers, input_of, tested)
        if not colliding:
            return
        count, finding = len(colliding) * len(shared) // len(tested), "have other eyes in"
    rows = colliding[0]
    earlier, later = inputs[input_of[rows[0]]].name, inputs[input_of[rows[-1]]].name
    raise InputError(
        f"{later}: {count:,} of its subjects, such as {quoted(labels.subjects[rows[0]])}, "
        f"{finding} {earlier}. If they are different people, enrol this input by itself with "
        "--prefix. If they are the same people, as when one input has their left eyes and one "
        "their right, label the eyes or pass --same-subjects. Nothing was enrolled."
    )


def refuse_other_spellings(gallery: Gallery, first_new: int) -> None:
    """Refuses a record from `first_new` on that has an earlier subject's eye, under a name that
    differs only by leading zeros or the like. Erasing one name would leave the other behind."""
    new = np.arange(first_new, gallery.end)
    names = gallery.labels(new).subjects
    spellings = loose_spellings(names)
    exact, loose = np.unique(names), np.unique(spellings[names != b""])
    found = [np.empty(0, np.int64)]
    for segment in gallery.segments() if len(loose) else ():
        if segment.first < first_new:
            stored = segment.labels().subjects[: first_new - segment.first]
            rows = np.flatnonzero(among(loose_spellings(stored), loose))
            found.append(segment.first + rows[~among(stored[rows], exact)])
    earlier = np.concatenate(found)
    earlier_names, captures = gallery.labels(earlier).subjects, _SubjectCaptures(gallery)
    distinct = np.unique(earlier_names)
    for name in distinct[_tested(len(distinct))]:
        respelled = np.flatnonzero(spellings == loose_spellings(np.array([name])))
        if captures.likeness(earlier[earlier_names == name], new[respelled]) is _Likeness.SAME:
            raise InputError(
                f"The subject {quoted(names[respelled[0]])} has the eyes of the gallery's "
                f"{quoted(name)}. Spell the name alike, in the input or by `relabel`; a "
                "spreadsheet keeps it as it is in a column of text. Nothing was enrolled."
            )


def _same_subject_pairs(replaced: Labels, earlier: Labels) -> Array:
    """(2, N): each replaced record's row, with the rows of its subject's `earlier` records."""
    order = np.argsort(earlier.names, kind="stable")
    starts, stops = (
        np.searchsorted(earlier.names[order], replaced.names, side) for side in ("left", "right")
    )
    rows = np.repeat(np.arange(len(replaced)), stops - starts)
    return np.stack([rows, order[starts[rows] + index_in_run(rows)]])


def refuse_strangers(before: Gallery, older: Array, after: Gallery, newer: Array) -> None:
    """The records `newer` of `after` are to replace the records `older` of `before`.

    Each must match one of its subject's captures, unless none of that eye is usable.
    """
    old, captures = before.labels(older), _SubjectCaptures(before)
    earlier = np.union1d(older, before.find("subjects", old.subjects))
    labels = before.labels(earlier)
    rows, others = _same_subject_pairs(old, labels)
    sides = old.eyes[rows]
    same_eye = (earlier[others] == older[rows]) | (
        (labels.eyes[others] == sides) & (sides != UNKNOWN_EYE)
    )
    matched, protected = np.zeros((2, len(older)), bool)
    for part in chunks(len(rows), PAIRS_AT_ONCE):
        enrolled = before.templates(earlier[others[part]])
        side_by_side = np.tile(np.arange(len(enrolled)), (2, 1))
        matching, _ = captures.compare(after.templates(newer[rows[part]]), enrolled, side_by_side)
        matched[rows[part][matching]] = True
        protected[rows[part][same_eye[part] & captures.usable(enrolled)]] = True
    if len(strangers := np.flatnonzero(protected & ~matched)):
        raise InputError(
            f"{len(strangers):,} of the replacements, such as {quoted(old.ids[strangers[0]])}, "
            "match none of their subject's enrolled captures, which are usable. Check that the ids "
            "are the right people's; if they are, pass --same-subjects. Nothing was enrolled."
        )
