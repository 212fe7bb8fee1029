"""Finds the matching pairs within a gallery, and the subjects that they link."""

import secrets
import shutil
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import LOCK, PARTIAL, PathLike, locked, make_folder, write_json
from gpuiris.core.progress import log, track
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.formats.tables import Table, table_writer
from gpuiris.gallery import Gallery
from gpuiris.linkage.findings import Findings
from gpuiris.linkage.marks import read_marks
from gpuiris.linkage.review import Review
from gpuiris.linkage.subjects import EYE_RULES
from gpuiris.methods import METHODS
from gpuiris.search import recall
from gpuiris.search.checkpoint import RECORD, Checkpoint
from gpuiris.search.driver import advance_to_end, announce, summarise
from gpuiris.search.runners import running
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, Threshold, opened
from gpuiris.search.tasks import ranges_of_records

Rule: TypeAlias = dict[str, Any]
Given: TypeAlias = Mapping[str, Any]

DEFAULT_RULE: Rule = {"eyes": "either", "same_side": False, "marks": []}
TABLES = ("pairs", "duplicates", "clusters", "conflicts", "status")
SUMMARY = "summary.json"
REVIEW = "review.html"
STATE = "checkpoint"


class Deduplication:
    """A run's `summary`, and its tables, each read into memory when first asked for."""

    def __init__(self, findings: Findings, summary: dict[str, Any]) -> None:
        self._findings, self.summary = findings, summary

    def _table(self, name: str) -> Table:
        return Table.join(getattr(self._findings, name)())

    pairs = cached_property(lambda self: self._table("pairs"))
    duplicates = cached_property(lambda self: self._table("duplicates"))
    clusters = cached_property(lambda self: self._table("clusters"))
    conflicts = cached_property(lambda self: self._table("conflicts"))
    status = cached_property(lambda self: self._table("status"))

    def __repr__(self) -> str:
        return f"Deduplication({self.summary['counts']})"


def _results(folder: Path) -> list[Path]:
    """The summary comes first, as it is what marks a run complete."""
    tables = (folder / f"{name}{suffix}" for name in TABLES for suffix in (".csv", ".parquet"))
    return [folder / SUMMARY, folder / REVIEW, *tables]


def _withdraw(folder: Path) -> None:
    for path in [*_results(folder), *folder.glob(f".*{PARTIAL}")]:
        path.unlink(missing_ok=True)


@contextmanager
def _claimed(folder: Path | None, may_replace: bool) -> Iterator[None]:
    if folder is None:
        yield
        return
    refuse_inside_gallery(folder)
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file. Name a folder for the run.")
    if (folder / STATE / RECORD).exists():
        if not may_replace:
            raise OutputError(
                f"{folder} holds a run. Pass --resume to go on, or --overwrite to replace it."
            )
    elif taken := [path for path in _results(folder) if path.exists()]:
        raise OutputError(
            f"{taken[0]} exists and is not from a run of gpuiris. Choose another folder."
        )
    made = not folder.exists()
    make_folder(folder)
    try:
        with locked(folder):
            yield
    finally:
        if made and [path.name for path in folder.iterdir()] in ([], [LOCK]):
            shutil.rmtree(folder)


def _finished_run(folder: Path, output: Path | None) -> Checkpoint:
    earlier = Checkpoint.load(folder / STATE)
    if earlier is None or earlier.done < earlier.record["stamp"][0]:
        raise InputError(
            f"{folder} is not a finished run. Finish it with --resume, or name another."
        )
    if output is not None and output.resolve() == folder.resolve():
        raise OutputError(f"{folder} is the run to build on. Write the new one to another folder.")
    return earlier


