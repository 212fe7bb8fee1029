"""How far a job has come, so that it can be run again after a failure or a kill.

The note of its progress is state of the job's first gallery that can be written, and is deleted
when the job has finished. Whether a step has made its change is told by the journal alone, where
the change and the step's identity are committed together.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpuiris.core.errors import GalleryError
from gpuiris.core.replacement import drafts_of
from gpuiris.formats.tables import status_path
from gpuiris.gallery import Gallery
from gpuiris.gallery.job_step import RunningStep, running_step
from gpuiris.gallery.manifest import MANIFEST
from gpuiris.gallery.staging import STAGING
from gpuiris.gallery.state_files import StateFiles, is_read_only
from gpuiris.gallery.store import fingerprint

KIND = "job"  # of state
READ_FILES = ("labels", "table", "marks")  # the keywords that name a step's input files
CHANGING = ("admit", "decide", "enroll", "relabel", "remove")
WRITES_AFTER_CHANGE = ("output", "scrub", "scrub_all")  # keywords that give a step more to do
RESUMING = ("dedup", "identify")


def _is_gallery(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and any(folder.glob("segment-*.h5"))


def _file_states(given: Any) -> list[tuple[str, int, int]]:
    """The size and time of each file, so that a step with new input is not taken for finished."""
    states = []
    for path in given if isinstance(given, list) else [given]:
        if isinstance(path, Path):
            # A search changes some files of a gallery, but none of its records.
            source = path / MANIFEST if _is_gallery(path) else path
            for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
                with suppress(FileNotFoundError, NotADirectoryError):
                    states.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return states


def _resolved(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_resolved, value))
    return value.resolve() if isinstance(value, Path) else value


@dataclass(frozen=True)
class JobStep:
    """A call of a verb. The first of its `arguments` is the gallery."""

    command: str
    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def gallery(self) -> Path:
        return Path(self.arguments[0])

    def with_full_paths(self) -> "JobStep":
        keywords = {name: _resolved(value) for name, value in self.keywords.items()}
        return JobStep(self.command, _resolved(self.arguments), keywords)

    def key(self, salt: str) -> str:
        """Names this call and its input."""
        inputs = [self.arguments[1:], *(self.keywords.get(name) for name in READ_FILES)]
        call = repr([self.command, self.arguments, sorted(self.keywords.items())])
        return fingerprint([salt, call, [_file_states(given) for given in inputs]])

    def output_key(self) -> str:
        return fingerprint(str(_resolved(self.keywords["output"])))


@dataclass
class _Note:
    """`token` tells this run of the job from those that have finished. `finished` says of each
    finished step whether it changed its gallery. `outputs` are those that the job has created, and
    so may replace. `started` is the unfinished step, if all that its output holds is its own."""

    token: str = field(default_factory=lambda: secrets.token_hex(16))
    finished: dict[str, bool] = field(default_factory=dict)
    started: str | None = None
    outputs: list[str] = field(default_factory=list)


class JobProgress:
    """Ask `is_finished` of each step in turn, and run the others within `running`."""

    def __init__(self, job: Path, variables: Mapping[str, str], steps: Sequence[JobStep]) -> None:
        self._job, self._steps = str(job.resolve()), steps
        self._key = [self._job, dict(variables)]
        self._galleries = list(dict.fromkeys(step.gallery for step in steps))
        self._identities: dict[int, str] = {}
        self._note = _Note()
        if stored := self._load(self._key):
            self._note = _Note(**stored)
        elif stored := self._load(self._job):
            self._take_over_format_2(stored)

    # The note

    def _load(self, key: Any) -> Any:
        notes = (StateFiles(gallery).read(KIND, key) for gallery in self._galleries)
        return next(filter(None, notes), None)

    def _take_over_format_2(self, stored: Mapping[str, Any]) -> None:
        """Its note knew a step by a key that covered all the steps before it."""
        key, started = "", stored["started"]
        for number, step in enumerate(self._steps):
            key = step.key(key)
            if key in stored["finished"]:
                self._note.finished[self._identity(number)] = False
            elif started and key == started["key"]:
                self._note.started = self._identity(number)
                if started["owns_output"] and "output" in step.keywords:
                    self._note.outputs.append(step.output_key())

    def _save(self, creating: Path | None = None) -> None:
        """Where every gallery is read-only, the job runs without a note."""
        for gallery in self._galleries:
            if _is_gallery(gallery) or (gallery == creating and (gallery / STAGING).is_dir()):
                try:
                    StateFiles(gallery).write(KIND, self._key, asdict(self._note))
                except OSError as error:
                    if not is_read_only(error):
                        raise
                else:
                    return

    def close(self) -> None:
        """The job has finished. If it is run again, it starts afresh."""
        for state in map(StateFiles, reversed(self._galleries)):
            try:
                state.sweep()
                state.delete(KIND, self._job)
                state.delete(KIND, self._key)
            except OSError as error:
                if not is_read_only(error):
                    raise

    # The steps

    def _identity(self, number: int) -> str:
        """It is fixed when the step's turn comes, since an earlier step may write its input."""
        if number not in self._identities:
            step = self._steps[number]
            salt = f"{self._note.token} {self._steps[:number].count(step)}"
            self._identities[number] = step.with_full_paths().key(salt)
        return self._identities[number]

    def is_committed(self, number: int) -> bool:
        """Whether the step has changed its gallery, and no step before it has done so since."""
        step = self._steps[number]
        if step.command not in CHANGING:
            return False
        try:
            entries = Gallery(step.gallery).journal().entries
        except GalleryError:  # the step will create the gallery, or say what is wrong with it
            return False
        so_far = set(map(self._identity, range(number + 1)))
        changes = [entry.step for entry in entries if entry.step in so_far]
        return changes[-1:] == [self._identity(number)]

    def is_finished(self, number: int) -> bool:
        step, finished = self._steps[number], self._note.finished
        identity, output = self._identity(number), step.keywords.get("output")
        if output and not output.exists():
            return False
        if identity in finished:
            # The gallery may have been restored from a backup that lacks the change.
            return not finished[identity] or self.is_committed(number)
        if any(map(step.keywords.get, WRITES_AFTER_CHANGE)) or not self.is_committed(number):
            return False
        finished[identity] = True
        return True

    @contextmanager
    def running(self, number: int) -> Iterator[dict[str, Any]]:
        """Yields the step's keywords. It goes on with an output that it has begun, and replaces
        one that the job has made from other input. What was there before the job is not its own."""
        step, note, identity = self._steps[number], self._note, self._identity(number)
        keywords, output = dict(step.keywords), step.keywords.get("output")
        if output and step.output_key() in note.outputs:
            # Two steps of one job must not replace each other's results unasked.
            if all(earlier.keywords.get("output") != output for earlier in self._steps[:number]):
                keywords["overwrite"] = True
                if step.command in RESUMING and note.started == identity:
                    keywords["resume"] = True
        elif output and not _is_begun(output):
            note.outputs.append(step.output_key())
        earlier = map(self._identity, range(number))
        note.finished = {each: note.finished[each] for each in earlier}
        if note.started != identity:
            note.started = None if output and _is_begun(output) else identity
        self._save()
        try:
            with running_step(RunningStep(identity, lambda: self._save(step.gallery))):
                yield keywords
        except Exception:
            if output and not _is_begun(output) and step.output_key() in note.outputs:
                note.outputs.remove(step.output_key())  # whatever comes there is someone else's
                with suppress(OSError):
                    self._save()
            raise
        note.finished[identity], note.started = self.is_committed(number), None
        self._save()


def _is_begun(output: Path) -> bool:
    """`identify` writes its checkpoint, drafts and statuses first, beside the hits."""
    output = output.resolve()
    beside = (Path(f"{output}.checkpoint"), drafts_of(output), status_path(output))
    return any(path.exists() for path in (output, *beside))
