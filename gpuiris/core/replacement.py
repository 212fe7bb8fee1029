"""Replaces several files together, so that a kill or a full disk leaves the old or the new.

The new files are drafted in a hidden folder. Writing the plan there commits them. The old files
are then deleted and the new ones moved into place, which any later command can finish.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gpuiris.core.files import PARTIAL, make_folder, sync, write_json


def drafts_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


class Replacement:
    """For the files beside and below `last`, whose presence shows that they are complete."""

    def __init__(self, last: Path) -> None:
        self._folder, self._last = last.parent, last
        self.drafts = drafts_of(last)
        self._plan = self.drafts / ".plan"

    def is_committed(self) -> bool:
        return self._plan.exists()

    @contextmanager
    def drafting(self, old: Iterable[Path] = (), moved: Mapping[Path, Path] = {}) -> Iterator[Path]:
        """Yield a folder to fill. Its files take the place of the `old` ones, and so does each file
        in `moved`, under the path that it has there. `old` is read when the folder is full."""
        self.settle()
        make_folder(self.drafts)
        try:
            yield self.drafts
            drafted = filter(Path.is_file, self.drafts.rglob("*"))
            sources = {self._folder / path.relative_to(self.drafts): path for path in drafted}
            sources |= moved
            order = sorted(sources, key=lambda target: (target == self._last, target))
            gone = sorted(set(old) - set(sources), key=lambda path: path != self._last)
            moves = [[self._name(sources[target]), self._name(target)] for target in order]
            write_json(self._plan, {"gone": list(map(self._name, gone)), "moves": moves})
        finally:
            self.settle()

    def _name(self, path: Path) -> str:
        return os.path.relpath(path, self._folder)

    def settle(self) -> None:
        """Finish a replacement that was committed, or discard the drafts of one that was not."""
        if self.is_committed():
            plan, folder = json.loads(self._plan.read_bytes()), self._folder
            moves = [(folder / source, folder / target) for source, target in plan["moves"]]
            waiting = {target: source for source, target in moves if source.exists()}
            gone = [folder / name for name in plan["gone"]]
            # All the old files go first, so that none ever stands beside a new one.
            for path in [*reversed(waiting), *gone]:
                path.unlink(missing_ok=True)
            for target, source in waiting.items():
                make_folder(target.parent)
                source.replace(target)
            for parent in {folder, *(target.parent for _, target in moves)}:
                sync(parent)
            self._plan.unlink()
        if self.drafts.exists():
            shutil.rmtree(self.drafts)