def _inherit(gallery: Gallery, earlier: Checkpoint, given: Given, append: bool) -> Setup:
    """The earlier run's way of scoring, and its threshold unless a stricter one is given."""
    record, before = earlier.record, Threshold.restore(earlier.record["threshold"])
    kept = {name: record["settings"][name] for name in ("max_shift", "score")}
    if any(given.get(name, value) != value for name, value in kept.items()):
        raise InputError(f"The earlier run's pairs were scored with {kept}, which cannot change.")
    if given.get("method", record["settings"]["method"]) == record["settings"]["method"]:
        kept |= {name: record["settings"][name] for name in ("method", "recall", "options")}
    settings = Settings(**{**kept, **given})
    same_records = gallery.as_of(tuple(record["stamp"]))
    gallery = gallery if append else same_records
    asked = settings.threshold is not None or settings.fpir is not None
    method = None if append else METHODS[settings.method](**record["method"])
    setup = Setup.make(gallery, settings, None, None if asked else before, method)
    if setup.threshold.value > before.value:
        raise InputError(
            f"The earlier run kept only pairs up to {before.value}. A looser threshold, such as "
            f"{setup.threshold.value}, needs a full run."
        )
    return setup


def _start(
    gallery: Gallery,
    folder: Path | None,
    earlier: Checkpoint | None,
    append: bool,
    rule: Rule,
    given: Given,
) -> tuple[Setup, Checkpoint]:
    setup = (
        _inherit(gallery, earlier, given, append)
        if earlier
        else Setup.make(gallery, Settings(**given))
    )
    if earlier and "marks" in rule:  # a later mark overrules an earlier one
        rule["marks"] = earlier.record["rule"]["marks"] + rule["marks"]
    record: dict[str, Any] = setup.record() | {
        "token": secrets.token_hex(8),
        "since": 0,
        "rule": DEFAULT_RULE | rule,
    }
    if earlier and earlier.folder:
        origin = {"folder": str(earlier.folder.parent.absolute()), "token": earlier.record["token"]}
        record |= {"since": earlier.done, "earlier": origin, "rule": earlier.record["rule"] | rule}
    if record["rule"]["eyes"] == "both" and not any(
        s.labels().eyes.any() for s in gallery.segments()
    ):
        raise InputError("--eyes both needs records with their `eyes`, and the gallery has none.")
    checkpoint = Checkpoint(folder and folder / STATE, record)
    if folder:
        _withdraw(folder)
        Checkpoint.clear(folder / STATE)
    checkpoint.save()
    return setup, checkpoint


def _take_over(setup: Setup, checkpoint: Checkpoint, folder: Path | None) -> None:
    """Copy the earlier run's pairs, so that this run stands alone."""
    if checkpoint.done >= checkpoint.record["since"]:
        return
    origin = checkpoint.record["earlier"]
    earlier = _finished_run(Path(origin["folder"]), folder)
    if earlier.record["token"] != origin["token"]:
        raise InputError(
            f"{origin['folder']} has been replaced since this run began. Start afresh."
        )
    for stop, hits in earlier.parts():
        if stop > checkpoint.done:
            checkpoint.add(stop, hits[setup.goal.matches(hits)], {})


