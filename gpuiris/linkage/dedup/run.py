"""A de-duplication from start to end: its checkpoint, the search, and the results."""

import secrets
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.progress import log
from gpuiris.core.provenance import Provenance
from gpuiris.formats.tables import table_writer
from gpuiris.gallery import Gallery
from gpuiris.gallery.marks import marks_without
from gpuiris.gallery.register import Register
from gpuiris.gallery.result_list import ResultList
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.linkage.dedup.run_leads import (
    checked_leads,
    described,
    first_record,
    follow_changed_subjects,
    leads_of_run,
)
from gpuiris.linkage.evidence.leads import Leads
from gpuiris.linkage.results.erased import Erased, LivingLabels
from gpuiris.linkage.results.folder import DEDUP_TABLES, RunFolder
from gpuiris.linkage.rule import DEFAULT_RULE, Rule, require_sides
from gpuiris.search import recall
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.coverage import reconcile_pairs, touching
from gpuiris.search.crowds import Crowds
from gpuiris.search.driver import advance_to_end, announce, summarise, with_decoys
from gpuiris.search.evasion import search_evasion
from gpuiris.search.presentations import Presenter
from gpuiris.search.runners import Runner, running
from gpuiris.search.settings import DEFAULT_FPIR, Settings
from gpuiris.search.setup import Setup, changed_on_resume
from gpuiris.search.tasks import ranges_of_records
from gpuiris.search.threshold import note_run_threshold

EVASION = ("mirror", "evasion_done")  # in the record of a run with --evasion
NAMED_MARKS = 10  # of the contradicted ones, in warnings


