"""open-iris and iris-mpc: `IrisTemplate` objects, and their JSON, one or many to a file.

The bits are (16 bands, columns, 2 filters, 2 parts). The rows here go by filter, part and band.
"""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.progress import log
from gpuiris.core.records import LEFT, RIGHT, UNKNOWN_EYE
from gpuiris.core.templates import Array, Geometry
from gpuiris.formats.lines import MAX_LINE, numbered_lines
from gpuiris.formats.tools.base import Format, ToolTemplate
from gpuiris.formats.values import eye_number, on_host, template_bits

KEY = "iris_codes"
BANDS = 16
MAX_JSON_BYTES = 1 << 28  # a longer list belongs in JSON Lines
# The serialised form does not store its shape, so its length tells the columns.
ENCODER_OF_COLUMNS = {256: "open-iris", 200: "iris-mpc"}


def encoder_name(columns: int, version: object = None) -> str:
    name = ENCODER_OF_COLUMNS.get(columns, "open-iris")
    return name if version in (None, "v0.1") else f"{name} {version}"


def _has_bands_first(shape: tuple[int, ...]) -> bool:
    """Tells (bands, columns, filters, 2), the old format, from (filters, bands, columns, 2)."""
    return shape[-3] > shape[-2]


def geometry_of(shape: tuple[int, ...]) -> Geometry | None:
    """The geometry of a template of this shape, if its axes are open-iris's in either format."""
    if len(shape) != 4 or shape[3] != 2:
        return None
    bands, columns, filters = shape[:3] if _has_bands_first(shape) else (*shape[1:3], shape[0])
    return Geometry(2 * filters * bands, columns) if (bands, filters) == (BANDS, 2) else None


def as_rows(templates: Array) -> Array:
    """(N, rows, columns) from N templates in either of open-iris's formats."""
    order = (0, 3, 4, 1, 2) if _has_bands_first(templates.shape) else (0, 1, 4, 2, 3)
    by_filter_part_band = templates.transpose(order)
    return by_filter_part_band.reshape(len(templates), -1, by_filter_part_band.shape[-1])


def _bits(name: str, value: Any) -> Array:
    if isinstance(value, str | bytes):
        flat = np.unpackbits(np.frombuffer(base64.b64decode(value, validate=True), np.uint8))
        if len(flat) / (4 * BANDS) not in ENCODER_OF_COLUMNS:
            raise InputError(f"'{name}' has {len(flat):,} bits, not 16,384 or 12,800.")
        return np.asarray(as_rows(flat.view(bool).reshape(1, BANDS, -1, 2, 2))[0])
    values = np.asarray(on_host(value))
    if values.ndim != 4 or values.shape[3] != 2:
        raise InputError(
            f"'{name}' has shape {values.shape}. It must be base64 text, one (bands, columns, 2) "
            "array for each filter, or one array of (bands, columns, filters, 2)."
        )
    return np.asarray(as_rows(template_bits(name, values)[None])[0])


