"""Who marks are about today, and the evidence that their reviewers had."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuiris.backends import choose
from gpuiris.core.records import as_labels, texts
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery.marks import DIFFERENT, MARKED_RECORDS, Mark
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.linkage.evidence.subjects import may_be_other_eye
from gpuiris.search.presentations import Presenter
from gpuiris.search.settings import MAX_SHIFT

UNLIKE = 0.5  # the score of eyes that cannot be compared
SCORED_AT_ONCE = 256  # records of each side

Numbers = Sequence[int]  # of one person's records


def _living_records(people: Sequence[Numbers], register: Register) -> tuple[Array, Array]:
    """The numbers that these people's records have now, and the index of each one's person."""
    numbers = register.living(np.array([n for one in people for n in one], np.int64))
    person = np.repeat(np.arange(len(people)), [len(one) for one in people])
    return numbers[numbers >= 0], person[numbers >= 0]


def locate(marks: Sequence[Mark], register: Register, end: int = 2 * HELD) -> tuple[Array, Array]:
    """(2, marks): a record below `end` of each mark's two people, or -1; and which of the marks
    were found only by a name, because all of someone's records have been removed by id."""
    people = [mark.a for mark in marks] + [mark.b for mark in marks]
    names = as_labels(person.name for person in people)
    numbers, person = _living_records([person.numbers for person in people], register)
    had_records = np.array([max(person.numbers) < HELD for person in people], bool)
    orphans = had_records & (names != b"") & ~np.isin(np.arange(len(people)), person)
    numbers, person = numbers[numbers < end], person[numbers < end]
    # If a person's records have been divided, the mark stays with those that kept the name.
    renamed = register.records.labels(numbers).subjects != names[person]
    order = np.lexsort((renamed, person))[::-1]
    found = np.full(len(people), -1)
    found[person[order]] = numbers[order]

    erased = register.journal.erased_people() if orphans.any() else set()
    namesakes = register.find_enrolled("subjects", names[orphans])
    namesakes = namesakes[namesakes < end]
    by_name = dict(zip(texts(register.records.labels(namesakes).subjects), namesakes, strict=True))
    for index in np.flatnonzero(orphans).tolist():
        if erased.isdisjoint(people[index].numbers):
            found[index] = by_name.get(people[index].name, -1)
    return found.reshape(2, -1), orphans.reshape(2, -1).any(axis=0)


def sides_seen(marks: Sequence[Mark], register: Register) -> Array:
    """(2, marks): the side that each of the two records which a reviewer saw has now, or 0."""
    seen = [mark.a.numbers[0] for mark in marks] + [mark.b.numbers[0] for mark in marks]
    numbers = register.living(np.array(seen, np.int64))
    sides: Array = register.records.labels(numbers.clip(0)).eyes * (numbers >= 0)
    return sides.reshape(2, -1)