@dataclass(frozen=True, kw_only=True)
class Run:
    """A de-duplication to be made. Without `output`, its results stay in memory.

    It takes over the pairs of the run in `earlier`, if there is one. Unless `searching`, it
    covers only the records that the earlier run did.
    """

    gallery: Gallery
    settings: Settings
    rule: Rule
    provenance: Provenance
    output: RunFolder | None = None
    earlier: RunFolder | None = None
    searching: bool = True
    resume: bool = False
    overwrite: bool = False
    parquet: bool = False

    def execute(self) -> Deduplication:
        started, output = time.perf_counter(), self.output
        table_writer(".parquet" if self.parquet else ".csv")  # fails now if pyarrow is missing
        may_replace = self.resume or self.overwrite
        with output.claimed(DEDUP_TABLES, may_replace) if output else nullcontext():
            checkpoint = output.resumable(self.gallery) if output and self.resume else None
            setup, checkpoint = self._resumed(checkpoint) if checkpoint else self._started()
            if output:
                ResultList(self.gallery.path).add(output.path, setup.gallery.end)
            checkpoint.save()
            leads, summary = self._search(setup, checkpoint)
            setup = leads.setup
            result = Deduplication(leads, checkpoint, summary, output.path if output else None)
            result.summary["seconds"] = time.perf_counter() - started
            if output:
                result.write(output, self.parquet, started)
        if self.searching:
            note_run_threshold(setup.gallery, setup.goal.scoring, setup.threshold)
        _warn_about(result)
        return result

    def _resumed(self, checkpoint: Checkpoint) -> tuple[Setup, Checkpoint]:
        record = checkpoint.record
        for name in ("eyes", "same_side", "evasion"):
            if (given := getattr(self.rule, name)) not in (None, record["rule"][name]):
                raise changed_on_resume(name, record["rule"][name], given)
        if self.earlier:
            origin = record.get("earlier", {"folder": None, "token": None})
            named = Checkpoint.load(self.earlier.state)  # it may have been deleted since
            if not origin["token"] or (named and named.record["token"] != origin["token"]):
                raise changed_on_resume("since", origin["folder"], str(self.earlier.path))
        setup = Setup.restore(self.gallery, record, self.settings)
        assert self.output is not None
        rule = current_rule(record, self.gallery, self.output)
        checkpoint.set_record({**record, **rule_record(rule, self.gallery)})
        return setup, checkpoint

    def _started(self) -> tuple[Setup, Checkpoint]:
        record: dict[str, Any] = {"token": secrets.token_hex(8), "since": 0}
        uncovered = set_aside = np.empty(0, np.int64)
        earlier_record = None
        if self.earlier is None:
            setup, rule = Setup.make(self.gallery, self.settings), self.rule.after(DEFAULT_RULE)
        else:
            earlier = self._finished(self.earlier)
            setup = Setup.continuing(self.gallery, earlier.record, self.settings, self.searching)
            rule = self.rule.after(current_rule(earlier.record, self.gallery, self.earlier))
            origin = {"folder": str(self.earlier.path.absolute()), "token": earlier.record["token"]}
            misses = recall.inherited_misses(setup, earlier.record, self.earlier.read_summary())
            record |= {"since": earlier.done, "earlier": origin, "inherited_misses": misses}
            record |= {name: earlier.record[name] for name in EVASION if name in earlier.record}
            earlier_record = earlier.record
            uncovered, set_aside = earlier.uncovered, earlier.set_aside
        record["leads"] = first_record(setup, rule, earlier_record, self.searching)
        if rule.evasion and "mirror" not in record:
            presenter = Presenter.for_gallery(self.gallery, self.gallery.manifest.encoder)
            record |= {"mirror": presenter.mirror, "evasion_done": 0}
        if rule.eyes == "both":
            require_sides(self.gallery)
        record |= setup.record() | rule_record(rule, self.gallery)
        checkpoint = Checkpoint(self.output.fresh_state() if self.output else None, record)
        checkpoint.uncovered, checkpoint.set_aside = uncovered, set_aside
        return setup, checkpoint

    def _finished(self, earlier: RunFolder) -> Checkpoint:
        checkpoint = earlier.finished_checkpoint(self.gallery)
        if self.output and self.output.path.resolve() == earlier.path.resolve():
            raise OutputError(
                f"{earlier.path} is the run to build on. Write the new one to another folder."
            )
        return checkpoint

    def _take_over(self, leads: Leads, checkpoint: Checkpoint) -> None:
        """Copy the earlier run's pairs that still stand, so that this run stands alone."""
        if checkpoint.done >= checkpoint.record["since"]:
            return
        origin = checkpoint.record["earlier"]
        earlier = self._finished(self.earlier or RunFolder(Path(origin["folder"])))
        if earlier.record["token"] != origin["token"]:
            raise InputError(
                f"{origin['folder']} has been replaced since this run began. Start afresh."
            )
        removed = leads.setup.gallery.removed()
        uncovered = np.concatenate([checkpoint.uncovered, earlier.uncovered, removed])
        checkpoint.set_uncovered(np.unique(uncovered))
        for stop, hits in earlier.parts():
            if stop > checkpoint.done:
                checkpoint.add(stop, leads.kept(hits[~touching(hits, removed)]), {})

    def _search(self, setup: Setup, checkpoint: Checkpoint) -> tuple[Leads, dict[str, Any]]:
        """Finish the checkpoint. Returns the leads, with the setup as it stands at the end,
        and a summary."""
        gallery, since = setup.gallery, checkpoint.record["since"]
        pairs, new_records = len(gallery) * (len(gallery) - 1) // 2, range(since, gallery.end)
        with running(setup) as runner:
            if not checkpoint.done:
                members = Crowds(setup, len(new_records) * len(gallery)).enrolled_members(since)
                checkpoint.set_aside = np.union1d(checkpoint.set_aside, members)
                checkpoint.set_record(checkpoint.record)
            setup = with_decoys(setup, runner, checkpoint, new_records, gallery.templates, pairs)
            threshold = announce(setup, pairs)
            leads = checked_leads(setup, runner, checkpoint)
            self._take_over(leads, checkpoint)
            batches = ranges_of_records(gallery, checkpoint.done, checkpoint.set_aside)
            advance_to_end(leads.searching, runner, checkpoint, batches, leads.kept)
            checkpoint.save()
            if self.searching:
                follow_changed_subjects(leads, runner, checkpoint)
            if "evasion_done" in checkpoint.record:
                if len(np.setdiff1d(checkpoint.uncovered, gallery.removed())):
                    checkpoint.set_record({**checkpoint.record, "evasion_done": 0})
                reconcile_pairs(leads.searching.latest(), runner, checkpoint, leads.kept)
                search_evasion(setup.latest(), runner, checkpoint)
            setup = setup.latest()
            if setup.gallery.manifest != gallery.manifest:
                leads = leads_of_run(setup, checkpoint.record)
            reconcile_pairs(leads.searching, runner, checkpoint, leads.kept)
            summary = summarise(setup, runner, checkpoint, self.provenance) | threshold
            if setup.settings.audit:
                summary["audit"] = _audit(setup, runner, checkpoint)
        outgrown = self.searching and bool(since) and _warn_if_outgrown(setup)
        together = described(leads, checkpoint.record, pairs)
        return leads, summary | {"outgrown": outgrown, "since": since, "together": together}