def _finish(
    setup: Setup, checkpoint: Checkpoint, folder: Path | None, rule: Rule, suffixes: list[str]
) -> Deduplication:
    _take_over(setup, checkpoint, folder)
    gallery = setup.gallery
    since = checkpoint.record["since"]
    summary = announce(setup, len(gallery) * (len(gallery) - 1) // 2)
    summary |= {"outgrown": setup.threshold.warn_if_outgrown(len(gallery)), "since": since, **rule}
    summary["marks"] = len(rule["marks"])
    batches = ranges_of_records(gallery, checkpoint.done)
    with running(setup) as runner:
        advance_to_end(
            setup, runner, checkpoint, batches, sum(batch.pairs(gallery) for batch in batches)
        )
        checkpoint.save()
        summary = summarise(setup, runner, checkpoint) | summary
        setup = setup.latest()
        findings = Findings(setup, checkpoint, **rule)
        if setup.settings.audit:
            rows = recall.audited_rows(
                setup.settings.audit, since if since < gallery.end else 0, gallery.end
            )
            truth = recall.true_matches(setup, runner, setup.gallery.templates(rows))
            ends = np.sort([rows[truth.probe], truth.gallery], axis=0)
            summary["audit"] = recall.audit(len(rows), ends[:, ends[0] < ends[1]], findings.hits())
    review = Review(setup, findings) if folder else None
    if folder:
        _withdraw(folder)
    with track("Writing", len(TABLES), "tables") as advance:
        for name in TABLES:
            pieces = getattr(findings, name)
            if folder:
                for suffix in suffixes:
                    table_writer(suffix)(folder / f"{name}{suffix}", pieces())
            elif name in ("clusters", "conflicts"):  # these fill in the remaining counts
                deque(pieces(), maxlen=0)
            advance(1)
    summary["counts"] = findings.counts
    if findings.counts["duplicates"] and (findings.labels.subjects == b"").all():
        log.warning(
            "No record has a subject, so two captures of one person count as duplicates too. "
            "To tell them apart, enrol with --labels."
        )
    if findings.counts["contradicted_marks"]:
        log.warning("Some subjects marked as different are still in one cluster, linked by others.")
    if folder and review:
        review.write(folder / REVIEW, summary, checkpoint.record["token"])
    return Deduplication(findings, summary)


def _run(
    gallery: Gallery,
    output: PathLike | None,
    earlier_run: PathLike | None,
    append: bool,
    resume: bool,
    overwrite: bool,
    parquet: bool,
    rule: Rule,
    given: Given,
) -> Deduplication:
    started, folder = time.perf_counter(), None if output is None else Path(output)
    rule = {name: value for name, value in rule.items() if value is not None}
    require_choice("eyes", rule.get("eyes", "either"), EYE_RULES)
    suffixes = [".csv", ".parquet"][: 1 + parquet]
    table_writer(suffixes[-1])
    with _claimed(folder, resume or overwrite):
        checkpoint = Checkpoint.load(folder / STATE) if folder and resume else None
        if checkpoint:
            setup = Setup.restore(gallery, checkpoint.record, given)
        else:
            earlier = None if earlier_run is None else _finished_run(Path(earlier_run), folder)
            setup, checkpoint = _start(gallery, folder, earlier, append, rule, given)
        result = _finish(setup, checkpoint, folder, checkpoint.record["rule"] | rule, suffixes)
        result.summary["seconds"] = time.perf_counter() - started
        if folder:
            write_json(folder / SUMMARY, result.summary)
    return result


def dedup(
    gallery: PathLike | Gallery,
    output: PathLike | None = None,
    *,
    since: PathLike | None = None,
    eyes: str | None = None,
    same_side: bool | None = None,
    resume: bool = False,
    overwrite: bool = False,
    parquet: bool = False,
    **settings: Any,
) -> Deduplication:
    """Compare every record with every other. `settings` are the fields of `Settings`.

    With `output`, the run keeps its checkpoint and writes its tables and page in that folder,
    the tables also as Parquet if `parquet`. With `since`,
    an earlier run's folder, only the records enrolled after it are searched, and the tables cover
    both. Two subjects are duplicates if `eyes` is "either" (the default) or "both" and those
    match; with `same_side`, a left eye that matches a right one does not count.
    """
    rule = {"eyes": eyes, "same_side": same_side}
    settings = {name: value for name, value in settings.items() if value is not None}
    return _run(opened(gallery), output, since, True, resume, overwrite, parquet, rule, settings)


def recluster(
    gallery: PathLike | Gallery,
    run: PathLike,
    output: PathLike | None = None,
    *,
    threshold: float | None = None,
    marks: PathLike | None = None,
    eyes: str | None = None,
    same_side: bool | None = None,
    overwrite: bool = False,
    parquet: bool = False,
) -> Deduplication:
    """A finished run's tables at a stricter threshold or by another rule, with no search.

    `marks` is the table that the review page saves. Runs that build on this one keep them.
    """
    target, rule = opened(gallery), dict[str, Any](eyes=eyes, same_side=same_side)
    rule["marks"] = None if marks is None else read_marks(Path(marks), target.labels())
    return _run(
        target, output, run, False, False, overwrite, parquet, rule, {"threshold": threshold}
    )
