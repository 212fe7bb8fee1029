"""`remove`: erases records, or whole people."""

import datetime
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.scrubs import Scrub, Scrubs
from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import GpuirisError, InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.core.records import among, as_labels, texts
from gpuiris.core.subject_names import loose_spellings, plain_name
from gpuiris.core.templates import Array
from gpuiris.formats.values import read_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.job_step import RUNNING_STEP
from gpuiris.gallery.marks import SAME
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.marks.people import locate
from gpuiris.linkage.results.erased import Erased, LivingLabels
from gpuiris.linkage.results.scrubbing import require_result

Names = Iterable[str | int] | str | int


def _labels(names: Names) -> Array:
    return np.unique(read_labels("ids", [names] if isinstance(names, str | int) else list(names)))


def _heirs(gallery: Gallery, numbers: Array) -> Array:
    """For each of these records, another of its subject that is not among them, of the same side
    if there is one; or -1."""
    gone = gallery.labels(numbers)
    staying = np.setdiff1d(gallery.find("subjects", gone.subjects), numbers)
    labels = gallery.labels(staying)
    of_subject = dict(zip(labels.subjects.tolist(), staying.tolist(), strict=True))
    of_eye = dict(zip(zip(labels.subjects, labels.eyes, strict=True), staying, strict=True))
    eyes = zip(gone.subjects, gone.eyes, strict=True)
    return np.array([of_eye.get(eye, of_subject.get(eye[0], -1)) for eye in eyes], np.int64)


def _former_names(gallery: Gallery, subjects: set[str]) -> set[str]:
    """The names that these subjects once had, less those that are now other people's."""
    former = gallery.journal().former_names(subjects)
    in_use = gallery.labels(gallery.find("subjects", as_labels(former))).subjects
    return former - set(texts(in_use))


def parse_date(date: datetime.date | str) -> int:
    """In seconds. A date or a time without a zone is in UTC, as the register's are."""
    try:
        moment = datetime.datetime.fromisoformat(str(date))
    except ValueError:
        raise InputError(f"--held-before takes a date such as 2027-01-31, not {date!r}.") from None
    return int(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp())


def _plain(name: str) -> str:
    with suppress(ValueError):
        return plain_name(name)
    return name


def _spellings(register: Register, subjects: Array) -> tuple[dict[str, str], dict[str, str]]:
    """The stored subjects that are these, as `1001.0` from release 0.2.0 is `1001`; and those that
    only look alike, as `01001` does. Each has the subject that was asked for."""
    asked = {_plain(name): name for name in texts(subjects)}
    loose = dict(zip(loose_spellings(subjects).tolist(), texts(subjects), strict=True))
    same, alike = {}, {}
    for _, labels in register.all_labels() if len(subjects) else ():
        stored = np.ascontiguousarray(labels.subjects[labels.subjects != b""])
        letters = stored.view(np.uint8).reshape(len(stored), stored.itemsize)
        may_differ = ((letters > 127) | (letters == ord(".")) | (letters == ord(","))).any(axis=1)
        spellings = loose_spellings(stored)
        rows = may_differ | among(spellings, np.array(sorted(loose)))
        rows |= among(stored, np.sort(as_labels(asked)))
        for name, spelling in zip(texts(stored[rows]), spellings[rows].tolist(), strict=True):
            if plain := asked.get(_plain(name)):
                same[name] = plain
            elif spelling in loose:
                alike[name] = loose[spelling]
    return same, alike


@dataclass(frozen=True)
class _Asked:
    """What a command names: enrolled `records`, and the enrolled and held records of `people`; and
    the held applications that are only `given_up`. `subjects` has each spelling of their names.
    `unknown` has the kind and the label of whatever it names in vain."""

    records: Array
    people: Array
    given_up: Array
    subjects: Array
    unknown: list[tuple[str, str | int]]


