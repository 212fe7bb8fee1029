"""`remove`: erases records."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import quoted, texts
from gpuiris.core.templates import Array
from gpuiris.formats.values import read_labels
from gpuiris.gallery import Gallery
from gpuiris.gallery.writer import writing


def _heirs(gallery: Gallery, numbers: Array) -> Array:
    """For each of these records, another of its subject that is not among them; or -1."""
    subjects = gallery.labels(numbers).subjects
    staying = np.setdiff1d(gallery.find("subjects", subjects), numbers)
    heir = dict(zip(gallery.labels(staying).subjects.tolist(), staying.tolist(), strict=True))
    return np.array([heir.get(subject, -1) for subject in subjects.tolist()], np.int64)


@verb
def remove(gallery: PathLike, ids: Iterable[str | int] | str) -> int:
    """Erase these records from the segments and the indexes, all or none; return how many."""
    wanted = np.unique(read_labels("ids", [ids] if isinstance(ids, str) else ids))
    with writing(Path(gallery)) as writer:
        before = writer.before
        assert before is not None
        numbers = before.find("ids", wanted)
        for missing in np.setdiff1d(wanted, before.ids(numbers))[:1]:
            raise InputError(f"{gallery} has no record {quoted(missing)}; nothing was removed.")
        writer.remove(numbers, _heirs(before, numbers))
        writer.forget(texts(wanted))
        writer.commit("remove", counts={"removed": len(numbers)})
    return len(numbers)