def rule_without(record: Mapping[str, Any], gallery: Gallery, erased: Erased) -> Rule:
    """A run's rule, less the marks on people who have been erased, and less the `erased` labels."""
    rule = Rule.from_json(record["rule"])
    if not rule.marks:
        return rule
    journal = gallery.journal()
    gone, heirs = journal.erased_people(), journal.heirs()
    marks = marks_without(rule.marks, gone, heirs, erased.names, erased.redactor)
    return replace(rule, marks=tuple(marks))


def current_rule(record: Mapping[str, Any], gallery: Gallery, folder: RunFolder) -> Rule:
    """The rule that the run in `folder` hands on. If it has not been scrubbed, its notes may name
    someone who is erased. Where its tables cannot show all their names, the notes stay behind."""
    rule = rule_without(record, gallery, Erased())
    entries = gallery.journal().entries if any(mark.note for mark in rule.marks) else ()
    erasures = [e.removed for e in entries if e.erasure and e.generation > record["generation"]]
    if not erasures:
        return rule
    gone = LivingLabels(Register.latest(gallery)).gone_from_run(folder.path)
    in_run = all(removed and max(removed) < record["stamp"][0] for removed in erasures)
    # An erasure takes a record's former labels out of the journal.
    renamed = any(entry.counts.get("relabelled", 0) > len(entry.relabelled) for entry in entries)
    if in_run and not renamed and len(gone.ids) >= sum(map(len, erasures)):
        return rule_without(record, gallery, gone)
    log.warning(f"{folder.path} was not scrubbed, so its reviewers' notes are not handed on.")
    return replace(rule, marks=tuple(replace(mark, note="") for mark in rule.marks))


def rule_record(rule: Rule, gallery: Gallery) -> dict[str, Any]:
    return {"rule": rule.to_json(), "generation": gallery.manifest.generation}


def _warn_if_outgrown(setup: Setup) -> bool:
    """A derived threshold follows the gallery by itself. A given one is the user's to change."""
    threshold = setup.threshold
    derived = threshold.calibration.threshold(DEFAULT_FPIR / max(setup.gallery.population, 1))
    if threshold.fpir or not 0 < derived < threshold.value:
        return False
    log.warning(
        f"The gallery has outgrown the given threshold {threshold.value}: it now needs {derived}. "
        f"Pass --fpir {DEFAULT_FPIR} once, and the threshold will follow the gallery from then on."
    )
    return True


def _audit(setup: Setup, runner: Runner, checkpoint: Checkpoint) -> dict[str, Any]:
    """Search exhaustively for a sample of the records that this run searched for."""
    since, end = checkpoint.record["since"], setup.gallery.end
    numbers = recall.audited_rows(setup.settings.audit, since if since < end else 0, end)
    numbers = np.setdiff1d(numbers, checkpoint.set_aside)
    truth = recall.true_matches(setup, runner, setup.gallery.templates(numbers))
    ends = np.sort([numbers[truth.probe], truth.gallery], axis=0)
    searched = (ends[0] < ends[1]) & ~np.isin(ends[1], checkpoint.set_aside)
    return recall.audit(len(numbers), ends[:, searched], checkpoint.hits())


def _warn_about(result: Deduplication) -> None:
    summary = result.summary
    if summary["counts"]["duplicates"] and not result.any_named:
        log.warning(
            "No record has a subject, so two captures of one person count as duplicates too. "
            "To tell them apart, enrol with --labels."
        )
    if together := summary["counts"]["together"]:
        log.warning(
            f"{together:,} pairs of subjects match only with both eyes together. They are neither "
            "accused nor cleared: review them."
        )
    if doubtful := summary["counts"]["doubtful"] - together:
        log.warning(
            f"{doubtful:,} pairs of subjects match doubtfully, as records that share an artefact "
            "do. They are neither accused nor cleared: review them, or capture them again."
        )
    for a, b in summary["contradicted"][:NAMED_MARKS]:
        log.warning(
            f"{a!r} and {b!r} are marked different, but are still in one cluster by others."
        )
    if len(summary["contradicted"]) > NAMED_MARKS:
        log.warning("The summary lists all such pairs, under `contradicted`.")
