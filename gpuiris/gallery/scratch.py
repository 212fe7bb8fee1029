"""A gallery that exists only so that some templates can be searched."""

from pathlib import Path

import numpy as np

from gpuiris.core.records import Labels, Records
from gpuiris.core.templates import Templates
from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.writer import writing


def scratch_gallery(folder: Path, templates: Templates, labels: Labels | None = None) -> Gallery:
    """A gallery whose ids are the row numbers. The subjects and eyes are those of `labels`."""
    ids = np.arange(len(templates)).astype("S")
    labels = Labels.blank(len(templates)) if labels is None else labels
    with writing(folder, create=True) as writer:
        writer.append(Records(templates, Labels(ids, labels.subjects, labels.eyes)), "")
        writer.commit()
    return Gallery(folder)
