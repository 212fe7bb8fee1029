"""`remove`: erases records, or whole people."""

import datetime
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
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
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.results.erased import Erased
from gpuiris.linkage.results.scrubbing import claim_for_scrubbing, scrub_result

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


def _day(date: datetime.date | str) -> int:
    """In seconds. A date or a time without a zone is in UTC, as the register's are."""
    try:
        moment = datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"--held-before takes a date such as 2027-01-31, not {date!r}.") from None
    return int(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp())


@dataclass(frozen=True)
class _Asked:
    """What a command names: enrolled `records`, and the enrolled and held records of `people`; and
    the held applications that are only `given_up`. `unknown` describes what it names in vain."""

    records: Array
    people: Array
    given_up: Array
    unknown: list[str]


def _find(
    register: Register, ids: Array, subjects: Array, applications: Array, before: int | None
) -> _Asked:
    gallery, held = register.gallery, register.in_state(State.OPEN, State.CLOSED)
    records = gallery.find("ids", ids)
    # Part of an application would pass for the whole, so its id stands for all of it.
    by_id = register.find_held("ids", np.setdiff1d(ids, gallery.ids(records)))
    people = np.append(gallery.records_of(subjects), register.find_held("names", subjects))
    given_up = [register.application_of(by_id), np.intersect1d(applications, held)]
    if before is not None:
        given_up.append(held[register.applications.time[held] < before])
    found = register.records.labels(np.concatenate([records, by_id, people]))
    # A subject whose records have all been removed by id may still have marks.
    marked = as_labels(end.name for mark in register.marks for end in (mark.a, mark.b))
    unknown = [f"record {name!r}" for name in texts(np.setdiff1d(ids, found.ids))]
    unknown_subjects = np.setdiff1d(subjects, np.append(found.names, marked))
    unknown += [f"subject {name!r}" for name in texts(unknown_subjects)]
    unknown += [f"held application {number}" for number in np.setdiff1d(applications, held)]
    return _Asked(records, people, np.unique(np.concatenate(given_up)), unknown)


def _erase(writer: Writer, asked: _Asked, ids: Array, subjects: Array) -> tuple[int, Erased]:
    """Returns how many records go, and the names to take out of results."""
    register = writer.register
    gallery, people = register.gallery, asked.people
    enrolled = np.union1d(asked.records, people[people < HELD])
    held = np.union1d(people[people >= HELD], register.captures_of(asked.given_up))
    gone = register.records.labels(np.append(enrolled, held))
    applicants = set(texts(register.records.labels(held).names))
    register.erase(np.unique(register.application_of(people)), people[people < HELD], True)
    register.erase(asked.given_up, enrolled[:0], False)
    writer.remove(enrolled, _heirs(gallery, enrolled))

    # Someone else may have the name or an id of an applicant.
    in_use = [
        np.append(gallery.find(column, wanted), register.find_held(column, wanted))
        for column, wanted in (("names", as_labels(applicants)), ("ids", gone.ids[len(enrolled) :]))
    ]
    staying = register.records.labels(np.setdiff1d(np.concatenate(in_use), enrolled))
    names = set(texts(subjects)) | (applicants - set(texts(staying.names)))
    names |= _former_names(gallery, names)
    erased_ids = set(texts(ids)) | (set(texts(gone.ids)) - set(texts(staying.ids)))
    if len(gone) or (not asked.unknown and len(subjects)):
        writer.forget(erased_ids, names, whole_people=bool(len(subjects) or len(held)))
        counts = {"removed": len(gone), "people": len(subjects) + len(asked.given_up)}
        writer.commit("remove", counts=counts)
    unnamed = set(texts(gone.ids[gone.subjects == b""])) & erased_ids
    return len(gone), Erased(frozenset(erased_ids), frozenset(names | unnamed))


@verb
def remove(
    gallery: PathLike,
    ids: Names = (),
    *,
    subject: Names = (),
    application: int | Iterable[int] = (),
    held_before: datetime.date | str | None = None,
    scrub: PathLike | Iterable[PathLike] = (),
) -> int:
    """Erase records from the gallery and its indexes, all or none; return how many.

    `ids` names records. Their subjects keep their marks, since they may be captured again.
    `subject` names one or more people, whose records, applications, marks and names in the journal
    all go. `application` names held applications by number, and `held_before` those that were made
    before that date.

    `scrub` names results to take them out of too: the folders of `dedup`, `recluster`, `admit` and
    `cases`, and the hits of `identify`. It can be given later, for people who have been erased.
    """
    record_ids, subjects = _labels(ids), _labels(subject)
    numbers = np.unique(
        np.array(application if isinstance(application, int) else [*application], int)
    )
    before = None if held_before is None else _day(held_before)
    results = [Path(path) for path in ([scrub] if isinstance(scrub, str | os.PathLike) else scrub)]
    with writing(Path(gallery)) as writer, ExitStack() as claims:
        for path in dict.fromkeys(path.resolve() for path in results):
            claims.enter_context(claim_for_scrubbing(path, writer.register.gallery))
        asked = _find(writer.register, record_ids, subjects, numbers, before)
        if unknown := asked.unknown:
            if not results or len(unknown) < len(record_ids) + len(subjects) + len(numbers):
                raise InputError(f"{gallery} has no {unknown[0]}; nothing was removed.")
            log.warning(f"{gallery} has no {unknown[0]}, so only the results are scrubbed.")
        count, erased = _erase(writer, asked, record_ids, subjects)
        for path in results:
            scrub_result(path, Gallery(gallery), erased)
    return count
