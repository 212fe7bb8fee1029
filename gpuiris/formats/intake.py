"""Reads inputs for a gallery, refusing those that do not belong with its templates."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log, track
from gpuiris.core.records import Records, failed_encodings, quoted
from gpuiris.core.templates import Templates
from gpuiris.formats.inputs import Input, find_sources
from gpuiris.formats.sheets import LabelTable
from gpuiris.formats.texture import SAMPLE, Texture
from gpuiris.gallery import Gallery

MAX_IN_MEMORY = 2_000_000


@dataclass(frozen=True)
class InputOptions:
    """How inputs are read. Each field is the command-line option of that name."""

    format: str | None = None
    id_from: str = "stem"
    labels: PathLike | None = None
    encoder: str | None = None
    skip_bad: bool = False
    allow_mismatch: bool = False


class Intake:
    """Checks every header at once. A new gallery takes after its first input.

    With `skip_bad`, failed encodings come with empty masks and are listed in `skipped`.
    """

    def __init__(
        self, inputs: Iterable[Input], gallery: Gallery | None, options: InputOptions
    ) -> None:
        self._labels = None if options.labels is None else LabelTable(Path(options.labels))
        self._sources = find_sources(list(inputs), options.format, options.id_from)
        self._gallery, self._skip_bad = gallery, options.skip_bad
        self._check_texture = not options.allow_mismatch
        self.skipped: list[tuple[str, str]] = []
        self.misfits: list[tuple[str, str]] = []
        self.ignored: list[tuple[str, str]] = []
        self.unmasked = 0
        self.count = 0
        self.geometry = gallery.geometry if gallery is not None else None
        self.encoder = gallery.manifest.encoder if gallery is not None else None
        self._owner = "the gallery" if gallery is not None else None
        for source in self._sources:
            self._owner = self._owner or source.name
            self.geometry = self.geometry or source.geometry
            if source.geometry != self.geometry:
                raise InputError(
                    f"{source.name} holds {source.geometry} templates, but {self._owner} holds "
                    f"{self.geometry}. Each geometry needs its own gallery."
                )
            name = options.encoder or source.encoder
            self.encoder = self.encoder or name
            if name not in (None, self.encoder):
                raise InputError(
                    f"{source.name} is from the encoder {name!r}, but {self._owner} is from "
                    f"{self.encoder!r}. Each encoder needs its own gallery; if these are one "
                    f"encoder, pass --encoder {self.encoder!r}."
                )
            self.count += source.count

    def _blanked(self, records: Records, origin: str, first: int) -> Records:
        failed = failed_encodings(records.templates)
        for row, cause in failed.items():
            if not self._skip_bad:
                raise InputError(
                    f"{origin}: record {first + row}, {quoted(records.labels.ids[row])}, has "
                    f"{cause}. Encode it again, or pass --skip-bad to go on without it."
                )
            self.skipped.append((records.labels.ids[row].decode(), cause))
        if not failed:
            return records
        masks = records.templates.masks.copy()
        masks[list(failed)] = 0
        return Records(
            Templates(records.templates.codes, masks, records.templates.columns), records.labels
        )

    def read(self, first_number: int) -> Iterator[tuple[str, Records]]:
        """Chunks of records, each with the name of its file."""
        usual = None
        if self._gallery is not None and self._check_texture:
            usual = Texture(self._gallery.sample(SAMPLE))
        with track("Reading", self.count, "records") as advance:
            for source in self._sources:
                first = 0
                for chunk in source.chunks(first_number):
                    records = self._blanked(chunk, source.name, first)
                    if self._labels:
                        records = Records(records.templates, self._labels.apply(records.labels))
                    if self._check_texture:
                        rows = np.flatnonzero(records.templates.valid_bits)
                        texture = Texture(records.templates[rows[:: len(rows) // SAMPLE + 1]])
                        usual = usual or (texture if len(rows) else None)
                        if usual and (cause := texture.mismatch(usual)):
                            raise InputError(
                                f"{source.name}, from record {first}, does not fit {self._owner}: "
                                f"{cause}. If it does belong, pass --allow-mismatch."
                            )
                    first += len(records)
                    advance(len(records))
                    yield source.name, records
                first_number += first


def read_records(
    inputs: Iterable[Input], options: InputOptions | None = None, most: int = MAX_IN_MEMORY
) -> Records:
    """Whole inputs in memory. Skipped records are left out, with a warning."""
    intake = Intake(inputs, None, replace(options or InputOptions(), allow_mismatch=True))
    if not 0 < intake.count <= most:
        raise InputError(f"The input has {intake.count:,} records; give from 1 to {most:,}.")
    records = Records.join([chunk for _, chunk in intake.read(0)])
    for name, cause in intake.skipped:
        log.warning(f"Skipped {name!r}: {cause}")
    return records[records.templates.valid_bits > 0] if intake.skipped else records
