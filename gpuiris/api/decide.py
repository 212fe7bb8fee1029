"""`decide`: keeps reviewers' marks in the gallery."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.core.templates import Array
from gpuiris.gallery.marks import Mark
from gpuiris.gallery.writer import writing
from gpuiris.linkage.groups import Groups
from gpuiris.linkage.mark_sheets import read_marks
from gpuiris.linkage.marks import DIFFERENT, DISPUTED, SAME, Verdicts, standing


@dataclass(frozen=True)
class Decided:
    """`taken` marks were stored, and `known` ones were there already.

    `skipped` has a note for each row that was left out. `disputed` lists the pairs of subjects on
    which reviewers now disagree, and `contradicted` those that are marked different although
    marks of `same` join them through others.
    """

    taken: int
    known: int
    skipped: list[str]
    disputed: list[tuple[str, str]]
    contradicted: list[tuple[str, str]]


def _unknown(marks: list[Mark], stored: list[Mark]) -> list[Mark]:
    """A row with a time is known if it was ever stored, and one without if it still stands."""

    def content(mark: Mark) -> tuple[object, ...]:
        return mark.pair, mark.mark, mark.reviewer, mark.time, mark.note

    by_pair = defaultdict(list)
    for mark in stored:
        by_pair[mark.pair].append(mark)
    dated = {content(mark) for mark in stored}
    stands = {content(mark) for on_pair in by_pair.values() for mark in standing(on_pair)}
    return [mark for mark in marks if content(mark) not in (dated if mark.time else stands)]


def _open_questions(marks: list[Mark]) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The disputed pairs and the contradicted ones, by name."""
    subjects = sorted({subject for mark in marks for subject in mark.pair})
    verdicts = Verdicts(marks, {subject: number for number, subject in enumerate(subjects)})
    groups, different = Groups(), verdicts.pairs(DIFFERENT)
    groups.link(*verdicts.pairs(SAME))
    contradicted = different[:, groups.of(different[0]) == groups.of(different[1])]

    def named(pairs: Array) -> list[tuple[str, str]]:
        return [(subjects[a][0], subjects[b][0]) for a, b in pairs.T.tolist()]

    return named(verdicts.pairs(DISPUTED)), named(contradicted)


@verb
def decide(gallery: PathLike, *marks: PathLike) -> Decided:
    """Store these tables of marks, all or none. Every later run and admission honours them."""
    provenance = Provenance.of(marks)
    with writing(Path(gallery)) as writer:
        assert writer.before is not None
        stored, read = writer.before.marks(), read_marks(marks, writer.before)
        new = _unknown(read.marks, stored)
        if new:
            writer.set_marks(stored + new)
            writer.commit("decide", provenance, {"marks": len(new), "skipped": len(read.skipped)})
    disputed, contradicted = _open_questions(stored + new)
    return Decided(len(new), len(read.marks) - len(new), read.skipped, disputed, contradicted)
