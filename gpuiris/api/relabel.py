"""`relabel`: corrects the subjects and eyes of enrolled records."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import quoted
from gpuiris.core.templates import Array
from gpuiris.formats.sheets import LabelTable
from gpuiris.gallery import Gallery
from gpuiris.gallery.writer import writing


def _renamed_subjects(gallery: Gallery, numbers: Array, subjects: Array) -> dict[str, str]:
    """The subjects all of whose records get one and the same new name."""
    new_subject = dict(zip(numbers.tolist(), subjects.tolist(), strict=True))
    concerned = gallery.find("subjects", gallery.labels(numbers).subjects)
    outcomes: dict[bytes, set[bytes]] = defaultdict(set)
    for number, old in zip(concerned.tolist(), gallery.labels(concerned).subjects, strict=True):
        outcomes[old].add(new_subject.get(number, old))
    return {
        old.decode(): min(new).decode()
        for old, new in outcomes.items()
        if len(new) == 1 and old not in new
    }


@verb
def relabel(gallery: PathLike, table: PathLike) -> int:
    """Give records a new subject or eye, all or none; return how many changed.

    `table` has the column `id`, and `subject`, `eye` or both. An empty cell changes nothing.
    Where all of a subject's records get one new name, the reviewers' marks follow it.
    """
    corrections = LabelTable(Path(table))
    with writing(Path(gallery)) as writer:
        before = writer.before
        assert before is not None
        numbers = before.find("ids", corrections.ids)
        old = before.labels(numbers)
        for missing in np.setdiff1d(corrections.ids, old.ids)[:1]:
            raise InputError(
                f"{table}: {gallery} has no record {quoted(missing)}. Keep ids as text, with "
                "their zeros. Nothing was relabelled."
            )
        new = corrections.relabelled(old)
        changed = (new.subjects != old.subjects) | (new.eyes != old.eyes)
        numbers, new = numbers[changed], new[changed]
        writer.relabel(numbers, new.subjects, new.eyes)
        writer.rename(_renamed_subjects(before, numbers, new.subjects))
        writer.commit("relabel", Provenance.of([table]), {"relabelled": len(numbers)})
    return len(numbers)
