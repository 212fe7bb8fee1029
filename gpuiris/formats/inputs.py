"""Reads the inputs that a user names as chunks of records."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Geometry, Templates
from gpuiris.formats.arrays import ArraySource
from gpuiris.formats.blame import blamed
from gpuiris.formats.containers import open_h5, open_npz
from gpuiris.formats.finding import ID_SOURCES, Found, files_in, with_masks
from gpuiris.formats.tools import FORMATS, open_iris
from gpuiris.formats.tools.base import Format, Template
from gpuiris.formats.values import read_labels

# A path; a mapping of our arrays; bare codes; or open-iris's templates, one or a list.
Input: TypeAlias = PathLike | Any

OPENERS = {".npz": open_npz, ".h5": open_h5, ".hdf5": open_h5}
NATIVE = "gpuiris"


class Source(Protocol):
    """Templates of one geometry and encoder. `count` is only a guide to progress."""

    name: str
    geometry: Geometry
    encoder: str | None
    count: int

    def chunks(self, first_number: int) -> Iterator[Records]:
        """Templates in memory without ids are numbered from `first_number`."""


class _Arrays:
    """Our own format. `stem` starts the ids of records that have none."""

    def __init__(
        self, name: str, stem: str | None, opened: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.name, self._stem, self._opened = name, stem, opened
        with blamed(name), opened() as arrays:
            header = ArraySource(arrays)
        self.geometry, self.encoder, self.count = header.geometry, header.encoder, header.count

    def chunks(self, first_number: int) -> Iterator[Records]:
        with blamed(self.name), self._opened() as arrays:
            source, first, stem = ArraySource(arrays), 0, self._stem
            for records in source:
                if not records.labels.ids[0]:
                    rows = range(first, first + len(records))
                    if stem is None:
                        ids = [str(first_number + row) for row in rows]
                    else:
                        ids = [stem if source.single else f"{stem}:{row}" for row in rows]
                    labels = replace(records.labels, ids=read_labels("ids", ids, first))
                    records = replace(records, labels=labels)
                first += len(records)
                yield records


class _Singles:
    """Templates that come one at a time, each with the name of its file."""

    def __init__(
        self, name: str, count: int, items: Callable[[], Iterator[tuple[str, Template]]]
    ) -> None:
        self.name, self.count, self._items = name, count, items
        self._first, template = next(items(), (name, None))
        if template is None:
            raise InputError(f"{name} holds no template.")
        with blamed(self._first):
            self.geometry, self.encoder = Geometry(*template.code.shape), template.encoder

    def _checked(self, number: int, origin: str, template: Template) -> tuple[Any, ...]:
        code, shape = template.code, (self.geometry.rows, self.geometry.columns)
        mask = np.ones_like(code) if template.mask is None else template.mask
        where = origin if template.line is None else f"{origin}, record {template.line}"
        if (code.shape, template.encoder) != (shape, self.encoder):
            raise InputError(
                f"{where} is {code.shape} from {template.encoder}, but {self._first} is {shape} "
                f"from {self.encoder}. Each encoder needs its own gallery."
            )
        if mask.shape != shape:
            raise InputError(f"{where} has a code of {shape}, but a mask of {mask.shape}.")
        with blamed(where):
            if not (name := read_labels("id", [number if template.id is None else template.id])[0]):
                raise InputError("its id is empty.")
        return code, mask, name

    def chunks(self, first_number: int) -> Iterator[Records]:
        items = (
            self._checked(number, *item) for number, item in enumerate(self._items(), first_number)
        )
        while chunk := list(islice(items, 4 * self.geometry.chunk_rows)):
            codes, masks, ids = map(np.array, zip(*chunk, strict=True))
            yield Records(Templates.pack(codes, masks), replace(Labels.blank(len(ids)), ids=ids))


def _from_files(kind: Format, files: list[Found], id_from: str) -> Source:
    def items() -> Iterator[tuple[str, Template]]:
        for file in files:
            with blamed(file.path):
                for template in kind.read(file.path, file.mask):
                    name = file.id(id_from) + ("" if template.line is None else f":{template.line}")
                    yield (
                        str(file.path),
                        replace(template, id=name if template.id is None else template.id),
                    )

    count = 0
    for file in files:
        with blamed(file.path):
            count += kind.count(file.path)
    more = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
    return _Singles(f"{files[0].path}{more}", count, items)


def _from_memory(given: Any) -> Source:
    listed = given if isinstance(given, list | tuple) else [given]
    if not (len(listed) and open_iris.is_template(listed[0])):
        with blamed("the arrays"):
            arrays = given if isinstance(given, Mapping) else {"codes": np.asarray(given)}
        return _Arrays("the arrays", None, lambda: nullcontext(arrays))

    def items() -> Iterator[tuple[str, Template]]:
        for number, item in enumerate(listed):
            with blamed(f"template {number}"):
                yield f"template {number}", open_iris.convert(item)

    return _Singles("the templates", len(listed), items)


def _classified(file: Found, forced: str | None) -> tuple[Format | str, Found] | None:
    """The file's format, and the file with its stem; None for a mask or a stray file."""
    kinds = (
        list(FORMATS.values()) if forced is None else [FORMATS[forced]] if forced != NATIVE else []
    )
    for kind in kinds:
        if file.ending(kind.mask_endings):
            return None
        # With the format given, an extension alone is enough, and a named file needs not even that.
        loose = [f".{end.rpartition('.')[2]}" for end in kind.endings] + [
            file.path.suffix.lower()
        ] * file.named
        if (ending := file.ending([*kind.endings, *(loose if forced else ())])) is not None:
            if ending.endswith(("json", "jsonl")) and not (
                forced or file.named or open_iris.holds_templates(file.path)
            ):
                log.warning(f"Passing over {file.path}, which has no '{open_iris.KEY}'.")
                return None
            return kind, file.without(ending)
    if forced in (None, NATIVE) and (ending := file.ending(OPENERS)):
        return NATIVE, file.without(ending)
    if file.named:
        raise InputError(
            f"{file.path} is not of a known format. Pass --format: {', '.join([NATIVE, *FORMATS])}."
        )
    return None


