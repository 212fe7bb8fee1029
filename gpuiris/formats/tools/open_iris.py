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
from gpuiris.core.templates import Array
from gpuiris.formats.tools.base import Format, Template
from gpuiris.formats.values import BitReader

KEY = "iris_codes"
MAX_JSON_BYTES = 1 << 28  # a longer list belongs in JSON Lines
MAX_LINE = 1 << 20
# The serialised form does not store its shape.
COLUMNS = {256: "open-iris", 200: "iris-mpc"}


def _bits(name: str, value: Any) -> Array:
    if isinstance(value, str | bytes):
        flat = np.unpackbits(np.frombuffer(base64.b64decode(value, validate=True), np.uint8))
        if len(flat) / 64 not in COLUMNS:
            raise InputError(f"'{name}' has {len(flat):,} bits, not 16,384 or 12,800.")
        return flat.reshape(16, -1, 4).transpose(2, 0, 1).reshape(64, -1).view(bool)
    filters = np.asarray(value)
    if filters.ndim != 4 or filters.shape[3] != 2 or filters.dtype.kind not in "biuf":
        raise InputError(f"'{name}' must be base64 text, or one (rows, columns, 2) array a filter.")
    rows = filters.transpose(0, 3, 1, 2).reshape(1, -1, filters.shape[2])
    return np.asarray(BitReader(name, None).bits(rows, 0)[0])


def is_template(item: Any) -> bool:
    return (
        (KEY in item or "iris_template" in item)
        if isinstance(item, Mapping)
        else hasattr(item, KEY)
    )


def convert(item: Any) -> Template:
    """An `IrisTemplate`, its serialised form, or the pipeline's output that holds either."""
    name = item.get("id") if isinstance(item, Mapping) else None
    item = item.get("iris_template", item) if isinstance(item, Mapping) else item
    code, mask, version = (
        item.get(key) if isinstance(item, Mapping) else getattr(item, key, None)
        for key in (KEY, "mask_codes", "iris_code_version")
    )
    if code is None or mask is None:
        raise InputError(f"a template needs both '{KEY}' and 'mask_codes'.")
    bits = _bits(KEY, code)
    encoder = COLUMNS.get(bits.shape[1], "open-iris") + (
        "" if version in (None, "v0.1") else f" {version}"
    )
    return Template(bits, _bits("mask_codes", mask), encoder, name)


def _numbered(items: Iterator[tuple[int, Any]], word: str) -> Iterator[Template]:
    for number, item in items:
        try:
            yield replace(convert(json.loads(item) if word == "line" else item), line=number)
        except (ValueError, TypeError) as error:
            raise InputError(f"{word} {number}: {error}") from None


def _load(path: Path) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"it is over {MAX_JSON_BYTES:,} bytes. Write one template a line, as .jsonl."
        )
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _read_json(path: Path, _: Path | None) -> Iterator[Template]:
    content = _load(path)
    yield from (
        _numbered(enumerate(content, 1), "record")
        if isinstance(content, list)
        else [convert(content)]
    )


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise InputError(f"line {number} is over the limit of {MAX_LINE:,} characters.")
            if not line.isspace():
                yield number, line


def holds_templates(path: Path) -> bool:
    """False for another program's JSON. An empty file may be a template that was cut short."""
    with path.open("rb") as stream:
        start = stream.read(MAX_LINE).replace(b"\0", b"")
    return len(start) < len(KEY) + 4 or b'"iris_' in start or b'"mask_codes"' in start


JSON = Format("open-iris", (".json",), (), _read_json)
JSON_LINES = Format(
    "jsonl",
    (".jsonl", ".ndjson"),
    (),
    lambda path, _: _numbered(_lines(path), "line"),
    lambda path: sum(1 for _ in _lines(path)),
)
