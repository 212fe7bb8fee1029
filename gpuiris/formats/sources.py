"""Sources of records: named arrays, other tools' templates, and galleries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Geometry, Templates, chunks
from gpuiris.formats.arrays import MAX_CHUNK_RECORDS, NamedArrays
from gpuiris.formats.blame import DAMAGED_FILE, blamed
from gpuiris.formats.paths import InputFile
from gpuiris.formats.tools import open_iris
from gpuiris.formats.tools.base import Format, ToolTemplate
from gpuiris.formats.values import read_labels, read_subjects
from gpuiris.gallery import Gallery

WRONG_TYPE = "Pass a path, a mapping of arrays, an array of codes, or open-iris's templates."


@dataclass(frozen=True)
class Chunk:
    """`failures` has the cause for each row that is a failed capture, whose mask is empty.

    `unmasked` counts the records that came with no mask, and were given one that is all valid.
    """

    records: Records
    unmasked: int = 0
    failures: Mapping[int, str] = field(default_factory=dict)


class Source(Protocol):
    """Templates of one geometry and encoder.

    `geometry` is None if it holds no template at all, and `count` is only a guide to progress.
    `is_bare_matrix` says that a 2-D array was taken for one template.
    """

    name: str
    geometry: Geometry | None
    encoder: str | None
    count: int
    is_bare_matrix: bool

    def chunks(self, first_number: int, geometry: Geometry) -> Iterator[Chunk]:
        """Templates in memory without ids are numbered from `first_number`."""


class ArraySource:
    """Our native format. `stem` starts the ids of records that have none; it is None in memory."""

    def __init__(
        self, name: str, stem: str | None, opened: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self.name, self._stem, self._opened = name, stem, opened
        self._advice = WRONG_TYPE if stem is None else DAMAGED_FILE
        with blamed(name, self._advice), opened() as given:
            arrays = NamedArrays(given)
        self.geometry: Geometry | None = arrays.geometry
        self.encoder, self.count, self.has_masks = arrays.encoder, arrays.count, arrays.has_masks
        self._single = arrays.single
        self.is_bare_matrix = arrays.single and arrays.encoder is None

    def _default_id(self, row: int, first_number: int) -> str:
        if self._stem is None:
            return str(first_number + row)
        return self._stem if self._single else f"{self._stem}:{row}"

    def chunks(self, first_number: int, geometry: Geometry) -> Iterator[Chunk]:
        with blamed(self.name, self._advice), self._opened() as given:
            first = 0
            for records in NamedArrays(given):
                if not records.labels.ids[0]:
                    rows = range(first, first + len(records))
                    ids = read_labels("ids", (self._default_id(r, first_number) for r in rows))
                    records = replace(records, labels=replace(records.labels, ids=ids))
                first += len(records)
                yield Chunk(records, unmasked=0 if self.has_masks else len(records))


class GallerySource:
    """A gallery's records that have not been removed, a segment at a time."""

    is_bare_matrix = False

    def __init__(self, gallery: Gallery) -> None:
        self._gallery = gallery
        self.name, self.count = str(gallery.path), len(gallery)
        self.geometry: Geometry | None = gallery.geometry
        self.encoder = gallery.manifest.encoder

    def chunks(self, first_number: int, geometry: Geometry) -> Iterator[Chunk]:
        for position in range(len(self._gallery.manifest.segments)):
            stored = self._gallery.records(position)
            live = np.flatnonzero(stored.labels.ids != b"")
            for rows in chunks(len(live), MAX_CHUNK_RECORDS):
                records = stored[live[rows]]
                labels = replace(records.labels, subjects=read_subjects(records.labels.subjects))
                unmasked = np.count_nonzero(records.templates.valid_bits == geometry.bits)
                yield Chunk(replace(records, labels=labels), int(unmasked))


@dataclass(frozen=True)
class _Item:
    """A template with its final labels, and a name for messages. An id of None means its number."""

    origin: str
    template: ToolTemplate
    id: object
    subject: str = ""


