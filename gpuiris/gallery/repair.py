"""Rebuilds a gallery from the files in its folder, which may be damaged or of different dates.

The whole repair is staged first. It is committed only if nothing is lost or in doubt, or if the
operator has agreed to that.
"""

import math
import secrets
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gpuiris.core.errors import DamagedFileError, GalleryError
from gpuiris.core.files import locked, make_folder, sync
from gpuiris.core.progress import log, track
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import Records, among, as_labels, texts
from gpuiris.core.templates import Array, Geometry
from gpuiris.gallery import checks, staging
from gpuiris.gallery.journal import Entry, Journal
from gpuiris.gallery.manifest import (
    ENROLLED_SERIES,
    FORMAT,
    HELD_SERIES,
    Manifest,
    Origin,
    segment_rows_for,
)
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.register_tables import capture_digests
from gpuiris.gallery.repair_marks import MarksRepair
from gpuiris.gallery.repair_records import SeriesRepair, geometry_of
from gpuiris.gallery.repair_register import RegisterRepair
from gpuiris.gallery.segment import OpenFiles
from gpuiris.gallery.segment_writer import SegmentWriter
from gpuiris.gallery.state_files import StateFiles
from gpuiris.gallery.survey import Losses, Survey, listed


@dataclass(frozen=True)
class Repair:
    """`changed` is false if nothing was wrong, and `rebuilt` is false if only side files were.

    The rest is what was given up, and its `causes`. `lost` counts enrolled records, and `lost_ids`
    names those whose ids could be read. `unlabelled` names the records that are kept without their
    subject or eye.
    """

    changed: bool
    templates: int
    lost: int = 0
    rebuilt: bool = False
    lost_ids: list[str] = field(default_factory=list)
    unlabelled: list[str] = field(default_factory=list)
    lost_applicants: list[str] = field(default_factory=list)
    lost_marks: int = 0
    causes: list[str] = field(default_factory=list)


def _shape(survey: Survey) -> Manifest:
    """The known manifest, or else what the segments show of one."""
    if survey.known.generation:
        return survey.known
    if not (files := survey.of_kind(ENROLLED_SERIES)):
        raise GalleryError(
            f"{survey.folder} has no manifest, journal or segment that can be read. Restore it "
            "from a backup. Nothing was changed."
        )
    geometry = geometry_of(files[0])
    size = math.gcd(segment_rows_for(geometry), *(file.note["first_number"] for file in files))
    return Manifest(rows=geometry.rows, columns=geometry.columns, segment_rows=size)


class _Rebuild:
    def __init__(self, folder: Path, losses: Losses) -> None:
        self._folder, self._staged, self._losses = folder, folder / staging.STAGING, losses
        self._survey = survey = Survey(folder, losses)
        self._known = known = _shape(survey)
        self._origin = origin = Origin(survey.newest + 1, secrets.token_hex(8), survey.has_register)
        self._register, self._marks = RegisterRepair(survey, losses), MarksRepair(survey, losses)
        self._heirs = dict(self._marks.heirs)
        repairs = {
            series: SeriesRepair(survey, known, series, origin, losses)
            for series in (ENROLLED_SERIES, HELD_SERIES)
        }
        self._age_of_segment = repairs[ENROLLED_SERIES].age
        make_folder(self._staged)
        with track(
            "Repairing", sum(each.count for each in repairs.values()), "segments"
        ) as advance:
            self._enrolled, self._held = (
                SegmentWriter(
                    folder, series, each.rebuild(advance), each.segment_rows, lambda: origin
                )
                for series, each in repairs.items()
            )

    def _preview(self) -> Gallery:
        manifest = replace(
            self._known,
            generation=self._origin.generation,
            segments=self._enrolled.written(),
            held=self._held.written(),
        )
        return Gallery(self._folder, manifest, OpenFiles(self._folder, self._staged))

    def _reserve_numbers(self) -> None:
        """The register or the marks may be newer than the last segment that is left."""
        used = np.append(self._register.numbers_given_out(), self._marks.numbers_given_out())
        geometry = Geometry(self._known.rows, self._known.columns)
        for series, base in ((self._enrolled, 0), (self._held, HELD)):
            end = int(used[used < base + HELD].max(initial=-1)) + 1 - base
            if end > series.end:
                self._losses.numbers |= set(range(base + series.end, base + end))
                self._losses.causes.append(f"The last {end - series.end:,} records are in no file.")
            while end > series.end:
                series.append(Records.blank(min(end - series.end, series.segment_rows), geometry))

    def _remove_replaced(self) -> None:
        """An id is enrolled again only when its record has been removed. So the last one stands."""
        gallery = self._preview()
        numbers = gallery.find("ids", checks.repeated_ids(gallery))
        labels = gallery.labels(numbers)
        last_of = {name: row for row, name in enumerate(labels.ids.tolist())}
        last = np.array([last_of[name] for name in labels.ids.tolist()], np.int64)
        heirs = np.where(labels.subjects == labels.subjects[last], numbers[last], -1)
        replaced = numbers != numbers[last]
        self._heirs |= dict(zip(numbers[replaced].tolist(), heirs[replaced].tolist(), strict=True))
        self._enrolled.blank(numbers[replaced])

    def _remove_erased(self) -> None:
        """The register may know of an erasure whose segment and journal are both lost."""
        digests, age = self._register.erased_unrecorded()
        for position, segment in enumerate(self._preview().segments()):
            if len(digests) and self._age_of_segment(position) < age:
                erased = among(capture_digests(segment.templates()), digests)
                self._enrolled.blank(segment.first + np.flatnonzero(erased))

    def _unrecorded(self, gallery: Gallery) -> dict[int, int]:
        """The heir of each record that is gone, where the journal does not say so."""
        gone = np.append(gallery.removed(), HELD + gallery.held().removed())
        numbers: Array = np.setdiff1d(gone, self._survey.journal.removed())
        heirs = {number: self._heirs.get(number, -1) for number in numbers.tolist()}
        every = self._survey.journal.heirs() | heirs

        def living(number: int) -> int:
            while number in every:
                number = every[number]
            return number

        return {number: living(number) for number in heirs}

    def _earlier_journal(self, gallery: Gallery, unrecorded: set[int]) -> Journal:
        """An outdated one may name people who have been erased since."""
        survey, journal = self._survey, self._survey.journal
        last = journal.entries[-1].generation if journal.entries else 0
        if last == survey.newest or (not last and survey.known.format == 1):
            return journal
        log.warning(f"The journal's entries after generation {last} are lost.")
        if not unrecorded - self._losses.numbers:
            return journal
        renamed = as_labels(name for entry in journal.entries for name in entry.renamed.values())
        living = gallery.labels(gallery.find("subjects", renamed)).subjects
        return journal.naming_only(set(texts(living)), unrecorded)

    def stage(self) -> Manifest:
        self._reserve_numbers()
        self._remove_replaced()
        self._remove_erased()
        self._held.blank(self._register.reconcile(self._preview().held().labels()))
        gallery, (generation, token) = self._preview(), self._origin[:2]
        manifest, unrecorded, by = gallery.manifest, self._unrecorded(gallery), Provenance.of([])
        entry = Entry(
            *(generation, token, "repair", by.time, by.user),
            counts={"templates": manifest.live, "lost": self._losses.enrolled},
            removed=list(unrecorded),
            heirs=list(unrecorded.values()),
        )
        journal = Journal((*self._earlier_journal(gallery, set(unrecorded)).entries, entry))
        register = self._register.write(self._origin)
        marks = self._marks.write(journal.heirs(), bool(register), self._origin)
        manifest = replace(manifest, register=register, marks=marks, format=FORMAT)
        if manifest.end > self._known.end:
            manifest = replace(manifest, history=(*manifest.history, (manifest.end, token)))
        return replace(manifest, journal=journal.write(self._staged, manifest))


