"""Searches a gallery for each of a set of probes."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import PathLike, make_folder
from gpuiris.core.records import Labels, first_repeat, quoted
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.outputs import claim
from gpuiris.formats.tables import Table, table_writer
from gpuiris.gallery import Gallery
from gpuiris.linkage.status import FairChance, status_counts, statuses
from gpuiris.search import recall
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.driver import advance_to_end, announce, summarise
from gpuiris.search.runners import Runner, find_hits, running
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, opened
from gpuiris.search.tasks import ranges_of_probes

MAX_TOP = 1_000_000


@dataclass(frozen=True)
class Identification:
    """`hits` and `status` have the columns of the two CSV files."""

    status: Table
    summary: dict[str, Any]
    _plan: Setup
    _hits: Hits
    _gallery_ids: Array

    @cached_property
    def _ranks(self) -> Array:
        return self._hits.ranks()

    def _rows(self, rows: slice) -> Table:
        hits, goal = self._hits[rows], self._plan.goal
        return Table(
            probe_id=self.status.id[hits.probe],
            rank=self._ranks[rows],
            gallery_id=self._gallery_ids[rows],
            **hits.described(goal.scoring),
            match=goal.matches(hits),
        )

    @cached_property
    def hits(self) -> Table:
        return self._rows(slice(None))

    def __repr__(self) -> str:
        return f"Identification({self.summary['counts']})"


def _gather(intake: Intake) -> tuple[Templates, Array, str]:
    """All probes, checked before any is searched; their ids; and a digest of their bits.

    The bits go to unnamed files, so that memory does not grow with them.
    """
    assert intake.geometry is not None
    digest, ids, valid_bits = xxhash.xxh3_128(), [Labels.blank(0).ids], [np.empty(0, np.int32)]
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
        for _, records in intake.read(0):
            for file, bits in zip(
                files, (records.templates.codes, records.templates.masks), strict=True
            ):
                file.write(bits.data)
                file.flush()
                digest.update(bits.data)
            ids.append(records.labels.ids)
            valid_bits.append(records.templates.valid_bits)
        shape = (sum(map(len, ids)), intake.geometry.rows, intake.geometry.row_bytes)
        codes, masks = (
            np.asarray(np.memmap(file, np.uint8, "r", 0, shape))
            if shape[0]
            else np.empty(shape, np.uint8)
            for file in files
        )
    if (repeat := first_repeat(np.sort(np.concatenate(ids)))) is not None:
        raise InputError(
            f"The id {quoted(repeat)} stands more than once in the probes. Give each its own; "
            "files in different folders get theirs by --id-from path."
        )
    probes = Templates.counted(codes, masks, intake.geometry.columns, np.concatenate(valid_bits))
    return probes, np.concatenate(ids), digest.hexdigest()


def _still_enrolled(
    setup: Setup, runner: Runner, probes: Templates, hits: Hits
) -> tuple[Hits, Array]:
    """The hits and their gallery ids. Probes that hit a record since removed are searched again."""
    while True:
        setup = setup.latest()
        ids = setup.gallery.labels(hits.gallery).ids
        stale = np.unique(hits.probe[ids == b""])
        if not len(stale):
            return hits, ids
        fresh = find_hits(setup, probes[stale], runner).renumbered(probes=stale)
        hits = Hits.join([hits[~np.isin(hits.probe, stale)], fresh]).ranked(setup.goal.scoring)


def identify(
    gallery: PathLike | Gallery,
    *probes: Input,
    output: PathLike | None = None,
    top: int | None = None,
    overwrite: bool = False,
    resume: bool = False,
    format: str | None = None,
    id_from: str = "stem",
    encoder: str | None = None,
    skip_bad: bool = False,
    allow_mismatch: bool = False,
    **settings: Any,
) -> Identification:
    """Find each probe's matches; or, with `top`, its best candidates, matching or not.

    Probes are given as to `enroll`, and `settings` are the fields of `Settings`. With `output`,
    the tables are also written, as CSV or for a `.parquet` name as that, and a long run keeps a
    checkpoint beside them.
    """
    started, chosen, gallery = (
        time.perf_counter(),
        Settings.from_keywords(**settings),
        opened(gallery),
    )
    settings = {name: value for name, value in settings.items() if value is not None}
    if top is not None:
        require_number("top", top, 1, MAX_TOP, whole=True)
        top = int(top)
    folder = checkpoint = None
    if output is not None:
        path = Path(output)
        suffix = ".parquet" if path.suffix.lower() == ".parquet" else ".csv"
        write, status_path = table_writer(suffix), path.with_name(f"{path.stem}.status{suffix}")
        folder = path.with_name(f"{path.name}.checkpoint")
        checkpoint = Checkpoint.load(folder) if resume else None
        # The hits are written last, so a status file without them is an unfinished run's.
        claim(
            [path, status_path],
            suffix,
            overwrite or bool(checkpoint) or (resume and not path.exists()),
        )
        if folder.exists() and not (resume or overwrite):
            raise OutputError(f"{folder} holds an unfinished run. Pass --resume, or --overwrite.")
    reading = InputOptions(format, id_from, None, encoder, skip_bad, allow_mismatch)
    intake = Intake(probes, gallery, reading)
    templates, ids, digest = _gather(intake)
    if checkpoint:
        if (checkpoint.record["probes"], checkpoint.record["top"]) != (digest, top):
            raise InputError(
                f"{folder} is for other probes or another --top. Give the same, or --overwrite."
            )
        setup = Setup.restore(gallery, checkpoint.record, settings, top)
    else:
        setup = Setup.make(gallery, chosen, top)
        checkpoint = Checkpoint(folder, setup.record() | {"probes": digest, "top": top})
        if folder:
            make_folder(folder.parent)
            Checkpoint.clear(folder)

    summary = announce(setup, len(templates) * len(setup.gallery))
    with running(setup) as runner:
        pairs = (len(templates) - checkpoint.done) * setup.gallery.end
        advance_to_end(
            setup,
            runner,
            checkpoint,
            ranges_of_probes(setup.gallery, templates, top, checkpoint.done),
            pairs,
        )
        hits, gallery_ids = _still_enrolled(
            setup, runner, templates, Hits.join(list(checkpoint.hits()))
        )
        summary = summarise(setup, runner, checkpoint) | summary
        if setup.settings.audit:
            rows = recall.audited_rows(setup.settings.audit, 0, len(templates))
            truth = recall.true_matches(setup.latest(), runner, templates[rows])
            summary["audit"] = recall.audit(
                len(rows), np.array([rows[truth.probe], truth.gallery]), [hits]
            )
    matched = np.bincount(hits.probe[setup.goal.matches(hits)], minlength=len(templates)) > 0
    status = statuses(matched, FairChance(setup)(templates))
    counts = {"templates": len(setup.gallery), "probes": len(templates), "hits": len(hits)}
    summary |= {"top": top, "counts": counts | status_counts(status), "skipped": intake.skipped}
    result = Identification(Table(id=ids, status=status), summary, setup, hits, gallery_ids)
    if folder:
        # An earlier run's hits must never stand beside this run's statuses.
        path.unlink(missing_ok=True)
        write(status_path, [result.status])
        write(path, map(result._rows, chunks(max(len(hits), 1), 1 << 18)))
        Checkpoint.clear(folder)
    summary["seconds"] = time.perf_counter() - started
    return result
