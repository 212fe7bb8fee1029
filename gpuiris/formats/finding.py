"""From the paths that a user names to files, each with its format, its id and its mask."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpuiris.core.errors import InputError

ID_SOURCES = ("stem", "path")


@dataclass(frozen=True)
class Found:
    """`relative` starts at the folder that was named; `named` files were given one by one."""

    path: Path
    relative: Path
    named: bool
    stem: str = ""
    mask: Path | None = None

    def ending(self, endings: Iterable[str]) -> str | None:
        return next((end for end in endings if self.path.name.lower().endswith(end)), None)

    def without(self, ending: str) -> "Found":
        return replace(self, stem=self.path.name[: len(self.path.name) - len(ending)])

    def id(self, id_from: str) -> str:
        return self.stem if id_from == "stem" else (self.relative.parent / self.stem).as_posix()


def _walk(folder: Path) -> Iterator[Path]:
    """The files below `folder` in order, without hidden ones such as macOS's `._NAME`."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        fresh = Path(parent).resolve() not in seen
        seen.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if fresh and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if fresh and name[0] != ".")


def files_in(path: Path) -> list[Found]:
    if path.is_dir():
        return [Found(file, file.relative_to(path), named=False) for file in _walk(path)]
    if not path.is_file():
        raise InputError(f"{path} does not exist, or is not a plain file. Check the path.")
    return [Found(path, path, named=True)]


def with_masks(
    codes: Sequence[Found], others: Iterable[Found], endings: Sequence[str]
) -> list[Found]:
    """A mask lies beside its code, or is the only one of that name among `others`."""
    folders = {code.path.parent for code in codes if code.named and endings}
    beside = [Found(path, path, named=False) for folder in folders for path in folder.iterdir()]
    masks: dict[str, dict[Path, Path]] = defaultdict(dict)
    for file in (*others, *beside):
        if ending := file.ending(endings):
            masks[file.without(ending).stem].setdefault(file.path.parent, file.path)
    stems, paired = Counter(code.stem for code in codes), []
    for code in codes:
        by_folder = masks.get(code.stem, {})
        only = next(iter(by_folder.values())) if len(by_folder) == 1 == stems[code.stem] else None
        paired.append(replace(code, mask=by_folder.get(code.path.parent, only)))
    for code in paired if masks else ():
        if code.mask is None and (code.stem in masks or any(other.mask for other in paired)):
            raise InputError(
                f"{code.path} has no mask {code.stem}{endings[0]}, though other files "
                "have. Put it beside the file, or take the file out."
            )
    return paired
