"""Takes erased people and records out of results that were written earlier.

A result's own labels show who is to go. So they are replaced last, and a scrub that was interrupted
finds the same people when it is repeated.
"""

import glob
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.erasure import Redactor
from gpuiris.core.errors import GalleryError, InputError
from gpuiris.core.files import drafts_pattern
from gpuiris.core.progress import log
from gpuiris.core.records import as_labels, as_text, texts
from gpuiris.core.replacement import Replacement
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.formats.blame import blamed
from gpuiris.formats.own_tables import read_table
from gpuiris.formats.tables import Table, status_path, table_suffix, table_writer
from gpuiris.gallery import Gallery
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.gallery.stored_file import StoredFile
from gpuiris.linkage.admission.results import StoredLabels, with_records, write_admission
from gpuiris.linkage.admission.settling import casefile_of, judging_setup
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.linkage.dedup.run import rule_record, rule_without
from gpuiris.linkage.dedup.run_leads import leads_of_run
from gpuiris.linkage.results.erased import Erased, LivingLabels, is_distinctive, is_in
from gpuiris.linkage.results.folder import TABLES, RunFolder, command_of
from gpuiris.linkage.results.other_files import OtherFiles
from gpuiris.linkage.review.writer import review_files
from gpuiris.search.checkpoint import ADMISSION, Checkpoint
from gpuiris.search.coverage import touching
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup

HIT_COLUMNS = ("probe_id", "gallery_id", "match")
ADMISSION_COLUMNS = {
    **dict.fromkeys(("decisions", "cases"), ("subject", "decision")),
    **dict.fromkeys(("duplicates", "doubtful"), ("subject_a", "subject_b", "id_a")),
    "status": ("id", "subject"),
}


