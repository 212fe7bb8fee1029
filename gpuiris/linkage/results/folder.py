"""The folder that `dedup`, `recluster`, `admit` or `cases` writes."""

import json
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuiris.core.errors import DamagedFileError, InputError, OutputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.gallery import Gallery
from gpuiris.gallery.stored_file import StoredFile
from gpuiris.linkage.results.earlier_runs import bring_up_to_date
from gpuiris.linkage.review.writer import review_files
from gpuiris.search.checkpoint import FORMAT, RECORD, START_AFRESH, Checkpoint

FORMAT_1_TABLES = ("pairs", "duplicates", "clusters", "conflicts", "status")
DEDUP_TABLES = (*FORMAT_1_TABLES, "doubtful", "subjects")
ADMIT_TABLES = ("decisions", "duplicates", "doubtful", "status")
TABLES = {"dedup": DEDUP_TABLES, "admit": ADMIT_TABLES, "cases": ("cases",)}
CASES = "cases"  # in place of the digest of a batch


def command_of(record: Mapping[str, Any]) -> str:
    """The verb that wrote a checkpoint's record."""
    if "admission" not in record:
        return "dedup"
    return "cases" if record["admission"] == CASES else "admit"


class RunFolder:
    """No file in it is ever replaced or deleted that a run of ours did not write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / "checkpoint"
        self.scratch = self.state / "scratch"
        self.summary = path / "summary.json"

    def held_tables(self) -> tuple[str, ...] | None:
        """The names of the tables of the run that the folder holds; None if it holds no run."""
        if not (self.state / RECORD).exists():
            return None
        with suppress(DamagedFileError):
            note = StoredFile(self.state / RECORD, START_AFRESH).note
            return FORMAT_1_TABLES if note["format"] == 1 else TABLES[command_of(note["record"])]
        return DEDUP_TABLES

    def _table_files(self, tables: Iterable[str]) -> list[Path]:
        return [self.path / f"{name}{end}" for name in tables for end in (".csv", ".parquet")]

    def withdraw_results(self) -> None:
        """The summary goes first, as it is what shows a run to be complete."""
        tables = self._table_files(self.held_tables() or ())
        drafts = self.path.glob(f".*{PARTIAL}")
        for path in [self.summary, *review_files(self.path), *tables, *drafts]:
            path.unlink(missing_ok=True)

    @contextmanager
    def claimed(self, tables: tuple[str, ...], may_replace: bool) -> Iterator[None]:
        """Be the only writer, for a run with these `tables`."""
        folder = self.path
        refuse_inside_gallery(folder)
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. Name a folder for the run.")
        held = self.held_tables()
        if held and not may_replace:
            raise OutputError(
                f"{folder} holds a run. Pass --resume to go on, or --overwrite to replace it."
            )
        needed = self._table_files(name for name in tables if name not in (held or ()))
        if not held:
            needed += [self.summary, *review_files(folder)]
        for taken in filter(Path.exists, needed):
            raise OutputError(
                f"{taken} exists and is not from a run of gpuiris. Move it, or choose another "
                "folder."
            )
        made = not folder.exists()
        make_folder(folder)
        try:
            with locked(folder):
                yield
        finally:
            if made and {path.name for path in folder.iterdir()} <= {LOCK}:
                shutil.rmtree(folder)

    @contextmanager
    def claimed_for_admission(self, batch: str, overwrite: bool) -> Iterator[Mapping[str, Any]]:
        """As `claimed`, for the batch with this digest, which may always use its folder again.
        Yields the checkpoint's record."""
        record = {"admission": batch, "token": secrets.token_hex(8)}
        with self.claimed(TABLES[command_of(record)], may_replace=True):
            held = Checkpoint.load(self.state)
            if held and held.record.get("admission") == batch:
                record |= held.record
            elif held and not overwrite:
                raise OutputError(
                    f"{self.path} holds the results of other input. Choose another folder, or "
                    "pass --overwrite."
                )
            elif held and "admission" in held.record:
                # The batch may only have grown, so reviewers keep their unsaved marks.
                record["token"] = held.record.get("token", record["token"])
            shutil.rmtree(self.scratch, ignore_errors=True)
            if not held or held.record != record:
                self.withdraw_results()
                Checkpoint.clear(self.state)
                Checkpoint(self.state, record).save()
            try:
                yield record
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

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
            command = command_of(checkpoint.record)
            raise InputError(f"{self.path} holds the results of `{command}`, not of `dedup`.")
        if checkpoint and checkpoint.format < FORMAT:
            bring_up_to_date(checkpoint, gallery, self.path, self.read_summary())
        return checkpoint

    def finished_checkpoint(self, gallery: Gallery) -> Checkpoint:
        checkpoint = self.checkpoint(gallery)
        if checkpoint is None or checkpoint.done < checkpoint.record["stamp"][0]:
            raise InputError(
                f"{self.path} is not a finished run. Finish it with --resume, or name another."
            )
        return checkpoint