class TemplateSource:
    """Templates that come one at a time, from other tools' files or from open-iris's objects."""

    is_bare_matrix = False

    def __init__(self, name: str, count: int, items: Callable[[], Iterator[_Item]]) -> None:
        self.name, self.count, self._items = name, count, items
        self.geometry: Geometry | None = None
        self.encoder: str | None = None
        for item in items():
            if item.template.code is not None:
                self._first_origin, self.encoder = item.origin, item.template.encoder
                with blamed(item.origin):
                    self.geometry = Geometry(*item.template.code.shape)
                break

    def _check(self, item: _Item, shape: tuple[int, int]) -> None:
        code, mask, encoder = item.template.code, item.template.mask, item.template.encoder
        if code is not None and (code.shape, encoder) != (shape, self.encoder):
            raise InputError(
                f"{item.origin} is {code.shape} from {encoder}, but {self._first_origin} is "
                f"{shape} from {self.encoder}. Each encoder needs its own gallery."
            )
        if mask is not None and mask.shape != shape:
            raise InputError(f"{item.origin} has a code of {shape}, but a mask of {mask.shape}.")

    def _chunk(self, items: Sequence[_Item], first_number: int, geometry: Geometry) -> Chunk:
        shape = (geometry.rows, geometry.columns)
        codes, masks = np.zeros((2, len(items), *shape), bool)
        ids, failures, unmasked = [], {}, 0
        for row, item in enumerate(items):
            self._check(item, shape)
            template = item.template
            if template.code is None:
                failures[row] = str(template.failure)
            else:
                codes[row] = template.code
                masks[row] = True if template.mask is None else template.mask
                unmasked += template.mask is None
            with blamed(item.origin):
                ids.append(read_labels("id", [first_number + row if item.id is None else item.id]))
                if not ids[-1][0]:
                    raise InputError("its id is empty. Give it one.")
        with blamed(self.name):
            subjects = read_labels("subjects", [item.subject for item in items])
        eyes = np.array([item.template.eye for item in items], np.uint8)
        labels = Labels(np.concatenate(ids), subjects, eyes)
        return Chunk(Records(Templates.pack(codes, masks), labels), unmasked, failures)

    def chunks(self, first_number: int, geometry: Geometry) -> Iterator[Chunk]:
        items = self._items()
        while batch := list(islice(items, 4 * geometry.chunk_rows)):
            yield self._chunk(batch, first_number, geometry)
            first_number += len(batch)


def _file_item(file: InputFile, template: ToolTemplate, id_from: str) -> _Item:
    origin, record_id, number = str(file.path), file.id(id_from), template.number
    subject = "" if template.person is None else f"{record_id}:person{template.person}"
    if number is not None:
        origin, record_id = f"{origin}, record {number}", f"{record_id}:{number}"
    if template.id is not None:
        return _Item(origin, template, template.id, subject)
    # Images' ids need not be unique, so --id-from path overrules them.
    if template.image_id is not None and id_from == "stem":
        return _Item(origin, template, template.image_id, subject)
    return _Item(origin, template, record_id, subject)


def tool_source(tool: Format, files: Sequence[InputFile], count: int, id_from: str) -> Source:
    def items() -> Iterator[_Item]:
        for file in files:
            with blamed(file.path):
                for template in tool.read(file.path, file.mask):
                    yield _file_item(file, template, id_from)

    more = f" and {len(files) - 1:,} more files" if len(files) > 1 else ""
    return TemplateSource(f"{files[0].path}{more}", count, items)


def open_iris_source(objects: Sequence[Any], id_from: str) -> Source:
    def items() -> Iterator[_Item]:
        for number, item in enumerate(objects):
            with blamed(f"template {number}", WRONG_TYPE):
                template = open_iris.convert(item)
            image_id = template.image_id if id_from == "stem" else None
            yield _Item(
                f"template {number}", template, image_id if template.id is None else template.id
            )

    return TemplateSource("the templates", len(objects), items)
