"""From the inputs that a user gives to sources of records."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.formats.arrays import LABELS, role_of
from gpuiris.formats.blame import blamed
from gpuiris.formats.containers import open_npy
from gpuiris.formats.mask_files import looks_like_mask, possible_masks, unread_mask, with_masks
from gpuiris.formats.memory import named_arrays
from gpuiris.formats.paths import ID_SOURCES, InputFile, files_in, id_source, is_gallery
from gpuiris.formats.recognition import (
    NATIVE,
    NPY_MASK_ENDINGS,
    OPENERS,
    PassedOver,
    Recognised,
    holds_codes,
    recognise,
)
from gpuiris.formats.sources import (
    WRONG_TYPE,
    ArraySource,
    GallerySource,
    Source,
    open_iris_source,
    tool_source,
)
from gpuiris.formats.tools import FORMATS, open_iris
from gpuiris.formats.tools.base import Format
from gpuiris.gallery import Gallery

# A path; a gallery; a mapping of our arrays; bare codes; or open-iris's templates, one or a list.
Input: TypeAlias = PathLike | Any
FORMAT_NAMES = (NATIVE, *FORMATS)
KNOWN_NAMES = (
    "Templates are named *.npz, *.npy, *.h5, *.mat, *.json, *.jsonl, or *_code.png, .bmp or .txt. "
    "Images of irises need `encode` first"
)


def _is_npy(file: InputFile) -> bool:
    return file.path.suffix.lower() == ".npy"


def _memory_source(given: Any, id_from: str) -> Source:
    if isinstance(given, Gallery):
        return GallerySource(given)
    if open_iris.is_template(given):
        return open_iris_source([given], id_from)
    if isinstance(given, list | tuple) and (not given or open_iris.is_template(given[0])):
        return open_iris_source(given, id_from)
    with blamed("the arrays", WRONG_TYPE):
        arrays = named_arrays(given)
    return ArraySource("the arrays", None, lambda: nullcontext(arrays))


class Inputs:
    """Finds every source and reads its header.

    The files of one tool count as one source, which stands where the first of them does.
    `ignored` lists the files that look like templates and are not read, each with the cause.
    """

    def __init__(self, inputs: Sequence[Input], format: str | None, id_from: str) -> None:
        require_choice("format", format or NATIVE, FORMAT_NAMES)
        require_choice("id_from", id_from, ID_SOURCES)
        self.ignored: list[tuple[str, str]] = []
        self._format, self._id_from = format, id_from
        self._files: list[InputFile] = []
        self._codes: list[InputFile] = []
        self._used_masks: set[Path] = set()
        self._files_of_tool: dict[Format, list[InputFile]] = {}
        self._npy_codes: list[InputFile] = []
        self._without_masks: list[InputFile] = []  # files of named arrays
        # A source is made only when all files are known, as its masks may be in a later input.
        self._makers: list[Callable[[], Source]] = []
        mask_inputs = []
        for given in inputs:
            if not isinstance(given, str | os.PathLike):
                self._makers.append(partial(_memory_source, given, id_from))
            elif is_gallery(Path(given)):
                self._makers.append(partial(GallerySource, Gallery(given)))
            elif not self._add_path(Path(given)):
                mask_inputs.append(given)
        if mask_inputs and not self._makers:
            raise InputError(f"{mask_inputs[0]} holds masks, but no codes. Give the codes too.")
        self._id_from = id_source(self._codes, id_from)
        npy_codes = self._with_masks(self._npy_codes, NPY_MASK_ENDINGS)
        self._npy_masks = {code.path: code.mask for code in npy_codes}
        self.sources = [make() for make in self._makers]
        self._refuse_unread_masks(self._without_masks, "Save it in that file, as 'masks'")
        self._list_unused_masks()

    def _add_path(self, path: Path) -> bool:
        """False if it holds only masks or other by-products. An empty folder adds nothing."""
        files = files_in(path)
        self._files += files
        recognised, ignored = [], []
        for file in files:
            verdict = recognise(file, self._format)
            if not isinstance(verdict, PassedOver):
                recognised.append(verdict)
            elif verdict.cause:
                ignored.append((str(file.path), verdict.cause))
        if not all(_is_npy(found.file) for found in recognised):
            # Beside other templates, a bare array is more likely scores or an image.
            cause = "the folder holds templates of another format. Name this file to read it"
            ignored += [
                (str(found.file.path), cause) for found in recognised if _is_npy(found.file)
            ]
            recognised = [found for found in recognised if not _is_npy(found.file)]
        is_by_product = path.is_file() or any(map(looks_like_mask, files))
        if files and not recognised and not is_by_product:
            hint = "{} is not read: {}".format(*ignored[0]) if ignored else KNOWN_NAMES
            raise InputError(f"{path} holds no template of a known format. {hint}.")
        self.ignored += ignored
        for found in recognised:
            self._add_file(found)
        return bool(recognised or not files)

    def _add_file(self, found: Recognised) -> None:
        self._codes.append(found.file)
        if found.tool is not None:
            if found.tool not in self._files_of_tool:
                self._makers.append(partial(self._tool_source, found.tool))
            self._files_of_tool.setdefault(found.tool, []).append(found.file)
        elif _is_npy(found.file):
            self._npy_codes.append(found.file)
            self._makers.append(partial(self._npy_source, found.file))
        else:
            self._makers.append(partial(self._array_source, found.file))

    def _refuse_unread_masks(self, codes: Sequence[InputFile], advice: str) -> None:
        code_paths = {code.path for code in self._codes}
        for code, mask in possible_masks(codes, self._files):
            if mask not in code_paths and not holds_codes(InputFile(mask)):
                raise unread_mask(code, mask, advice.format(stem=code.stem))

    def _with_masks(self, codes: Sequence[InputFile], endings: Sequence[str]) -> list[InputFile]:
        if not (codes and endings):
            return list(codes)
        paired = with_masks(codes, self._files, endings)
        if paired[0].mask is None:
            self._refuse_unread_masks(paired, f"Save it beside the code as {{stem}}{endings[0]}")
        self._used_masks.update(code.mask for code in paired if code.mask)
        stems, code_paths = {code.stem for code in codes}, {code.path for code in codes}
        for file in self._files:
            ending = None if file.path in code_paths else file.ending(endings)
            is_eye_mask = "_seg_" in file.path.name  # HDBIF's mask of the whole eye image
            if ending and file.without(ending).stem not in stems and not is_eye_mask:
                self.ignored.append((str(file.path), "it is a mask, and its code is missing"))
        return paired

    def _list_unused_masks(self) -> None:
        """Arrays and named files that were taken for masks by their names may hold codes."""
        known = {code.path for code in self._codes} | {Path(path) for path, _ in self.ignored}
        doubtful = [
            file.path
            for file in self._files
            if (file.named or file.ending([".npy", *OPENERS]))
            and file.path not in known
            and file.path not in self._used_masks
            and looks_like_mask(file)
        ]
        used = {path.resolve() for path in self._used_masks} if doubtful else set()
        cause = "its name is that of a mask, and no code uses it"
        self.ignored += [(str(path), cause) for path in doubtful if path.resolve() not in used]

    def _tool_source(self, tool: Format) -> Source:
        files = self._with_masks(self._files_of_tool[tool], tool.mask_endings)
        total = 0
        for file in files:
            with blamed(file.path):
                count = tool.count(file.path)
            if not count:
                self.ignored.append((str(file.path), "it is empty"))
            total += count
        return tool_source(tool, files, total, self._id_from)

    def _array_source(self, file: InputFile) -> Source:
        opened = partial(OPENERS[file.path.suffix.lower()], file.path, role_of)
        source = ArraySource(str(file.path), file.id(self._id_from), opened)
        if not source.has_masks:
            self._without_masks.append(file)
        return source

    def _npy_source(self, file: InputFile) -> Source:
        """Beside `NAME_codes.npy` or `codes.npy`, each other array may have a file of its own."""
        paths = {"codes": file.path}
        if mask := self._npy_masks[file.path]:
            paths["masks"] = mask
        if file.path.name.endswith("codes.npy"):
            prefix = file.path.name.removesuffix("codes.npy")
            for name in (*LABELS, "columns", "encoder"):
                if (path := file.path.with_name(f"{prefix}{name}.npy")).is_file():
                    paths[name] = path
        return ArraySource(str(file.path), file.id(self._id_from), partial(open_npy, paths))
