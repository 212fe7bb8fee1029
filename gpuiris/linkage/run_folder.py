"""The folder that `dedup`, `recluster` or `admit` writes."""

import csv
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.core.records import texts
from gpuiris.core.templates import Array
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.gallery import Gallery
from gpuiris.linkage.marks import from_format_1
from gpuiris.linkage.review.writer import review_files
from gpuiris.search.checkpoint import COVERAGE, RECORD, Checkpoint

FORMAT_1_TABLES = ("pairs", "duplicates", "clusters", "conflicts", "status")
TABLES = (*FORMAT_1_TABLES, "doubtful", "subjects", "decisions")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / "checkpoint"
        self.scratch = self.state / "scratch"
        self.summary = path / "summary.json"

    def _results(self) -> list[Path]:
        """The summary comes first, as it is what shows a run to be complete."""
        tables = [self.path / f"{name}{end}" for name in TABLES for end in (".csv", ".parquet")]
        return [self.summary, *review_files(self.path), *tables]

    def withdraw_results(self) -> None:
        for path in [*self._results(), *self.path.glob(f".*{PARTIAL}")]:
            path.unlink(missing_ok=True)

    @contextmanager
    def claimed(self, may_replace: bool) -> Iterator[None]:
        """Be the only writer. No file is ever replaced that a run of ours did not write."""
        folder = self.path
        refuse_inside_gallery(folder)
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. Name a folder for the run.")
        if (self.state / RECORD).exists():
            if not may_replace:
                raise OutputError(
                    f"{folder} holds a run. Pass --resume to go on, or --overwrite to replace it."
                )
            self._refuse_newer_names()
        elif taken := [path for path in self._results() if path.exists()]:
            raise OutputError(
                f"{taken[0]} exists and is not from a run of gpuiris. Choose another folder."
            )
        made = not folder.exists()
        make_folder(folder)
        try:
            with locked(folder):
                yield
        finally:
            if made and {path.name for path in folder.iterdir()} <= {LOCK}:
                shutil.rmtree(folder)

    def _refuse_newer_names(self) -> None:
        """A run of format 1 had fewer tables, so a file with a newer table's name is the user's."""
        if not (self.state / COVERAGE).exists():
            for path in self._results():
                if path.stem in set(TABLES) - set(FORMAT_1_TABLES) and path.exists():
                    raise OutputError(
                        f"{path} is not from the run, which needs that name. Move it."
                    )

    def read_summary(self) -> dict[str, Any] | None:
        try:
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
        except FileNotFoundError:
            return None
        return summary

    def checkpoint(self, gallery: Gallery) -> Checkpoint | None:
        """The run's checkpoint, if it has one. An older format is brought up to date in memory."""
        checkpoint = Checkpoint.load(self.state)
        if checkpoint and "admission" in checkpoint.record:
            raise InputError(f"{self.path} holds the results of `admit`, not a run of `dedup`.")
        if checkpoint and checkpoint.format == 1:
            record = checkpoint.record
            covered = gallery.as_of(tuple(record["stamp"]))
            marks = [mark.to_json() for mark in from_format_1(record["rule"]["marks"], gallery)]
            rule = record["rule"] | {"marks": marks}
            checkpoint.record = {**record, "rule": rule, "generation": gallery.manifest.generation}
            checkpoint.uncovered = np.union1d(checkpoint.uncovered, self._unlisted(covered))
        return checkpoint

    def finished_checkpoint(self, gallery: Gallery) -> Checkpoint:
        checkpoint = self.checkpoint(gallery)
        if checkpoint is None or checkpoint.done < checkpoint.record["stamp"][0]:
            raise InputError(
                f"{self.path} is not a finished run. Finish it with --resume, or name another."
            )
        return checkpoint

    def _unlisted(self, gallery: Gallery) -> Array:
        """The records that are missing from `status.csv`. Format 1 has no other note of them."""
        path, summary = self.path / "status.csv", self.read_summary()
        if not path.exists() or (summary and summary["counts"]["templates"] == gallery.end):
            return gallery.removed()
        with path.open(encoding="utf-8-sig", newline="") as stream:
            listed = {row[0].lstrip("'") for row in csv.reader(stream) if row}
        ids = texts(gallery.labels().ids)
        return np.flatnonzero([not name or name.lstrip("'") not in listed for name in ids])
