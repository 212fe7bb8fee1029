"""`decide`: keeps reviewers' marks in the gallery, and enrols whoever they clear."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import texts
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.admission.matching import ApplicantSearch
from gpuiris.linkage.admission.settling import judging_setup, settle
from gpuiris.linkage.evidence.groups import Groups
from gpuiris.linkage.marks.people import likeness, locate, sides_seen
from gpuiris.linkage.marks.sheets import read_marks
from gpuiris.linkage.marks.verdicts import DISPUTED, Verdicts
from gpuiris.search.calibration import COPY_SCORE
from gpuiris.search.presentations import Presenter
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup

Pairs = list[tuple[str, str]]


@dataclass(frozen=True)
class Decided:
    """`taken` marks were stored, and `known` ones were there already.

    `skipped` has a note for each row that was left out. `disputed` lists the pairs of subjects on
    which reviewers now disagree, and `contradicted` those that are marked different although they
    are joined through others. `enrolled` names the applicants who were cleared and enrolled, and
    `open` counts the applications that are still open.
    """

    taken: int
    known: int
    skipped: list[str]
    disputed: Pairs
    contradicted: Pairs
    enrolled: list[str]
    open: int


def _named(register: Register, pairs: Array) -> Pairs:
    a, b = (texts(register.records.labels(numbers).names) for numbers in pairs)
    return list(zip(a, b, strict=True))


def _open_questions(register: Register) -> tuple[Pairs, Pairs]:
    """The disputed pairs, and those that other marks contradict."""
    ends, by_name = locate(register.marks, register)
    found = np.flatnonzero((ends >= 0).all(axis=0))
    people, pairs = np.unique(register.people_of(ends[:, found].ravel()), return_inverse=True)
    marks = [register.marks[index] for index in found]
    verdicts = Verdicts(marks, pairs.reshape(2, -1), by_name[found], sides_seen(marks, register))
    # A mark of `different` that a stronger match has outdated disputes nothing.
    a, b = verdicts.pairs(DISPUTED)
    disputes = [verdicts.by_pair[pair].marks[-1] for pair in zip(a, b, strict=True)]
    scores, _ = likeness([(mark.a.numbers, mark.b.numbers) for mark in disputes], register)
    threshold = register.search["threshold"]["value"] if register.search else COPY_SCORE
    verdicts.weigh(
        a, b, np.where(scores <= threshold, scores, np.nan), np.zeros_like(scores), threshold
    )
    groups, different = Groups(), verdicts.pairs(DIFFERENT)
    groups.link(*verdicts.pairs(SAME))
    contradicted = different[:, groups.of(different[0]) == groups.of(different[1])]
    return _named(register, people[verdicts.pairs(DISPUTED)]), _named(
        register, people[contradicted]
    )


def _settle_the_held(writer: Writer, provenance: Provenance) -> Pairs:
    """Returns the pairs that matches contradict."""
    register = writer.register
    held = register.in_state(State.OPEN, State.CLOSED)
    if not len(held):
        return []

    def search(applications: Array) -> None:
        """Each as it was searched when it came."""
        assert register.search is not None
        presenter = Presenter(register.search.get("mirror"))
        searched_as = register.applications.searched_as[applications]
        for index in np.unique(searched_as).tolist():
            settings, eyes = register.search["searches"][index]
            setup = Setup.make(register.gallery, Settings(**settings))
            searcher = ApplicantSearch(register, setup, presenter, eyes, provenance, writer.scratch)
            searcher.again(applications[searched_as == index])

    casefile = settle(register, judging_setup(register), held, held[:0], search)
    return _named(register, casefile.stored_numbers(casefile.contradicted))


@verb
def decide(gallery: PathLike | Gallery, *marks: PathLike) -> Decided:
    """Store these tables of marks, all or none. Every later run and admission honours them.

    Each held applicant whom nothing holds any longer is searched again, and enrolled if that
    finds nobody new.
    """
    provenance = Provenance.of(marks)
    with writing(gallery if isinstance(gallery, Gallery) else Path(gallery)) as writer:
        register = writer.register
        read = read_marks(marks, register, register.marks)
        register.marks = register.marks + read.marks
        by_matches = _settle_the_held(writer, provenance)
        disputed, by_marks = _open_questions(register)
        counts = {"marks": len(read.marks), "skipped": len(read.skipped)}
        writer.commit("decide", provenance, counts | {"enrolled": len(register.enrolling)})
    return Decided(
        taken=len(read.marks),
        known=read.known,
        skipped=read.skipped,
        disputed=disputed,
        contradicted=list({frozenset(pair): pair for pair in by_matches + by_marks}.values()),
        enrolled=list(dict.fromkeys(texts(register.enrolling.labels.names))),
        open=len(register.in_state(State.OPEN)),
    )