def _find(
    register: Register, ids: Array, subjects: Array, applications: Array, before: int | None
) -> _Asked:
    gallery, held = register.gallery, register.in_state(State.OPEN, State.CLOSED)
    same, alike = _spellings(register, subjects)
    for name, asked in alike.items():
        log.warning(f"The subject {name!r} is spelled much like {asked!r}, and is not removed.")
    spellings = np.union1d(subjects, as_labels(same))
    records = gallery.find("ids", ids)
    # Part of an application would pass for the whole, so its id stands for all of it.
    by_id = register.find_held("ids", np.setdiff1d(ids, gallery.ids(records)))
    people = np.append(gallery.records_of(spellings), register.find_held("names", spellings))
    given_up = [register.application_of(by_id), np.intersect1d(applications, held)]
    if before is not None:
        given_up.append(held[register.applications.time[held] < before])
    found = register.records.labels(np.concatenate([records, by_id, people]))
    # A subject whose records have all been removed by id may still have marks.
    marked = {end.name for mark in register.marks for end in (mark.a, mark.b)}
    known = {*texts(found.names), *same.values(), *marked}
    unknown = [
        *(("record", name) for name in texts(np.setdiff1d(ids, found.ids))),
        *(("subject", name) for name in texts(subjects) if name not in known),
        *(("held application", number) for number in np.setdiff1d(applications, held).tolist()),
    ]
    return _Asked(records, people, np.unique(np.concatenate(given_up)), spellings, unknown)


def _held_as_the_same(register: Register, people: Array) -> list[str]:
    """The other held applications that matched these records, or were marked as the same."""
    matches = register.matches[~register.matches.cleared]
    marked, _ = locate([mark for mark in register.marks if mark.mark == SAME], register)
    ends = np.array([register.living(matches.probe), register.living(matches.gallery)])
    ends = np.concatenate([ends, marked], axis=1)
    partners = np.setdiff1d(ends[::-1][np.isin(ends, people)], people)
    partners = partners[partners >= HELD]
    applications, firsts = np.unique(register.application_of(partners), return_index=True)
    names = texts(register.records.labels(partners[firsts]).names)
    return [f"{number} ({name!r})" for number, name in zip(applications, names, strict=True)]


def _erase(writer: Writer, asked: _Asked, ids: Array) -> tuple[Array, Erased]:
    """Returns the numbers of the records that go, and the names to take out of results."""
    register = writer.register
    gallery, people = register.gallery, asked.people
    enrolled = np.union1d(asked.records, people[people < HELD])
    held = np.union1d(people[people >= HELD], register.captures_of(asked.given_up))
    gone = register.records.labels(np.append(enrolled, held))
    applicants = set(texts(register.records.labels(held).names))
    register.erase(
        np.union1d(register.application_of(people), asked.given_up), people[people < HELD]
    )
    writer.remove(enrolled, _heirs(gallery, enrolled))

    # Someone else may have the name or an id of an applicant.
    in_use = [
        np.append(gallery.find(column, wanted), register.find_held(column, wanted))
        for column, wanted in (("names", as_labels(applicants)), ("ids", gone.ids[len(enrolled) :]))
    ]
    staying = register.records.labels(np.setdiff1d(np.concatenate(in_use), enrolled))
    names = set(texts(asked.subjects)) | (applicants - set(texts(staying.names)))
    names |= _former_names(gallery, names)
    # A result may spell a number as a float, even once the gallery no longer does.
    names |= {f"{name}.0" for name in texts(asked.subjects) if name.isdecimal()}
    erased_ids = set(texts(ids)) | (set(texts(gone.ids)) - set(texts(staying.ids)))
    writer.forget(erased_ids, names, whole_people=bool(len(asked.subjects) or len(held)))
    unnamed = set(texts(gone.ids[gone.subjects == b""])) & erased_ids
    subjects = names - (unnamed - set(texts(gone.subjects)))
    return np.append(enrolled, held), Erased(erased_ids, subjects, unnamed)


def _paths(scrub: PathLike | Iterable[PathLike]) -> list[Path]:
    paths = [scrub] if isinstance(scrub, str | os.PathLike) else scrub
    return [Path(path).resolve() for path in paths]


