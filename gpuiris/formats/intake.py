"""Reads inputs for a gallery, refusing those that do not belong with its templates."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log, track
from gpuiris.core.records import Records, failed_encodings, quoted
from gpuiris.core.templates import Geometry, Templates
from gpuiris.formats.arrays import AXES_ADVICE
from gpuiris.formats.fit import MIN_BATCH, OVERRULE, SAMPLE, FitCheck
from gpuiris.formats.fit.plausibility import code_fault, flat_list_fault, mask_fault
from gpuiris.formats.inputs import Input, Inputs
from gpuiris.formats.sheets import LabelTable
from gpuiris.formats.sources import Chunk, Source
from gpuiris.gallery import Gallery

MAX_IN_MEMORY = 2_000_000
# Where open-iris failed on every capture, nothing else gives the empty masks a geometry.
FALLBACK_GEOMETRY = Geometry(64, 256)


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
    """Checks every header at once, and the records as they are read.

    A new gallery takes its geometry and encoder from its first input. These are complete once
    `read` has finished:

    - `skipped`: (id, cause) of each failed capture or encoding, under `skip_bad`.
    - `misfits`: (id, cause) of each record in another layout or from another encoder, while they
      are too few to refuse the input. It stays empty under `allow_mismatch`.
    - `ignored`: (file, cause) of each file that looks like a template and is not read.
    - `unmasked`: the number of records that came with no mask.
    - `sign_is_unknown`: only a search can show whether the codes are inverted; see
      `search.inversion`. It is false under `allow_mismatch`.
    """

    def __init__(
        self, inputs: Iterable[Input], gallery: Gallery | None, options: InputOptions
    ) -> None:
        self._gallery, self._options = gallery, options
        self._labels = None if options.labels is None else LabelTable(Path(options.labels))
        found = Inputs(list(inputs), options.format, options.id_from)
        self._sources = found.sources
        self.skipped: list[tuple[str, str]] = []
        self.misfits: list[tuple[str, str]] = []
        self.ignored = found.ignored
        self.unmasked = 0
        self.sign_is_unknown = False
        self.reading: Source | None = None  # the source of the chunk that `read` gave last
        self.count = sum(source.count for source in self._sources)
        self.geometry = self._common_geometry()
        self.encoder = self._common_encoder()

    def _common_geometry(self) -> Geometry:
        holder, geometry = "the gallery", None if self._gallery is None else self._gallery.geometry
        for source in self._sources:
            if geometry is None:
                holder, geometry = source.name, source.geometry
            elif source.geometry not in (None, geometry):
                raise InputError(
                    f"{source.name} holds {source.geometry} templates, but {holder} holds "
                    f"{geometry}. {_geometry_advice(source, geometry)}."
                )
        return geometry or FALLBACK_GEOMETRY

    def _common_encoder(self) -> str | None:
        holder = "the gallery"
        encoder = None if self._gallery is None else self._gallery.manifest.encoder
        for source in self._sources:
            name = self._options.encoder or source.encoder
            if encoder is None:
                holder, encoder = source.name, name
            elif name not in (None, encoder):
                raise InputError(
                    f"{source.name} is from the encoder {name!r}, but {holder} is from "
                    f"{encoder!r}. Each encoder needs its own gallery; if these are one "
                    f"encoder, pass --encoder {encoder!r}."
                )
        return encoder

    def _skip(self, records: Records, failures: dict[int, str], origin: str, first: int) -> Records:
        """The records with the masks of the failed ones emptied, so that they match nothing."""
        for row, cause in sorted(failures.items()):
            record_id = records.labels.ids[row]
            if not self._options.skip_bad:
                masks_may_be_inverted = not cause.startswith("a failed capture")
                hint = "Check that a set mask bit means valid. " if masks_may_be_inverted else ""
                raise InputError(
                    f"{origin}: record {first + row}, {quoted(record_id)}, has {cause}. {hint}"
                    "Capture it again, or pass --skip-bad to list it and go on."
                )
            self.skipped.append((record_id.decode(), cause))
        masks = records.templates.masks.copy()
        masks[list(failures)] = 0
        templates = Templates(records.templates.codes, masks, records.templates.columns)
        return Records(templates, records.labels)

    def _may_be_flat_list(self, source: Source) -> bool:
        """A 2-D array is a template if the gallery, or many other inputs, have its shape."""
        return source.is_bare_matrix and self._gallery is None and len(self._sources) < MIN_BATCH

    def _checked(self, chunk: Chunk, source: Source, first: int, fit: FitCheck | None) -> Records:
        records = chunk.records
        failures = {**failed_encodings(records.templates), **chunk.failures}
        # A wrong layout comes first: it can be why records look like failures.
        if fit is not None:
            if self._may_be_flat_list(source) and (cause := flat_list_fault(records.templates)):
                raise InputError(f"{source.name}: {cause}. {OVERRULE}")
            usable = np.ones(len(records), bool)
            usable[list(failures)] = False
            fit.add(source.name, records, usable, first)
        if failures:
            records = self._skip(records, failures, source.name, first)
        if self._labels is not None:
            records = Records(records.templates, self._labels.apply(records.labels))
        self.unmasked += chunk.unmasked
        return records

    def read(self, first_number: int) -> Iterator[tuple[str, Records]]:
        """Chunks of records, each with the name of its input. A skipped record has an empty mask.

        Nothing may be committed before the last chunk, as any may still refuse the whole input.
        """
        fit = None if self._options.allow_mismatch else FitCheck(self._gallery, self.misfits)
        with track("Reading", self.count, "records") as advance:
            for source in self._sources:
                first, self.reading = 0, source
                for chunk in source.chunks(first_number, self.geometry):
                    records = self._checked(chunk, source, first, fit)
                    first += len(records)
                    advance(len(records))
                    yield source.name, records
                first_number += first
        if fit is not None:
            fit.finish()
            self.sign_is_unknown = fit.sign_is_unknown


def _geometry_advice(source: Source, expected: Geometry) -> str:
    assert source.geometry is not None
    axes = (source.count, source.geometry.rows, source.geometry.columns)
    if expected.rows in axes and expected.columns in axes and axes[2] != expected.columns:
        return AXES_ADVICE
    if source.geometry.bits == expected.bits:
        return "Put their bits in its layout if they are from its encoder, or use another gallery"
    if source.is_bare_matrix and source.geometry.columns == expected.bits:
        return f"Reshape them to (N, {expected.rows}, {expected.columns})"
    return "Each geometry needs its own gallery"


def read_records(
    inputs: Iterable[Input], options: InputOptions | None = None, most: int = MAX_IN_MEMORY
) -> Records:
    """Whole inputs in memory. Skipped records are left out; a wrong layout gets a warning."""
    intake = Intake(inputs, None, replace(options or InputOptions(), allow_mismatch=True))
    for path, cause in intake.ignored:
        log.warning(f"Passed over {path}: {cause}.")
    chunks = [] if intake.count > most else [records for _, records in intake.read(0)]
    if not chunks:
        count = intake.count if intake.count > most else 0
        raise InputError(f"The input has {count:,} records; give from 1 to {most:,}.")
    for name, cause in intake.skipped:
        log.warning(f"Skipped {name!r}: {cause}")
    records = Records.join(chunks)
    if intake.skipped:
        records = records[records.templates.valid_bits > 0]
    sample = records.templates[:: len(records) // SAMPLE + 1]
    if fault := mask_fault(sample) or code_fault(sample, records.templates[:SAMPLE]):
        log.warning(f"The results may be wrong, because {fault}.")
    return records