def _field(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _is_old_format_pair(item: Any) -> bool:
    """True for the (codes, masks) that `IrisTemplate.convert2old_format` returns."""
    if not isinstance(item, tuple) or len(item) != 2:
        return False
    return all(geometry_of(tuple(getattr(part, "shape", ()))) for part in item)


def is_template(item: Any) -> bool:
    if isinstance(item, Mapping) and ("iris_template" in item or KEY not in item):
        return "iris_template" in item
    codes = _field(item, KEY)
    is_stack = getattr(codes, "ndim", 4) != 4  # several templates, which are read as named arrays
    return _is_old_format_pair(item) or (codes is not None and not is_stack)


def _failure(error: Any) -> str:
    kind = _field(error, "error_type") or error
    return f"a failed capture ({str(kind)[:100]})" if kind else "a failed capture"


def convert(item: Any) -> ToolTemplate:
    """An `IrisTemplate`, its serialised form, or the pipeline's output that holds either."""
    if _is_old_format_pair(item):
        item = {KEY: item[0], "mask_codes": item[1]}
    is_output = isinstance(item, Mapping) and "iris_template" in item
    template = item["iris_template"] if is_output else item

    def label(name: str) -> Any:
        values = (_field(part, name) for part in (item, template, _field(item, "metadata")))
        return next((value for value in values if value is not None and value != ""), None)

    eye = eye_number(str(label("eye_side") or ""))
    labelled = ToolTemplate(None, None, id=_field(item, "id"), image_id=label("image_id"), eye=eye)
    if is_output and template is None:
        return replace(labelled, failure=_failure(item.get("error")))
    code, mask = _field(template, KEY), _field(template, "mask_codes")
    if code is None or mask is None:
        raise InputError(f"a template needs both '{KEY}' and 'mask_codes'.")
    bits = _bits(KEY, code)
    encoder = encoder_name(bits.shape[1], _field(template, "iris_code_version"))
    return replace(labelled, code=bits, mask=_bits("mask_codes", mask), encoder=encoder)


def _read_json(path: Path, _: Path | None) -> Iterator[ToolTemplate]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"it is over {MAX_JSON_BYTES:,} bytes. Write one template a line, as .jsonl."
        )
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        raise InputError("it holds several JSON values. For one a line, name it .jsonl.") from None
    if not isinstance(content, list):
        yield convert(content)
        return
    for number, item in enumerate(content, 1):
        try:
            yield replace(convert(item), number=number)
        except (ValueError, TypeError) as error:
            raise InputError(f"record {number}: {error}") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as stream:
        yield from ((number, line) for number, line in numbered_lines(stream) if line.strip())


def _count_lines(path: Path) -> int:
    return sum(1 for _ in _lines(path))


def _read_lines(path: Path, _: Path | None) -> Iterator[ToolTemplate]:
    for number, line in _lines(path):
        try:
            yield replace(convert(json.loads(line)), number=number)
        except (ValueError, TypeError) as error:
            raise InputError(f"line {number}: {error}") from None


def _is_from_iris_mpc(path: Path) -> bool:
    """Its lines have 200 columns and no labels."""
    first = next(_read_lines(path, None), None)
    if first is None or first.encoder != "iris-mpc":
        return False
    return first.id is None and first.image_id is None and first.eye == UNKNOWN_EYE


def _count_pairs_or_lines(path: Path) -> int:
    count = _count_lines(path)
    if count > 1 and count % 2 and _is_from_iris_mpc(path):
        log.warning(
            f"{path} has {count:,} lines, where iris-mpc writes two for each person. So no line "
            "is given a subject or an eye. Pass --format jsonl if that is meant."
        )
    return count


def _read_pairs_or_lines(path: Path, _: Path | None) -> Iterator[ToolTemplate]:
    """iris-mpc writes each person's left eye, and then their right."""
    templates = _read_lines(path, None)
    if not _is_from_iris_mpc(path) or _count_lines(path) % 2:
        yield from templates
        return
    for index, template in enumerate(templates):
        yield replace(template, person=index // 2 + 1, eye=RIGHT if index % 2 else LEFT)


def holds_templates(path: Path) -> bool:
    """False for another program's JSON. An empty file may be a template that was cut short."""
    with path.open("rb") as stream:
        start = stream.read(MAX_LINE).replace(b"\0", b"")
    keys = (b'"iris_codes"', b'"iris_template"', b'"mask_codes"')
    return len(start) < len(KEY) + 4 or any(key in start for key in keys)


_LINE_ENDINGS = (".jsonl", ".ndjson")
JSON = Format((".json",), (), _read_json)
JSON_LINES = Format(_LINE_ENDINGS, (), _read_lines, _count_lines)
IRIS_MPC = Format(_LINE_ENDINGS, (), _read_pairs_or_lines, _count_pairs_or_lines)