@verb
def remove(
    gallery: PathLike,
    ids: Names = (),
    *,
    subject: Names = (),
    application: int | Iterable[int] = (),
    held_before: datetime.date | str | None = None,
    scrub: PathLike | Iterable[PathLike] = (),
    scrub_all: bool = False,
) -> int:
    """Erase records from the gallery and its indexes, all or none; return how many.

    `ids` names records. Their subjects keep their marks, since they may be captured again.
    `subject` names one or more people, whose records, applications, marks and names in the journal
    all go. `application` names held applications by number, and `held_before` those that were made
    before that date.

    `scrub` names results to take them out of too: the folders of `dedup`, `recluster`, `admit` and
    `cases`, and the hits of `identify`. `scrub_all` takes every result that the gallery knows of.
    Either can be given later, or with no name, for people who have been erased.
    Raises `NotScrubbedError` if anything could not be cleaned, and `InputError` for a name that
    occurs nowhere.
    """
    record_ids, subjects, results = _labels(ids), _labels(subject), _paths(scrub)
    given = [*application] if isinstance(application, Iterable) else [application]
    for number in given:
        require_number("application", number, 1, HELD, whole=True)
    numbers = np.unique(np.array(given, np.int64))
    before = None if held_before is None else parse_date(held_before)
    with writing(Path(gallery)) as writer:
        register = writer.register
        for path in results:
            try:
                require_result(path, register.gallery)
            except GpuirisError as error:
                raise type(error)(f"{error} Nothing was removed.") from None
        scrubs, asked = Scrubs(register), _find(register, record_ids, subjects, numbers, before)
        is_late = (results or scrub_all) and len(asked.unknown) == sum(
            map(len, (record_ids, subjects, numbers))
        )
        for kind, label in [] if is_late else asked.unknown[:1]:
            raise InputError(f"{gallery} has no {kind} {label!r}; nothing was removed.")
        known = {*scrubs.unfinished_labels(), *register.in_state(State.ERASED)[1:].tolist()}
        related = _held_as_the_same(register, asked.people) if len(asked.people) else []
        gone, erased = _erase(writer, asked, record_ids)
        scrubs.begin(Scrub(erased, int(gone[0]) if len(gone) else None, results, scrub_all))
        if changed := len(gone) or (len(subjects) and not asked.unknown):
            counts = {"removed": len(gone), "people": len(subjects) + len(asked.given_up)}
            writer.commit("remove", counts=counts)
            scrubs.name_the_others(gone)
        if related:
            log.warning(
                "These held applications may be the same person's, and are kept: "
                f"{', '.join(related)}. To erase one, pass --application with its number."
            )
        met = scrubs.run()
        known |= {*met, *map(_plain, met)}
        nowhere = [f"{kind} {label!r}" for kind, label in asked.unknown if label not in known]
        if not changed and not nowhere and RUNNING_STEP.get():
            # A job must know that this step has begun, since its names now occur nowhere.
            writer.forget((), (), whole_people=False)
            writer.commit("remove", counts={"removed": 0, "people": 0})
        scrubs.end(f"Removed {len(gone):,} records from the gallery")
    if nowhere:
        raise InputError(
            f"Neither {gallery} nor the results have the {', or the '.join(nowhere)}. Check the "
            "spelling. The results are now clean of everyone whom the gallery has erased."
        )
    return len(gone)


def finish_remove(gallery: PathLike, ids: Names = (), **keywords: Any) -> None:
    """Repeat the scrubs of a `remove` with these arguments, and take nothing from the gallery."""
    named = Erased(set(texts(_labels(ids))), set(texts(_labels(keywords.get("subject", ())))))
    with writing(Path(gallery)) as writer:
        scrubs, erased = Scrubs(writer.register), LivingLabels(writer.register).unused(named)
        results = _paths(keywords.get("scrub", ()))
        scrubs.begin(Scrub(erased, None, results, keywords.get("scrub_all", False)))
        scrubs.run()
        scrubs.end("The records have been removed from the gallery")
