"""The JSON files of a gallery. Like segments, they are named by content and never changed."""

import json
from pathlib import Path
from typing import Any

import xxhash

from gpuiris.core.errors import DamagedFileError
from gpuiris.core.files import replacing
from gpuiris.gallery.manifest import RESTORE


def document_name(kind: str, text: bytes | bytearray) -> str:
    return f"{kind}-{xxhash.xxh3_128_hexdigest(text)}.json"


def write_document(folder: Path, kind: str, content: Any) -> str:
    """Write `content`, and return the file's name."""
    text = json.dumps(content).encode()
    with replacing(folder / document_name(kind, text)) as draft:
        draft.write_bytes(text)
    return document_name(kind, text)


def read_document(path: Path) -> Any:
    text = path.read_bytes()
    if path.name != document_name(path.name.partition("-")[0], text):
        raise DamagedFileError(f"{path} is damaged (it fails its checksum). {RESTORE}")
    return json.loads(text)
