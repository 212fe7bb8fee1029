"""Who marks are about today, and the evidence that their reviewers had."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuiris.backends import choose
from gpuiris.core.records import as_labels, texts
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery.marks import DIFFERENT, MARKED_RECORDS, Mark, MarkedSubject
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.search.presentations import Presenter
from gpuiris.search.settings import MAX_SHIFT

UNLIKE = 0.5  # the score of eyes that cannot be compared
SCORED_AT_ONCE = 128  # pairs of people


def _living_records(people: Sequence[MarkedSubject], register: Register) -> tuple[Array, Array]:
    """The numbers that these people's records have now, and the index of each one's person."""
    numbers = register.living(np.array([n for one in people for n in one.numbers], np.int64))
    person = np.repeat(np.arange(len(people)), [len(one.numbers) for one in people])
    return numbers[numbers >= 0], person[numbers >= 0]


def locate(marks: Sequence[Mark], register: Register, end: int = 2 * HELD) -> tuple[Array, Array]:
    """(2, marks): a record below `end` of each mark's two people, or -1; and which of the marks
    were found only by a name, because all of someone's records have been removed by id."""
    people = [mark.a for mark in marks] + [mark.b for mark in marks]
    names = as_labels(person.name for person in people)
    numbers, person = _living_records(people, register)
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


def likeness(pairs: Sequence[tuple[MarkedSubject, MarkedSubject]], register: Register) -> Array:
    """(pairs, 2): the best normalised score between two people's records, however they are turned
    or presented, and the best between their other eyes. NaN where nothing can be compared."""
    scores = np.full((len(pairs), 2), np.nan)
    if not pairs:
        return scores
    gallery, records = register.gallery, register.records
    presenter = Presenter.for_gallery(gallery, gallery.manifest.encoder)
    scoring = Scoring(gallery.geometry, min(MAX_SHIFT, gallery.geometry.columns // 4))
    for chunk in chunks(len(pairs), SCORED_AT_ONCE):
        (one, of_one), (other, of_other) = (
            _living_records([pair[side] for pair in pairs[chunk]], register) for side in (0, 1)
        )
        probes = presenter.in_ways(records.templates(one))
        rows = np.array(np.nonzero(np.tile(of_one, len(presenter.ways))[:, None] == of_other))
        hits = choose("cpu")[0].score_pairs(
            probes, records.templates(other), rows, scoring, np.full(len(probes), NO_MIN_KEY)
        )
        score, probe = scoring.score(hits.differing, hits.valid), hits.probe % max(len(one), 1)
        sides = np.array(
            [records.labels(one).eyes[probe], records.labels(other).eyes[hits.gallery]]
        )
        for pair in np.unique(of_one[probe]).tolist():
            own = np.flatnonzero(of_one[probe] == pair)
            best = own[score[own].argmin()]
            opposite = own[(sides[:, own] != sides[:, [best]]).all(axis=0)]
            scores[chunk.start + pair] = score[best], score[opposite].min(initial=UNLIKE)
    return scores


def _scores_of_gone_records(
    pairs: Sequence[tuple[MarkedSubject, MarkedSubject]], register: Register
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


def _with_all_captures(person: MarkedSubject, register: Register) -> MarkedSubject:
    """A mark on an applicant's capture is about the whole application."""
    if max(person.numbers) < HELD:
        return person
    living, _ = _living_records([person], register)
    numbers, _ = register.records_of(np.unique(register.application_of(living)))
    return person._replace(numbers=tuple(numbers[:MARKED_RECORDS].tolist()))


def with_evidence(marks: Sequence[Mark], register: Register) -> list[Mark]:
    """A mark of `different` that does not say what its reviewer saw, as a typed one does not, is
    taken to be about the records and the stored matches as they are now."""
    marks = list(marks)
    lacking = [n for n, mark in enumerate(marks) if mark.mark == DIFFERENT and mark.seen is None]
    pairs = [
        (_with_all_captures(marks[n].a, register), _with_all_captures(marks[n].b, register))
        for n in lacking
    ]
    gone = _scores_of_gone_records(pairs, register) if pairs else []
    for n, scores, earlier in zip(lacking, likeness(pairs, register).tolist(), gone, strict=True):
        if not np.isnan(scores[0]):
            best, other = np.minimum(scores, sorted([*earlier, UNLIKE, UNLIKE])[:2]).tolist()
            marks[n] = replace(marks[n], seen=(best, other))
    return marks
