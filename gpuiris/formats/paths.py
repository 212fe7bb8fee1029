"""From the paths that a user names to the files in them."""

import fnmatch
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gpuiris.core.errors import InputError

ID_SOURCES = ("stem", "path")
WHOLE_PATH = "whole path"
SEGMENT_NAME = f"segment-{'[0-9a-f]' * 32}.h5"


@dataclass(frozen=True)
class InputFile:
    """A file. `root` is the folder that the user named, or None if they named the file itself.

    `stem` is its name without the format's ending, and `mask` the file that holds its mask.
    """

    path: Path
    root: Path | None = None
    stem: str = ""
    mask: Path | None = None

    @property
    def named(self) -> bool:
        return self.root is None

    def ending(self, endings: Iterable[str]) -> str | None:
        """The first of `endings` that the name has, in any case."""
        name = self.path.name.lower()
        return next((ending for ending in endings if name.endswith(ending)), None)

    def without(self, ending: str) -> "InputFile":
        return replace(self, stem=self.path.name[: len(self.path.name) - len(ending)])

    def id(self, id_from: str) -> str:
        """By "stem", by "path" below the folder that was named, or by `WHOLE_PATH`."""
        stem = self.stem or self.path.stem
        if id_from == "stem":
            return stem
        if self.root is None or id_from == WHOLE_PATH:
            return (self.path.parent / stem).as_posix()
        return (self.path.parent.relative_to(self.root) / stem).as_posix()


def is_gallery(folder: Path) -> bool:
    """By its segments, so that one whose manifest is lost is reported as that."""
    return any(folder.glob(SEGMENT_NAME))


def _raise(error: OSError) -> None:
    raise InputError(
        f"{error.filename} cannot be listed ({error.strerror}). Check its permissions."
    )


def _walk(folder: Path) -> Iterator[Path]:
    """The files below `folder` in order, without hidden ones such as macOS's `._NAME`.

    A gallery inside it is given as its folder.
    """
    visited = set()  # links can lead to a folder twice, or in a circle
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        resolved = Path(parent).resolve()
        if resolved in visited:
            folders.clear()
            continue
        if fnmatch.filter(names, SEGMENT_NAME):
            folders.clear()
            yield Path(parent)
            continue
        visited.add(resolved)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def files_in(path: Path) -> list[InputFile]:
    if path.is_dir():
        return [InputFile(file, root=path) for file in _walk(path)]
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a plain file. Check the path.")
    return [InputFile(path)]


def id_source(files: Iterable[InputFile], id_from: str) -> str:
    """`id_from`, or `WHOLE_PATH` where paths below the named folders would repeat."""
    root_of_id: dict[str, Path | None] = {}
    for file in files if id_from == "path" else ():
        if root_of_id.setdefault(file.id(id_from), file.root) != file.root:
            return WHOLE_PATH
    return id_from
