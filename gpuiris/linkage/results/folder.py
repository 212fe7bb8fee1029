"""The folder that `dedup`, `recluster`, `admit` or `cases` writes."""

import json
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpuiris.core.errors import BusyError, DamagedFileError, InputError, OutputError
from gpuiris.core.files import LOCK, PARTIAL, locked, make_folder
from gpuiris.core.replacement import Replacement
from gpuiris.formats.outputs import refuse_inside_gallery
from gpuiris.gallery import Gallery
from gpuiris.gallery.result_list import ResultList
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
    """No file in it is ever replaced or deleted that a run of ours did not write.

    A run that is to replace another keeps its checkpoint in `next_state` until it has finished.
    `shown` is the folder's path for the pages.
    """

    def __init__(self, path: Path, shown: str | None = None) -> None:
        self.path, self.shown = path, shown or str(path.absolute())
        self.state = path / "checkpoint"
        self.next_state = self.state / "next"
        self.scratch = self.state / "scratch"
        self.summary = path / "summary.json"
        self._replacement = Replacement(self.summary)

    def finish_replacement(self) -> None:
        """For a reader, if a writer was killed while it moved its results into place."""
        if self._replacement.is_committed():
            with suppress(BusyError), locked(self.path):
                self._replacement.settle()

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

    def _results(self) -> list[Path]:
        return [
            self.summary,
            *review_files(self.path),
            *self._table_files(self.held_tables() or ()),
        ]

    def own_paths(self) -> list[Path]:
        return [*self._results(), self.state, self._replacement.drafts]

    @contextmanager
    def replacing_results(self, token: str | None = None) -> Iterator["RunFolder"]:
        """Yield an empty folder for the results of the run with this `token`. A checkpoint that is
        written there, or that the run has in `next_state`, comes in with them."""
        drafts, waiting = RunFolder(self._replacement.drafts), Checkpoint.load(self.next_state)
        moved = {}
        if waiting and waiting.record["token"] == token:
            moved = {self.state / path.name: path for path in Checkpoint.files(self.next_state)}

        def old() -> Iterator[Path]:
            yield from self._results()
            if moved or drafts.state.exists():
                yield from Checkpoint.files(self.state)

        with self._replacement.drafting(old(), moved):
            yield drafts
        self._clear_up()

    def _clear_up(self) -> None:
        """Finish or delete whatever a killed writer left."""
        self._replacement.settle()
        if not self.held_tables():
            return
        shutil.rmtree(self.scratch, ignore_errors=True)
        if not (self.next_state / RECORD).exists():
            Checkpoint.clear(self.next_state)
        for folder in (self.path, self.state, self.next_state):
            for draft in filter(Path.is_file, folder.glob(f".*{PARTIAL}")):
                draft.unlink()

    def fresh_state(self) -> Path:
        """The folder for the checkpoint of a run that starts now."""
        Checkpoint.clear(self.next_state)
        return self.next_state if self.held_tables() else self.state

    @contextmanager
    def claimed(self, tables: tuple[str, ...], may_replace: bool) -> Iterator[None]:
        """Be the only writer, for a run with these `tables`."""
        folder = self.path
        refuse_inside_gallery(folder)
        if folder.exists() and not folder.is_dir():
            raise OutputError(f"{folder} is a file. Name a folder for the run.")
        self.finish_replacement()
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
                self._clear_up()
                yield
        finally:
            if made and {path.name for path in folder.iterdir()} <= {LOCK}:
                shutil.rmtree(folder)

    @contextmanager
    def claimed_for_admission(
        self, gallery: Gallery, batch: str, overwrite: bool
    ) -> Iterator[Mapping[str, Any]]:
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
            ResultList(gallery.path).add(self.path)
            Checkpoint.clear(self.next_state)
            if not held:
                Checkpoint(self.state, record).save()
            try:
                yield record
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def read_summary(self) -> dict[str, Any] | None:
        self.finish_replacement()
        try:
            summary: dict[str, Any] = json.loads(self.summary.read_bytes())
        except FileNotFoundError:
            return None
        return summary

    def resumable(self, gallery: Gallery) -> Checkpoint | None:
        """The checkpoint of the run that was started last."""
        return Checkpoint.load(self.next_state) or self.checkpoint(gallery)

    def checkpoint(self, gallery: Gallery) -> Checkpoint | None:
        """The run's checkpoint, if it has one. An older format is brought up to date in memory."""
        self.finish_replacement()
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
