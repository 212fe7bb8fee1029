"""`remove`: erases records, or whole people."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.core.records import as_labels, texts
from gpuiris.core.templates import Array
from gpuiris.formats.values import read_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.writer import writing
from gpuiris.linkage.erased import Erased
from gpuiris.linkage.scrubbing import claim_for_scrubbing, scrub_result

Names = Iterable[str | int] | str | int


def _labels(names: Names) -> Array:
    return np.unique(read_labels("ids", [names] if isinstance(names, str | int) else list(names)))


def _heirs(gallery: Gallery, numbers: Array) -> Array:
    """For each of these records, another of its subject that is not among them; or -1."""
    subjects = gallery.labels(numbers).subjects
    staying = np.setdiff1d(gallery.find("subjects", subjects), numbers)
    heir = dict(zip(gallery.labels(staying).subjects.tolist(), staying.tolist(), strict=True))
    return np.array([heir.get(subject, -1) for subject in subjects.tolist()], np.int64)


def _former_names(gallery: Gallery, subjects: set[str]) -> set[str]:
    """The names that these subjects once had, less those that are now other people's."""
    former = gallery.journal().former_names(subjects)
    in_use = gallery.labels(gallery.find("subjects", as_labels(former))).subjects
    return former - set(texts(in_use))


def _unknown(gallery: Gallery, numbers: Array, ids: Array, subjects: Array) -> list[str]:
    """What was asked for and is nowhere in the gallery. An applicant may be only in the marks."""
    found = gallery.labels(numbers)
    marked = as_labels(name for mark in gallery.marks() for name, _ in mark.pair)
    unknown_subjects = np.setdiff1d(subjects, np.concatenate([found.names, marked]))
    return [f"record {name!r}" for name in texts(np.setdiff1d(ids, found.ids))] + [
        f"subject {name!r}" for name in texts(unknown_subjects)
    ]


@verb
def remove(
    gallery: PathLike,
    ids: Names = (),
    *,
    subject: Names = (),
    scrub: PathLike | Iterable[PathLike] = (),
) -> int:
    """Erase records from the gallery and its indexes, all or none; return how many.

    `ids` names records. Their subjects keep their marks, since they may be captured again.
    `subject` names one or more people, whose records, marks and names in the journal all go.

    `scrub` names results to take them out of too: the folders of `dedup`, `recluster` and `admit`,
    and the hits of `identify`. It can be given later, for people who have already been erased.
    """
    record_ids, people = _labels(ids), _labels(subject)
    results = [Path(path) for path in ([scrub] if isinstance(scrub, str | os.PathLike) else scrub)]
    with writing(Path(gallery)) as writer, ExitStack() as claims:
        before = writer.before
        assert before is not None
        for path in dict.fromkeys(path.resolve() for path in results):
            claims.enter_context(claim_for_scrubbing(path, before))
        numbers = np.union1d(before.find("ids", record_ids), before.records_of(people))
        unknown = _unknown(before, numbers, record_ids, people)
        if unknown and not (results and len(unknown) == len(record_ids) + len(people)):
            raise InputError(f"{gallery} has no {unknown[0]}; nothing was removed.")

        gone = before.labels(numbers)
        erased_ids = {*texts(record_ids), *texts(gone.ids)}
        names = set(texts(people))
        names |= _former_names(before, names)
        if unknown:
            log.warning(f"{gallery} has no {unknown[0]}, so only the results are scrubbed.")
        else:
            writer.remove(numbers, _heirs(before, numbers))
            # An applicant with no subject is marked by id.
            writer.forget(erased_ids | (names - set(texts(gone.subjects))), names)
            writer.commit("remove", counts={"removed": len(numbers), "people": len(people)})
        unnamed = texts(gone.ids[gone.subjects == b""])
        erased = Erased(frozenset(erased_ids), frozenset([*names, *unnamed]))
        for path in results:
            scrub_result(path, Gallery(gallery), erased)
    return len(numbers)