def _refusal(folder: Path, losses: Losses) -> GalleryError:
    names = {
        "The records that would be lost include": losses.ids,
        "These would be kept without a subject or eye:": losses.unlabelled,
        "These applicants would have to be sent again:": list(dict.fromkeys(losses.applicants)),
    }
    lines = [*losses.causes, *(f"{text} {listed(each)}." for text, each in names.items() if each)]
    return GalleryError(
        f"{folder} cannot be repaired without loss.\n"
        + "".join(f"  {line}\n" for line in lines)
        + "Restore the files from a backup and repair again. If there is no copy, "
        "--drop-missing gives up what is lost and saves all the rest. Nothing was changed."
    )


def _unstage(folder: Path) -> None:
    """A committed change that cannot be finished gives its files to the rebuild."""
    staged = folder / staging.STAGING
    for name in staging.content_files(staged):
        if not (folder / name).exists():
            (staged / name).replace(folder / name)
    sync(folder)
    shutil.rmtree(staged)


def _sound_manifest(folder: Path) -> Manifest | None:
    """The manifest, if all that it names is there and is right."""
    try:
        manifest = staging.checked_manifest(folder)
        checks.check_contents(Gallery(folder, manifest))
    except DamagedFileError:
        return None
    return manifest


def _repair(folder: Path, drop_missing: bool) -> Repair:
    state = checks.damaged_state(folder)
    losses = Losses([f"{path.relative_to(folder)} is damaged." for path in state])
    sound = _sound_manifest(folder)
    manifest = sound or _Rebuild(folder, losses).stage()
    if losses.causes and not drop_missing:
        raise _refusal(folder, losses)
    if not sound:
        staging.commit(folder, manifest)
    side_files = [*state, *checks.damaged_indexes(folder)]
    for path in side_files:
        path.unlink(missing_ok=True)
    StateFiles(folder).carry_over()
    return Repair(
        changed=not sound or bool(side_files),
        templates=manifest.live,
        lost=losses.enrolled,
        rebuilt=not sound,
        lost_ids=losses.ids,
        unlabelled=losses.unlabelled,
        lost_applicants=list(dict.fromkeys(losses.applicants)),
        lost_marks=losses.marks,
        causes=losses.causes,
    )


def repair_gallery(folder: Path, drop_missing: bool) -> Repair:
    if not staging.content_files(folder):
        # It raises, unless a killed first enrolment had committed.
        staging.current_manifest(folder)
    with locked(folder):
        try:
            staging.settle(folder)
        except DamagedFileError:
            _unstage(folder)
        try:
            return _repair(folder, drop_missing)
        finally:
            staging.settle(folder)
