"""`export`: writes a gallery's records in our input format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import GalleryError
from gpuiris.core.files import PathLike
from gpuiris.core.records import EYE_NAMES, as_text
from gpuiris.core.templates import Array
from gpuiris.formats.containers import write_npz
from gpuiris.formats.outputs import claim_archive
from gpuiris.gallery import Gallery
from gpuiris.gallery.result_list import ResultList


@verb
def export(gallery: PathLike, output: PathLike, overwrite: bool = False) -> int:
    """Write every record to a `.npz` file that `enroll` and `numpy.load` read; return how many."""
    opened = Gallery(gallery)
    claim_archive(Path(output), overwrite)
    labels = opened.labels()
    live = labels.ids != b""

    def chunks(name: str) -> Iterator[Array]:
        for segment in opened.segments():
            kept = live[segment.first : segment.first + len(segment)]
            if not segment.valid_bits[kept].all():
                raise GalleryError("A record was removed during the export. Export again.")
            bits = getattr(segment.templates(), name)
            yield bits if kept.all() else bits[kept]

    texts = {"ids": labels.ids, "subjects": labels.subjects, "eyes": EYE_NAMES[labels.eyes]}
    arrays: dict[str, Any] = {name: chunks(name) for name in ("codes", "masks")}
    arrays |= {
        name: as_text(text[live]).astype(f"U{text.itemsize}") for name, text in texts.items()
    }
    arrays |= {
        "columns": np.array(opened.geometry.columns),
        "encoder": np.array(opened.manifest.encoder or ""),
    }
    ResultList(opened.path).add(Path(output), opened.end)
    write_npz(Path(output), int(live.sum()), arrays)
    return int(live.sum())
