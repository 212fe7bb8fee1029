"""The probes of one identification, all read and checked before any is searched."""

import tempfile
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import xxhash

from gpuiris.core.errors import InputError
from gpuiris.core.records import Labels, first_repeat, quoted
from gpuiris.core.templates import Templates
from gpuiris.formats.intake import Intake


@dataclass(frozen=True)
class Probes:
    """`digest` names the templates' bits, so that a resumed run can tell that they are the same."""

    templates: Templates
    labels: Labels
    digest: str

    def __len__(self) -> int:
        return len(self.labels)

    @classmethod
    def read(cls, intake: Intake, first_number: int = 0) -> "Probes":
        """The bits go to unnamed files, so that memory does not grow with them.

        A record with no id is named by its index, counted from `first_number`.
        """
        geometry, digest = intake.geometry, xxhash.xxh3_128()
        assert geometry is not None
        label_parts, valid_bits = [], [np.empty(0, np.int32)]
        with ExitStack() as stack:
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(2)]
            for _, records in intake.read(first_number):
                packed = (records.templates.codes, records.templates.masks)
                for file, bits in zip(files, map(np.ascontiguousarray, packed), strict=True):
                    file.write(bits.data)
                    file.flush()
                    digest.update(bits.data)
                label_parts.append(records.labels)
                valid_bits.append(records.templates.valid_bits)
            labels = Labels.join(label_parts)
            shape = (len(labels), geometry.rows, geometry.row_bytes)
            if len(labels):
                codes, masks = (np.asarray(np.memmap(f, np.uint8, "r", 0, shape)) for f in files)
            else:
                codes = masks = np.empty(shape, np.uint8)
        if (repeat := first_repeat(np.sort(labels.ids))) is not None:
            raise InputError(
                f"The id {quoted(repeat)} stands more than once in the probes. Give each its own; "
                "files in different folders get theirs by --id-from path."
            )
        templates = Templates.counted(codes, masks, geometry.columns, np.concatenate(valid_bits))
        return cls(templates, labels, digest.hexdigest())