def find_sources(
    inputs: Sequence[Input], format: str | None = None, id_from: str = "stem"
) -> list[Source]:
    """Files of one tool count as one source, which stands where the first of them does."""
    require_choice("format", format or NATIVE, [NATIVE, *FORMATS])
    require_choice("id_from", id_from, ID_SOURCES)
    files = {
        index: files_in(Path(given))
        for index, given in enumerate(inputs)
        if isinstance(given, str | os.PathLike)
    }
    makers: list[Callable[[], Source]] = []
    groups: dict[Format, list[Found]] = {}
    used: set[int] = set()

    def from_group(kind: Format) -> Source:
        return _from_files(
            kind, with_masks(groups[kind], chain(*files.values()), kind.mask_endings), id_from
        )

    for index, given in enumerate(inputs):
        if index not in files:
            makers.append(partial(_from_memory, given))
        for kind, file in filter(
            None, (_classified(file, format) for file in files.get(index, ()))
        ):
            used.add(index)
            if isinstance(kind, str):
                opened = partial(OPENERS[file.path.suffix.lower()], file.path)
                makers.append(partial(_Arrays, str(file.path), file.id(id_from), opened))
                continue
            if kind not in groups:
                makers.append(partial(from_group, kind))
            groups.setdefault(kind, []).append(file)
    masks = [ending for kind in groups for ending in kind.mask_endings]
    for index, found in files.items():
        if index not in used and not any(file.ending(masks) for file in found):
            raise InputError(f"{inputs[index]} holds no template of a known format. Pass --format.")
    return [make() for make in makers]
