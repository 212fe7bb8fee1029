"""A de-duplication from start to end: its checkpoint, the search, and the results."""

import secrets
import time
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import write_json
from gpuiris.core.progress import log, track
from gpuiris.core.provenance import Provenance
from gpuiris.formats.tables import Table, table_writer
from gpuiris.gallery import Gallery
from gpuiris.linkage.findings import Findings
from gpuiris.linkage.marks import carried_forward
from gpuiris.linkage.review import Review
from gpuiris.linkage.rule import DEFAULT_RULE, Rule
from gpuiris.linkage.run_folder import TABLES, RunFolder
from gpuiris.search import recall
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.coverage import reconcile_pairs, touching
from gpuiris.search.driver import advance_to_end, announce, summarise
from gpuiris.search.runners import Runner, running
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, changed_on_resume
from gpuiris.search.tasks import ranges_of_records


class Deduplication:
    """A run's `summary`, and its tables, each read into memory when first asked for."""

    def __init__(self, findings: Findings, summary: dict[str, Any]) -> None:
        self._findings, self.summary = findings, summary

    @cached_property
    def pairs(self) -> Table:
        return Table.join(self._findings.pairs())

    @cached_property
    def duplicates(self) -> Table:
        return Table.join(self._findings.duplicates())

    @cached_property
    def clusters(self) -> Table:
        return Table.join(self._findings.clusters())

    @cached_property
    def conflicts(self) -> Table:
        return Table.join(self._findings.conflicts())

    @cached_property
    def status(self) -> Table:
        return Table.join(self._findings.status())

    def __repr__(self) -> str:
        return f"Deduplication({self.summary['counts']})"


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
        table_writer(self._suffixes[-1])
        with output.claimed(self.resume or self.overwrite) if output else nullcontext():
            checkpoint = output.checkpoint(self.gallery) if output and self.resume else None
            setup, checkpoint = self._resumed(checkpoint) if checkpoint else self._started()
            self._take_over(setup, checkpoint)
            findings, summary = self._search(setup, checkpoint)
            if output:
                self._write(output, findings, summary, checkpoint.record["token"])
            summary["seconds"] = time.perf_counter() - started
            if output:
                write_json(output.summary, summary)
        _warn_about(findings)
        return Deduplication(findings, summary)

    @property
    def _suffixes(self) -> list[str]:
        return [".csv", ".parquet"] if self.parquet else [".csv"]

    def _resumed(self, checkpoint: Checkpoint) -> tuple[Setup, Checkpoint]:
        record = checkpoint.record
        for name, given in (("eyes", self.rule.eyes), ("same_side", self.rule.same_side)):
            if given not in (None, record["rule"][name]):
                raise changed_on_resume(name, record["rule"][name], given)
        if self.earlier:
            origin = record.get("earlier", {"folder": None, "token": None})
            named = Checkpoint.load(self.earlier.state)  # it may have been deleted since
            if not origin["token"] or (named and named.record["token"] != origin["token"]):
                raise changed_on_resume("since", origin["folder"], str(self.earlier.path))
        setup = Setup.restore(self.gallery, record, self.settings)
        rule = Rule.from_json(record["rule"])
        rule = replace(rule, marks=carried_forward(rule.marks, self.gallery))
        checkpoint.set_record({**record, "rule": rule.to_json()})
        return setup, checkpoint

    def _started(self) -> tuple[Setup, Checkpoint]:
        record: dict[str, Any] = {"token": secrets.token_hex(8), "since": 0}
        uncovered = np.empty(0, np.int64)
        if self.earlier is None:
            setup, rule = Setup.make(self.gallery, self.settings), self.rule.after(DEFAULT_RULE)
        else:
            earlier = self._finished(self.earlier)
            setup = Setup.continuing(self.gallery, earlier.record, self.settings, self.searching)
            rule = self.rule.after(Rule.from_json(earlier.record["rule"]))
            rule = replace(rule, marks=carried_forward(rule.marks, self.gallery))
            origin = {"folder": str(self.earlier.path.absolute()), "token": earlier.record["token"]}
            misses = recall.inherited_misses(setup, earlier.record, self.earlier.read_summary())
            record |= {"since": earlier.done, "earlier": origin, "inherited_misses": misses}
            uncovered = earlier.uncovered
        if rule.eyes == "both" and not any(s.labels().eyes.any() for s in self.gallery.segments()):
            raise InputError(
                "--eyes both needs records with their `eyes`, and the gallery has none."
            )
        record |= setup.record() | {"rule": rule.to_json()}
        checkpoint = Checkpoint(self.output.state if self.output else None, record)
        checkpoint.set_uncovered(uncovered)
        if self.output:
            self.output.withdraw_results()
            Checkpoint.clear(self.output.state)
        checkpoint.save()
        return setup, checkpoint

    def _finished(self, earlier: RunFolder) -> Checkpoint:
        checkpoint = earlier.finished_checkpoint(self.gallery)
        if self.output and self.output.path.resolve() == earlier.path.resolve():
            raise OutputError(
                f"{earlier.path} is the run to build on. Write the new one to another folder."
            )
        return checkpoint

    def _take_over(self, setup: Setup, checkpoint: Checkpoint) -> None:
        """Copy the earlier run's pairs that still stand, so that this run stands alone."""
        if checkpoint.done >= checkpoint.record["since"]:
            return
        origin = checkpoint.record["earlier"]
        earlier = self._finished(self.earlier or RunFolder(Path(origin["folder"])))
        if earlier.record["token"] != origin["token"]:
            raise InputError(
                f"{origin['folder']} has been replaced since this run began. Start afresh."
            )
        removed = setup.gallery.removed()
        uncovered = np.concatenate([checkpoint.uncovered, earlier.uncovered, removed])
        checkpoint.set_uncovered(np.unique(uncovered))
        for stop, hits in earlier.parts():
            if stop > checkpoint.done:
                checkpoint.add(stop, hits[setup.goal.matches(hits) & ~touching(hits, removed)], {})

    def _search(self, setup: Setup, checkpoint: Checkpoint) -> tuple[Findings, dict[str, Any]]:
        rule, size = Rule.from_json(checkpoint.record["rule"]), len(setup.gallery)
        threshold = announce(setup, size * (size - 1) // 2)
        outgrown = setup.threshold.warn_if_outgrown(size)
        with running(setup) as runner:
            batches = ranges_of_records(setup.gallery, checkpoint.done)
            advance_to_end(setup, runner, checkpoint, batches)
            checkpoint.save()
            setup = setup.latest()
            reconcile_pairs(setup, runner, checkpoint)
            summary = summarise(setup, runner, checkpoint, self.provenance) | threshold
            if setup.settings.audit:
                summary["audit"] = _audit(setup, runner, checkpoint)
        findings = Findings(setup, checkpoint.hits, rule, self.output.path if self.output else None)
        summary |= {
            "outgrown": outgrown,
            "since": checkpoint.record["since"],
            "eyes": rule.eyes,
            "same_side": rule.same_side,
            "marks": len(findings.verdicts.by_pair),
            "counts": findings.counts,
        }
        return findings, summary

    def _write(
        self, output: RunFolder, findings: Findings, summary: dict[str, Any], token: str
    ) -> None:
        output.withdraw_results()
        with track("Writing", len(TABLES), "tables") as advance:
            for name in TABLES:
                for suffix in self._suffixes:
                    table_writer(suffix)(output.path / f"{name}{suffix}", getattr(findings, name)())
                advance(1)
        Review(findings.setup, findings).write(output.review, summary, token)


def _audit(setup: Setup, runner: Runner, checkpoint: Checkpoint) -> dict[str, Any]:
    """Search exhaustively for a sample of the records that this run searched for."""
    since, end = checkpoint.record["since"], setup.gallery.end
    numbers = recall.audited_rows(setup.settings.audit, since if since < end else 0, end)
    truth = recall.true_matches(setup, runner, setup.gallery.templates(numbers))
    ends = np.sort([numbers[truth.probe], truth.gallery], axis=0)
    return recall.audit(len(numbers), ends[:, ends[0] < ends[1]], checkpoint.hits())


def _warn_about(findings: Findings) -> None:
    if findings.counts["duplicates"] and not findings.subjects.any_named:
        log.warning(
            "No record has a subject, so two captures of one person count as duplicates too. "
            "To tell them apart, enrol with --labels."
        )
    if findings.counts["contradicted_marks"]:
        log.warning("Some subjects marked as different are still in one cluster, linked by others.")