def likeness(pairs: Sequence[tuple[Numbers, Numbers]], register: Register) -> tuple[Array, Array]:
    """(pairs, 2): the best normalised score between two people's records, however they are turned
    or presented, and the best between their other eyes. NaN where nothing can be compared. Also
    the two records that have the best score."""
    scores, likest = np.full((len(pairs), 2), np.nan), np.full((len(pairs), 2), -1)
    if not pairs:
        return scores, likest
    gallery, records = register.gallery, register.records
    presenter = Presenter.for_gallery(gallery, gallery.manifest.encoder)
    scoring = Scoring(gallery.geometry, min(MAX_SHIFT, gallery.geometry.columns // 4))
    most = min(SCORED_AT_ONCE, max(1, *(len(person) for pair in pairs for person in pair)))
    for chunk in chunks(len(pairs), SCORED_AT_ONCE // most):
        (one, of_one), (other, of_other) = (
            _living_records([pair[side][:most] for pair in pairs[chunk]], register)
            for side in (0, 1)
        )
        probes = presenter.in_ways(records.templates(one))
        rows = np.array(np.nonzero(np.tile(of_one, len(presenter.ways))[:, None] == of_other))
        hits = choose("cpu")[0].score_pairs(
            probes, records.templates(other), rows, scoring, np.full(len(probes), NO_MIN_KEY)
        )
        score, probe = scoring.score(hits.differing, hits.valid), hits.probe % max(len(one), 1)
        ends = [(one[probe], records.labels(one).eyes[probe])]
        ends.append((other[hits.gallery], records.labels(other).eyes[hits.gallery]))
        for pair in np.unique(of_one[probe]).tolist():
            own = np.flatnonzero(of_one[probe] == pair)
            best = int(score[own].argmin())
            others = [may_be_other_eye(numbers[own], sides[own], best) for numbers, sides in ends]
            second = score[own[others[0] & others[1]]].min(initial=UNLIKE)
            scores[chunk.start + pair] = score[own[best]], second
            likest[chunk.start + pair] = [numbers[own[best]] for numbers, _ in ends]
    return scores, likest


def _scores_of_gone_records(
    pairs: Sequence[tuple[Numbers, Numbers]], register: Register
) -> list[list[float]]:
    """For each two people, the scores of their stored matches whose records have been replaced."""
    stored = register.matches
    ends = np.array([register.living(stored.probe), register.living(stored.gallery)])
    rows = (ends != [stored.probe, stored.gallery]).any(axis=0) & (ends >= 0).all(axis=0)
    rows &= stored.valid > 0
    scores = Scoring(register.gallery.geometry).score(stored.differing[rows], stored.valid[rows])
    numbers, person = _living_records([one for pair in pairs for one in pair], register)
    people = register.people_of(np.append(ends[:, rows], numbers)).tolist()
    by_pair: dict[frozenset[int | None], list[float]] = defaultdict(list)
    for a, b, score in zip(people, people[len(scores) :], scores.tolist(), strict=False):
        by_pair[frozenset((a, b))].append(score)
    marked = dict(zip(person.tolist(), people[2 * len(scores) :], strict=True))
    asked = ((marked.get(2 * n), marked.get(2 * n + 1)) for n in range(len(pairs)))
    return [by_pair[frozenset(pair)] for pair in asked]


def _all_records(people: Sequence[Numbers], register: Register) -> list[list[int]]:
    """The records that these people were marked on. A mark lists only the first few, and only one
    of an applicant whom format 2 held; for those, all that the person has now."""
    living, person = _living_records(people, register)
    numbers, firsts = register.whole_people(living)
    by_first = defaultdict(list)
    for first, number in zip(firsts.tolist(), numbers.tolist(), strict=True):
        by_first[first].append(number)
    first_of = dict(zip(person[::-1], firsts[np.searchsorted(numbers, living)][::-1], strict=True))
    return [
        by_first[first_of.get(index, -1)]
        if len(listed) == MARKED_RECORDS or max(listed) >= HELD
        else list(listed)
        for index, listed in enumerate(people)
    ]


def with_evidence(marks: Sequence[Mark], register: Register) -> list[Mark]:
    """A mark of `different` that does not say what its reviewer saw, as a typed one does not, is
    taken to be about the records and the stored matches as they are now."""
    marks = list(marks)
    lacking = [n for n, mark in enumerate(marks) if mark.mark == DIFFERENT and mark.seen is None]
    if not lacking:
        return marks
    ones = _all_records([marks[n].a.numbers for n in lacking], register)
    others = _all_records([marks[n].b.numbers for n in lacking], register)
    pairs = list(zip(ones, others, strict=True))
    gone = _scores_of_gone_records(pairs, register)
    scores, likest = likeness(pairs, register)
    for row in np.flatnonzero(~np.isnan(scores[:, 0])).tolist():
        mark, (one, other) = marks[lacking[row]], likest[row].tolist()
        best, second = np.minimum(scores[row], sorted([*gone[row], UNLIKE, UNLIKE])[:2]).tolist()
        a, b = mark.a.led_by(one), mark.b.led_by(other)
        marks[lacking[row]] = replace(mark, a=a, b=b, seen=(best, second))
    return marks