def _is_export(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def require_result(path: Path, gallery: Gallery) -> None:
    """Refuse what is not a result, or is another gallery's. Clears up after a killed writer."""
    folder = RunFolder(path)
    if path.is_dir():
        folder.finish_replacement()
    else:
        Replacement(path).settle()
        for file in (path, status_path(path)):
            for draft in path.parent.glob(drafts_pattern(glob.escape(file.name))):
                draft.unlink()
    if path.is_dir() and (checkpoint := Checkpoint.load(folder.state)):
        stamp = checkpoint.record.get("stamp")
        if (folder.state / ADMISSION).exists():
            stamp = StoredFile(folder.state / ADMISSION, "Repeat `admit`.").note.get("stamp")
        if stamp:
            gallery.as_of(tuple(stamp))
    elif not path.is_file():
        raise InputError(f"{path} is not a run's folder, the hits of `identify`, or an export.")
    elif not _is_export(path):
        next(read_table(path, HIT_COLUMNS))


def _redacted(summary: dict[str, Any], erased: Erased) -> dict[str, Any]:
    redact_all, scrubbed = erased.redactor.redact_all, dict(summary)
    for name in summary.keys() & {"inputs"}:
        scrubbed[name] = redact_all(summary[name])
    for name in summary.keys() & {"skipped", "ignored"}:
        scrubbed[name] = [redact_all(row) for row in summary[name]]
    return scrubbed


class Scrubber:
    """For people who have been `erased` from the gallery. `met` gathers the labels that were found
    in the results."""

    def __init__(self, gallery: Gallery, erased: Erased) -> None:
        self._gallery, self._register, self._erased = gallery, Register(gallery), erased
        self.met: set[str] = set()
        self._faults: list[str] = []

    @cached_property
    def _living(self) -> LivingLabels:
        return LivingLabels(self._register, self._erased.subjects)

    def scrub(self, path: Path, is_listed: bool) -> list[str]:
        """`path` has passed `require_result`, and the gallery knows it if it `is_listed`. Returns
        what is wrong with each file that could not be cleaned."""
        self._faults = []
        if path.is_file() and _is_export(path):
            self._check_export(path)
        elif path.is_file():
            self._scrub_hits(path, is_listed)
        else:
            folder = RunFolder(path, self._erased.distinctive.redact(str(path)))
            checkpoint = Checkpoint.load(folder.state)
            assert checkpoint is not None
            with folder.claimed(TABLES[command_of(checkpoint.record)], may_replace=True):
                if "admission" in checkpoint.record:
                    self._scrub_admission(folder, checkpoint.record)
                else:
                    self._scrub_run(folder)
        return self._faults

    def _with(self, gone: Erased) -> Erased:
        """Everyone to take out of a result in which the labels that are `gone` stand."""
        self.met |= gone.labels
        return self._erased | gone

    def _foreign(self, path: Path) -> GalleryError:
        """All the rows of another gallery's result would pass for those of removed records."""
        return GalleryError(f"{path} does not seem to have been made from {self._gallery.path}.")

    def _check_export(self, path: Path) -> None:
        """It may be someone's backup, so it is never changed."""
        with blamed(path), np.load(path) as arrays:
            ids, subjects = arrays["ids"], arrays["subjects"]
        table = Table(id=ids, subject=np.where(subjects == "", ids, subjects))
        if self._living.are_gone(table.id, table.subject).any():
            self._with(self._living.gone_from([table], "id", "subject"))
            self._faults.append(f"{path} holds removed records. Export again with --overwrite.")

    # The hits of `identify`

    def _erased_probes(self, path: Path, gone: Table, erased: Erased) -> set[str]:
        """Probes have ids of their own. One is an erased person's if it was given their subject, or
        if it matched them and has their subject in its id. `gone` has the hits on them."""
        probes = set()
        for hit in gone:
            subjects = erased.subjects
            if "gallery_subject" in hit:
                subjects = subjects & {hit["gallery_subject"]}
            if hit["match"] in (True, "true") and Redactor(subjects).found_in(hit["probe_id"]):
                probes.add(hit["probe_id"])
        for table in read_table(status_path(path), ["id"]) if status_path(path).exists() else ():
            names = table.columns.get("subject", table.id)
            labelled = is_in(names, erased.subjects) & (names != table.id)
            probes |= set(table.id[labelled].tolist())
            self.met |= set(names[labelled].tolist())
        return probes

    def _scrub_hits(self, path: Path, is_listed: bool) -> None:
        living = self._living

        def hits() -> Iterator[tuple[Table, Array]]:
            for table in read_table(path, HIT_COLUMNS):
                yield table, living.are_gone(table.gallery_id, table.columns.get("gallery_subject"))

        gone = Table.join(table.where(is_gone) for table, is_gone in hits())
        labels = living.gone_from([gone], "gallery_id", "gallery_subject")
        names = gone.columns.get("gallery_subject", gone.gallery_id)
        named = is_in(gone.gallery_id, self._erased.ids) | is_in(names, self._erased.names)
        if others := set(gone.gallery_id[~named].tolist()):
            is_own = is_listed or not all(is_gone.all() for _, is_gone in hits())
            if not is_own or len(others) > living.removed:
                raise self._foreign(path)
        probes = self._erased_probes(path, gone, self._with(labels))
        if not len(gone) and not probes:
            return
        write = table_writer(table_suffix(path))
        with Replacement(path).drafting() as drafts:
            kept = (t.where(~is_gone & ~is_in(t.probe_id, probes)) for t, is_gone in hits())
            write(drafts / path.name, kept)
            if (status := status_path(path)).exists():
                kept = (t.where(~is_in(t.id, probes)) for t in read_table(status, ["id"]))
                write(drafts / status.name, kept)

    # Folders

    def _scrub_beside(self, folder: RunFolder, erased: Erased) -> bool:
        """Clean all but the folder's own results, and say whether its pages or summary need it."""
        others = OtherFiles(erased, self._living)
        passed_over = {*folder.own_paths(), self._gallery.path.resolve()}
        self._faults += others.scrub(folder.path, passed_over)
        if waiting := Checkpoint.load(folder.next_state):
            self._scrub_checkpoint(waiting, erased)
        pages = (page.read_text("utf-8", "replace") for page in review_files(folder.path))
        shown = {label for page in pages for label in erased.redactor.found_in(page)}
        self.met |= others.met | set(filter(is_distinctive, shown))
        summary = folder.read_summary()
        return bool(shown) or summary is None or _redacted(summary, erased) != summary

    def _scrub_checkpoint(self, checkpoint: Checkpoint, erased: Erased) -> Setup:
        record, gallery = dict(checkpoint.record), self._gallery
        setup = Setup.restore(gallery, record, Settings())
        removed = setup.gallery.removed()
        record |= rule_record(rule_without(record, gallery, erased), gallery)
        if "earlier" in record and checkpoint.done >= record["since"]:
            earlier = record["earlier"]
            record["earlier"] = earlier | {"folder": erased.redactor.redact(earlier["folder"])}
        checkpoint.set_uncovered(np.union1d(checkpoint.uncovered, removed))
        checkpoint.set_record(record)

        def without_removed(_: range, hits: Hits) -> Hits | None:
            stale = touching(hits, removed)
            return hits[~stale] if stale.any() else None

        checkpoint.revise(without_removed)
        return setup

    def _scrub_run(self, folder: RunFolder) -> None:
        """The tables are derived again, so that clusters and decisions hold without the person."""
        checkpoint, summary = folder.checkpoint(self._gallery), folder.read_summary()
        assert checkpoint is not None
        gone = self._living.gone_from_run(folder.path)
        erased = self._with(gone)
        is_named = self._scrub_beside(folder, erased) or gone.labels
        setup = self._scrub_checkpoint(checkpoint, erased)
        if summary and summary["counts"]["templates"] == len(setup.gallery) and not is_named:
            return
        # A run that is unfinished, or lacks records that have come back, has no true tables.
        if summary is None or len(checkpoint.uncovered) > len(setup.gallery.removed()):
            with folder.replacing_results():
                log.warning(f"{folder.path} has no tables until it is finished with --resume.")
            return
        summary = {"time": "", "user": ""} | _redacted(summary, erased)
        parquet = (folder.path / "pairs.parquet").exists()
        leads = leads_of_run(setup, checkpoint.record)
        Deduplication(leads, checkpoint, summary, folder.path).write(folder, parquet)

    def _gone_by_labels(self, path: Path, tables: Mapping[str, Table], dry_run: bool) -> Erased:
        """For a night whose applicants have no numbers: a dry run, or one of release 0.2.0."""
        decisions, status = tables["decisions"], tables["status"]
        enrolled = (decisions.decision == "new") & (not dry_run)
        outside = set(decisions.subject[~enrolled].tolist())
        pairs = Table.join([tables["duplicates"], tables["doubtful"]])
        labels = [Table(id=pairs.id_a, subject=pairs.subject_a), status]
        labels = [table.where(~is_in(table.subject, outside)) for table in labels]
        gone = self._living.gone_from(labels, "id", "subject")
        if len(gone.names) > self._living.removed:
            raise self._foreign(path)
        return replace(gone, ids=gone.unnamed)

    def _with_ids(self, erased: Erased, status: Table) -> Erased:
        """With the ids that the erased applicants gave, some of which the gallery never kept."""
        own = status.where(is_in(status.subject, erased.names) | is_in(status.id, erased.ids))
        ids, names = set(own.id.tolist()), set(own.subject.tolist())
        self.met |= ids | names
        return erased | self._living.unused(Erased(ids, unnamed=ids & names))

    def _scrub_admission(self, folder: RunFolder, record: Mapping[str, Any]) -> None:
        """The tables record one night's decisions, and only lose rows. The pages are derived again
        from the register."""
        register, summary = self._register, folder.read_summary()
        if summary is None:  # it was killed, and repeating it writes everything
            self._scrub_beside(folder, self._erased)
            with folder.replacing_results() as drafts:
                Checkpoint(drafts.state, record).save()
            return
        tables = {
            name: Table.join(read_table(folder.path / f"{name}.csv", ADMISSION_COLUMNS[name]))
            for name in TABLES[command_of(record)]
        }
        first, dry_run = next(iter(tables)), summary.get("dry_run", False)
        decisions, kept = tables[first], dict(tables)
        if "token" in record and not dry_run:
            stored, applications = StoredLabels.load(folder, register)
            is_gone = stored.are_erased(register)
            gone = Erased(set(texts(stored.ids[is_gone])), set(texts(stored.names[is_gone])))
            if len(applications) == len(decisions):  # by number, since a namesake's row must stay
                goes = register.applications.state[applications] == State.ERASED
                goes &= is_in(decisions.subject, gone.names)
                kept[first], applications = decisions.where(~goes), applications[~goes]
        else:
            stored, is_gone = StoredLabels.of(register, np.empty(0, np.int64)), np.empty(0, bool)
            gone = self._gone_by_labels(folder.path, tables, dry_run)
            held = register.find_held("names", as_labels([] if dry_run else decisions.subject))
            applications = np.unique(register.application_of(held))
        erased = self._living.unused(self._with(gone))
        if "status" in tables:
            erased = self._with_ids(erased, tables["status"])
        is_gone |= is_in(as_text(stored.ids), erased.ids)
        is_gone |= is_in(as_text(stored.names), erased.names)
        kept = {name: erased.taken_from(table) for name, table in kept.items()}
        is_named = self._scrub_beside(folder, erased) or is_gone.any()
        if is_named or any(list(kept[name]) != list(tables[name]) for name in tables):
            standing = with_records(register, applications)
            casefile = casefile_of(register, judging_setup(register), standing)
            summary, given = _redacted(summary, erased), [stored[~is_gone]]
            write_admission(folder, casefile, applications, kept, summary, record, given)
