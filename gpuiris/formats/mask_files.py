"""Finds the mask of each code whose mask is a separate file, and notices masks left unread."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gpuiris.core.errors import InputError
from gpuiris.formats.paths import InputFile, files_in

# `dataProcessed` is where HDBIF puts its masks, beside its folder of templates.
_MASK_FOLDER = re.compile(
    r"(code|iris|polar)?[ _-]?masks?([ _-]polar)?|dataprocessed", re.IGNORECASE
)
_MASK_WORD = re.compile(r"(code|iris|noise|p)?masks?|mano|noise")
_CODE_WORD = re.compile(r"(iris)?codes?|iris|templates?|tmpl")
_DATA_EXTENSIONS = {
    *(".png", ".bmp", ".tif", ".tiff", ".jpg", ".jpeg", ".pgm", ".pbm"),
    *(".npy", ".npz", ".h5", ".hdf5", ".mat", ".txt", ".bin"),
}


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[ ._-]", name.lower()) if word]


def in_mask_folder(file: InputFile) -> bool:
    """Whether it lies in a folder of masks, at or below the folder that was named."""
    depth = 1 if file.root is None else len(file.path.parts) - len(file.root.parts)
    return any(map(_MASK_FOLDER.fullmatch, file.path.parts[-depth - 1 : -1]))


def looks_like_mask(file: InputFile) -> bool:
    return any(map(_MASK_WORD.fullmatch, _words(file.path.stem))) or in_mask_folder(file)


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except PermissionError:  # the user did not name this folder
        return []


def _files_near(codes: Iterable[InputFile]) -> Iterator[InputFile]:
    """The files beside the codes that were named one by one, and those in folders of masks."""
    searched: set[Path] = set()
    mask_folders: set[Path] = set()
    for root, named in dict.fromkeys((code.root or code.path.parent, code.named) for code in codes):
        if named:
            yield from (InputFile(path) for path in _listing(root))
        for folder in {root.resolve(), root.resolve().parent} - searched:
            searched.add(folder)
            for path in _listing(folder):
                if _MASK_FOLDER.fullmatch(path.name) and path.is_dir():
                    mask_folders.add(path)
    for folder in sorted(mask_folders):
        yield from files_in(folder)


class _MasksByName:
    """The files with one of the masks' endings, and the code that each belongs to."""

    def __init__(
        self, masks: Iterable[InputFile], codes: Sequence[InputFile], folders: "_Folders"
    ) -> None:
        self._folders = folders
        self._codes_of_stem = Counter(code.stem for code in codes)
        taken = {(code.stem, folders[code.path.parent]) for code in codes}
        self._beside: dict[tuple[str, tuple[str, ...]], Path] = {}
        self._elsewhere: dict[str, dict[tuple[str, ...], Path]] = defaultdict(dict)
        for mask in masks:
            folder = folders[mask.path.parent]
            if (mask.stem, folder) in taken:
                self._beside[mask.stem, folder] = mask.path
            else:
                key = tuple(part for part in folder if not _MASK_FOLDER.fullmatch(part))
                self._elsewhere[mask.stem][key] = mask.path

    def find(self, code: InputFile) -> Path | None:
        folder = self._folders[code.path.parent]
        if (code.stem, folder) in self._beside:
            return self._beside[code.stem, folder]
        elsewhere = self._elsewhere.get(code.stem, {})
        if len(elsewhere) == self._codes_of_stem[code.stem] == 1:
            return next(iter(elsewhere.values()))
        # Where names repeat, codes/7/a goes with masks/7/a, and 7/a with 7/masks/a.
        keys = (folder[:index] + folder[index + 1 :] for index in range(len(folder), 0, -1))
        return next((elsewhere[key] for key in keys if key in elsewhere), None)


class _Folders(dict[Path, tuple[str, ...]]):
    """The parts of each folder's real path, looked up once."""

    def __missing__(self, folder: Path) -> tuple[str, ...]:
        self[folder] = folder.resolve().parts
        return self[folder]


def _pair(
    codes: Sequence[InputFile], files: Iterable[InputFile], endings: Sequence[str]
) -> list[InputFile]:
    """Earlier endings are preferred. Last comes the code's bare name in a folder of masks."""
    extensions = [Path(f"name{ending}").suffix for ending in endings]
    code_paths = {code.path for code in codes}
    ranked: list[list[InputFile]] = [[] for _ in range(len(endings) + 1)]
    for file in files:
        if ending := file.ending(endings):
            ranked[endings.index(ending)].append(file.without(ending))
        elif file.path in code_paths or not in_mask_folder(file):
            continue
        elif ending := file.ending(extensions):
            ranked[-1].append(file.without(ending))
    paired, folders = list(codes), _Folders()
    for masks in filter(None, ranked):
        by_name = _MasksByName(masks, codes, folders)
        paired = [code if code.mask else replace(code, mask=by_name.find(code)) for code in paired]
    return paired


def with_masks(
    codes: Sequence[InputFile], inputs: Sequence[InputFile], endings: Sequence[str]
) -> list[InputFile]:
    """`codes` with their masks: all have one, or none has.

    A mask lies beside its code, elsewhere among the `inputs`, or in a folder of masks nearby.
    """
    if not endings:
        return list(codes)
    paired = _pair(codes, inputs, endings)
    if not all(code.mask for code in paired) or any(code.named for code in codes):
        paired = _pair(codes, [*inputs, *_files_near(codes)], endings)
    lacking = [code for code in paired if code.mask is None]
    if lacking and len(lacking) < len(paired):
        raise InputError(
            f"{lacking[0].path} has no mask {lacking[0].stem}{endings[0]}, though other files "
            "have. Put it beside the file, or take the file out."
        )
    return paired


def _code_names(mask: InputFile) -> Iterator[tuple[str, ...]]:
    """The words that the name of this mask's code may have, besides a word such as "code"."""
    words = [word for word in _words(mask.path.stem) if not _CODE_WORD.fullmatch(word)]
    yield tuple(word for word in words if not _MASK_WORD.fullmatch(word))
    for index, word in enumerate(words):
        if index and _MASK_WORD.fullmatch(word):
            yield tuple(words[:index])


def possible_masks(
    codes: Sequence[InputFile], inputs: Sequence[InputFile]
) -> Iterator[tuple[InputFile, Path]]:
    """For codes that have no mask: each with a file nearby whose name says that it is its mask."""
    if not codes:
        return
    by_name = {
        tuple(word for word in _words(code.stem) if not _CODE_WORD.fullmatch(word)): code
        for code in codes
    }
    for file in (*inputs, *_files_near(codes)):
        if file.path.suffix.lower() in _DATA_EXTENSIONS and looks_like_mask(file):
            for name in _code_names(file):
                if name in by_name and not by_name[name].path.samefile(file.path):
                    yield by_name[name], file.path


def unread_mask(code: InputFile, mask: Path, advice: str) -> InputError:
    return InputError(
        f"{mask} looks like the mask of {code.path}, but is not read. {advice}, with a set bit or "
        "white for valid. If it is no mask, move it away."
    )
