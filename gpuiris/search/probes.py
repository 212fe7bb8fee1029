"""The probes of one identification, all read and checked before any is searched."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels, Records, first_repeat, quoted
from gpuiris.core.templates import Templates
from gpuiris.formats.intake import Intake
from gpuiris.search.probe_files import FiledProbes


@dataclass(frozen=True)
class Probes(Records):
    """`digest` names the templates' bits, so that a resumed run can tell that they are the same."""

    digest: str

    @classmethod
    def read(cls, intake: Intake, first_number: int = 0, distinct_ids: bool = True) -> "Probes":
        """The bits go to unnamed files, so that memory does not grow with them.

        A record with no id is named by its index, counted from `first_number`.
        """
        geometry, digest = intake.geometry, xxhash.xxh3_128()
        assert geometry is not None
        label_parts: list[Labels] = []

        def parts() -> Iterator[Templates]:
            for _, records in intake.read(first_number):
                for bits in (records.templates.codes, records.templates.masks):
                    digest.update(np.ascontiguousarray(bits).data)
                label_parts.append(records.labels)
                yield records.templates

        templates = FiledProbes.write(parts(), geometry)
        labels = Labels.join(label_parts)
        if distinct_ids and (repeat := first_repeat(np.sort(labels.ids))) is not None:
            raise InputError(
                f"The id {quoted(repeat)} stands more than once in the probes. Give each its own; "
                "files in different folders get theirs by --id-from path."
            )
        return cls(templates, labels, digest.hexdigest())
