"""`identify`: searches a gallery for each of a set of probes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import PathLike, make_folder
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import Labels
from gpuiris.core.replacement import Replacement
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.outputs import claim
from gpuiris.formats.tables import Table, status_path, table_suffix, table_writer
from gpuiris.gallery import Gallery
from gpuiris.gallery.result_list import ResultList
from gpuiris.linkage.evidence.doubts import DOUBTS
from gpuiris.linkage.evidence.probes import (
    add_matches,
    doubts_of_hits,
    faults_of,
    status_table,
    unsearched_flags,
)
from gpuiris.linkage.evidence.status import Seen, status_counts
from gpuiris.methods.base import Goal
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.crowds import looks_for_crowds
from gpuiris.search.driver import search_for_probes
from gpuiris.search.inversion import refuse_inverted
from gpuiris.search.probes import Probes
from gpuiris.search.quality import Quality
from gpuiris.search.runners import running
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, opened
from gpuiris.search.threshold import Threshold

MAX_TOP = 1_000_000
WRITTEN_ROWS = 1 << 18  # at a time


@dataclass(frozen=True)
class Identification:
    """`hits` and `status` have the columns of the two CSV files."""

    status: Table
    summary: dict[str, Any]
    _goal: Goal
    _hits: Hits
    _gallery_labels: Labels
    _doubts: Array

    @cached_property
    def _ranks(self) -> Array:
        return self._hits.ranks()

    def _rows(self, rows: slice) -> Table:
        hits, labels = self._hits[rows], self._gallery_labels[rows]
        return Table(
            probe_id=self.status.id[hits.probe],
            rank=self._ranks[rows],
            gallery_id=labels.ids,
            **hits.described(self._goal.scoring),
            match=self._goal.matches(hits),
            gallery_subject=labels.names,
            doubt=DOUBTS[self._doubts[rows]],
        )

    @cached_property
    def hits(self) -> Table:
        return self._rows(slice(None))

    def __repr__(self) -> str:
        return f"Identification({self.summary['counts']})"


class _ResultFiles:
    """The two tables, and the folder in which a long run keeps its checkpoint."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        suffix = table_suffix(path)
        self._write_table = table_writer(suffix)
        self._hits, self._status = path, status_path(path)
        self.state = path.with_name(f"{path.name}.checkpoint")
        if self.state.exists() and not (resume or overwrite):
            raise OutputError(
                f"{self.state} holds an unfinished run. Pass --resume, or --overwrite."
            )
        self.checkpoint = Checkpoint.load(self.state) if resume else None
        self._replacement = Replacement(path)
        # The hits come last, so a status file without them is an unfinished run's.
        unfinished = self.checkpoint is not None or (resume and not path.exists())
        if self._replacement.is_committed():
            unfinished = resume
            self._replacement.settle()
        claim([self._hits, self._status], suffix, overwrite or unfinished)

    def write(self, gallery: Gallery, result: Identification) -> None:
        ResultList(gallery.path).add(self._hits)
        with self._replacement.drafting() as drafts:
            self._write_table(drafts / self._status.name, [result.status])
            pieces = chunks(max(len(result._hits), 1), WRITTEN_ROWS)
            self._write_table(drafts / self._hits.name, map(result._rows, pieces))
        Checkpoint.clear(self.state)


def _start_or_resume(
    gallery: Gallery,
    probes: Probes,
    settings: Settings,
    top: int | None,
    files: _ResultFiles | None,
) -> tuple[Setup, Checkpoint]:
    if files and files.checkpoint:
        record = files.checkpoint.record
        if (record["probes"], record["top"]) != (probes.digest, top):
            raise InputError(
                f"{files.state} is for other probes or another --top. "
                "Give the same, or --overwrite."
            )
        return Setup.restore(gallery, record, settings, top), files.checkpoint
    # Crowds are told from chance by the calibration, so a large search always has one.
    is_large = looks_for_crowds(gallery, len(probes) * len(gallery))
    threshold = None if is_large else Threshold.given(gallery, settings)
    setup = Setup.make(gallery, settings, top, threshold)
    if files:
        make_folder(files.state.parent)
        Checkpoint.clear(files.state)
    record = setup.record() | {"probes": probes.digest, "top": top}
    return setup, Checkpoint(files.state if files else None, record)


def _search(
    setup: Setup, probes: Probes, intake: Intake, checkpoint: Checkpoint, provenance: Provenance
) -> Identification:
    with running(setup) as runner:
        found = search_for_probes(setup, runner, probes.templates, checkpoint, provenance)
        setup, hits = found.setup, found.hits
        if intake.sign_is_unknown:
            refuse_inverted(setup, runner, probes.templates, hits)
        quality = Quality.of(probes.templates, setup.gallery, setup.goal)
        doubts = doubts_of_hits(setup, runner, probes, quality, hits)
    gallery_labels, matching = setup.gallery.labels(hits.gallery), setup.goal.matches(hits)
    subjects = probes.labels.subjects[hits.probe]
    same_subject = (subjects != b"") & (subjects == gallery_labels.subjects)
    seen = unsearched_flags(setup, probes.templates, quality)
    seen[found.set_aside] |= np.uint8(Seen.SET_ASIDE)
    add_matches(seen, hits.probe[matching], same_subject[matching], doubts[matching])
    status = status_table(probes.labels, seen, faults_of(intake, probes.labels))
    counts = {
        "templates": len(setup.gallery),
        "probes": len(probes),
        "hits": len(hits),
        "doubted_hits": int(np.count_nonzero(doubts)),
        **status_counts(status.status),
        "unmasked": intake.unmasked,
    }
    summary = found.summary | {
        "top": setup.goal.top,
        "counts": counts,
        "skipped": intake.skipped,
        "ignored": intake.ignored,
    }
    return Identification(status, summary, setup.goal, hits, gallery_labels, doubts)


@verb
def identify(
    gallery: PathLike | Gallery,
    *probes: Input,
    output: PathLike | None = None,
    top: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    format: str | None = None,
    id_from: str = "stem",
    labels: PathLike | None = None,
    encoder: str | None = None,
    skip_bad: bool = False,
    allow_mismatch: bool = False,
    method: str | None = None,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
    recall: float | None = None,
    options: Mapping[str, float] | None = None,
    audit: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Identification:
    """Find each probe's matches; or, with `top`, its best candidates, matching or not.

    Probes are given as to `enroll`. With `output`, the tables are also written, as CSV or, for a
    `.parquet` name, as Parquet; and a long run keeps a checkpoint beside them.

    The keywords from `method` on are the fields of `Settings`. One that is left out comes from
    the run that is resumed, and else has its default.
    """
    started, provenance = time.perf_counter(), Provenance.of([*probes, labels])
    settings = Settings.from_keywords(
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=options,
        audit=audit,
        workers=workers,
        scheduler=scheduler,
    )
    if top is not None:
        require_number("top", top, 1, MAX_TOP, whole=True)
        top = int(top)
    snapshot = opened(gallery)
    files = None if output is None else _ResultFiles(Path(output), resume, overwrite)
    reading = InputOptions(format, id_from, labels, encoder, skip_bad, allow_mismatch)
    intake = Intake(probes, snapshot, reading)
    read = Probes.read(intake)
    setup, checkpoint = _start_or_resume(snapshot, read, settings, top, files)
    result = _search(setup, read, intake, checkpoint, provenance)
    if files:
        files.write(snapshot, result)
    result.summary["seconds"] = time.perf_counter() - started
    return result
