"""Large galleries with the texture of a few source templates."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Templates, chunks
from gpuiris.gallery.writer import writing
from gpuiris.signals.distractors import splice

SPLICED_AT_ONCE = 1 << 18


def write_gallery(folder: Path, sources: Templates, count: int, seed: int = 0) -> None:
    """The sources, then impostors spliced from them, without the checks of an enrolment."""
    with writing(folder, create=True) as writer:
        for chunk in [slice(0, len(sources)), *chunks(count, SPLICED_AT_ONCE, len(sources))]:
            size = chunk.stop - chunk.start
            templates = splice(sources, size, seed + chunk.start) if chunk.start else sources
            ids = np.arange(chunk.start, chunk.stop).astype("S10")
            writer.append(Records(templates, replace(Labels.blank(size), ids=ids)), "spliced")
        writer.commit()
