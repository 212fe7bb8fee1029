"""How far a job has come, so that it can be run again after a step has failed.

The note is kept in the gallery of the job's first step, and is deleted when the job has finished.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuiris.core.errors import GalleryError
from gpuiris.gallery import Gallery
from gpuiris.gallery.store import fingerprint

READ_FILES = ("labels", "table", "marks")  # the keywords that name a step's input files
CHANGING = ("enroll", "remove", "relabel")  # these fail, or do more, if they are repeated
RESUMING = ("dedup", "identify")
REWRITING = ("recluster", "export")


def _file_states(given: Any) -> list[tuple[str, int, int]]:
    """The size and time of each file, so that a step with new input is not taken for finished."""
    states = []
    for path in given if isinstance(given, list) else [given]:
        if isinstance(path, Path):
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                with suppress(FileNotFoundError):
                    states.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
    return states


@dataclass(frozen=True)
class JobStep:
    """A call of a verb. The first of its `arguments` is the gallery."""

    command: str
    arguments: list[Any]
    keywords: dict[str, Any]

    def key(self, key_before: str) -> str:
        """Names this step, its input, and all the steps before it."""
        inputs = [self.arguments[1:], *(self.keywords.get(name) for name in READ_FILES)]
        call = repr([self.command, self.arguments, sorted(self.keywords.items())])
        return fingerprint([key_before, call, [_file_states(given) for given in inputs]])


def _last_change(gallery: Path) -> tuple[str, str] | None:
    """The token and the command of the latest entry in the journal."""
    with suppress(GalleryError):
        for entry in Gallery(gallery).journal().entries[-1:]:
            return entry.token, entry.command
    return None


class JobProgress:
    def __init__(self, job: Path, steps: Sequence[JobStep]) -> None:
        self._job, self._steps = str(job.resolve()), steps
        self._keys: list[str] = []
        self._note: dict[str, Any] = {"finished": [], "started": None}
        with suppress(GalleryError):
            self._note = self._home().retained("job", self._job) or self._note

    def _home(self) -> Gallery:
        return Gallery(self._steps[0].arguments[0])

    def _save(self, note: dict[str, Any] | None) -> None:
        with suppress(GalleryError):  # the first step may not have created it yet
            self._home().retain("job", self._job, note)

    def _key(self, number: int) -> str:
        while len(self._keys) <= number:
            self._keys.append(self._steps[len(self._keys)].key("".join(self._keys[-1:])))
        return self._keys[number]

    def _interrupted(self, number: int) -> dict[str, Any] | None:
        started: dict[str, Any] | None = self._note["started"]
        return started if started and started["key"] == self._key(number) else None

    def is_finished(self, number: int) -> bool:
        step = self._steps[number]
        if self._key(number) in self._note["finished"]:
            return True
        # The job may have been killed between a change and the note of it.
        if step.command in CHANGING and (started := self._interrupted(number)):
            change = _last_change(step.arguments[0])
            if change and change[0] != started["change"] and change[1] == step.command:
                self.finish(number)
                return True
        return False

    def start(self, number: int) -> dict[str, Any]:
        """The step's keywords. One that was interrupted goes on with, or replaces, its output."""
        step, keywords = self._steps[number], dict(self._steps[number].keywords)
        output, interrupted = keywords.get("output"), self._interrupted(number)
        # What was there before the job began is not the job's to replace.
        owns_output = (
            interrupted["owns_output"] if interrupted else not (output and output.exists())
        )
        if interrupted and owns_output and step.command in RESUMING:
            keywords["resume"] = True
        if interrupted and owns_output and step.command in REWRITING:
            keywords["overwrite"] = True
        change = _last_change(step.arguments[0])
        started = {
            "key": self._key(number),
            "change": change[0] if change else None,
            "owns_output": owns_output,
        }
        self._note = {"finished": self._keys[:number], "started": started}
        self._save(self._note)
        return keywords

    def finish(self, number: int) -> None:
        self._note = {"finished": self._keys[: number + 1], "started": None}
        self._save(self._note if number + 1 < len(self._steps) else None)
