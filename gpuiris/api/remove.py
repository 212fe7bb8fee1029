"""`remove`: erases records."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.formats.values import read_labels
from gpuiris.gallery.writer import writing


@verb
def remove(gallery: PathLike, ids: Iterable[str | int] | str) -> int:
    """Erase these records from the segments and the indexes, all or none; return how many."""
    labels = np.unique(read_labels("ids", [ids] if isinstance(ids, str) else ids))
    with writing(Path(gallery)) as writer:
        writer.remove(labels)
        writer.commit()
    return len(labels)
