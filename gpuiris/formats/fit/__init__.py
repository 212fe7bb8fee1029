"""Checks that templates are laid out as a gallery's are, and come from the same encoder.

A template in another layout matches nobody, so that an enrolled person would be cleared.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gpuiris.core.errors import InputError
from gpuiris.core.records import Records, quoted
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.formats.fit import plausibility
from gpuiris.formats.fit.codes import UsualCodes
from gpuiris.formats.fit.masks import UsualMasks
from gpuiris.formats.fit.orientation import MEAN_RECORDS, MeanCode, Trial, sample_size
from gpuiris.gallery import Gallery

SAMPLE = 32  # templates that stand for a gallery or a batch
MIN_BATCH = 8  # records. Fewer are judged one by one, and this many misfits refuse the input.
POOLED_BATCH = 256  # records from small files that are judged together
MAX_CLEARED_SUSPECTS = 4  # once so many of a batch's suspects prove to fit, the rest are passed
ORIENTED_SAMPLE = 64  # templates of a batch that are set against the mean code
MAX_TRIALS = 4  # batches of which the mean code shows nothing
MIN_COLUMNS = 32

OVERRULE = "If the templates are right as they are, pass --allow-mismatch."


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _one_blas_thread() -> AbstractContextManager[Any]:
    """The matrices here are small: on a busy machine, threads make them many times slower."""
    limit: AbstractContextManager[Any] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


def _is_comparable(geometry: Geometry) -> bool:
    return geometry.bits >= plausibility.MIN_BITS and geometry.columns >= MIN_COLUMNS


def _spread(templates: Templates, rows: Array, count: int = SAMPLE) -> Templates:
    """Up to `count` of these rows, evenly spaced."""
    return templates[rows[np.linspace(0, len(rows) - 1, min(count, len(rows))).astype(int)]]


def _as_if(fault: str | None) -> str | None:
    return fault and f"it looks as if {fault}. Save codes and masks in the gallery's layout"


def _other_encoder(sign: str | None) -> str | None:
    advice = "Use the gallery's encoder and layout, or another gallery"
    return sign and f"the codes look like another encoder's: {sign}. {advice}"


@dataclass(frozen=True)
class _InputBatch:
    """`usable` is false for failed encodings, and `first` counts the input's earlier records."""

    name: str
    records: Records
    usable: Array
    first: int = 0


class _Reference:
    """What a sample of the gallery looks like."""

    def __init__(self, name: str, sample: Templates) -> None:
        self.name, self.sample = name, sample
        self.masks, self.codes = UsualMasks(sample), UsualCodes(sample)

    def mask_fault(self, sample: Templates) -> str | None:
        if not self.masks.has_shape:
            return plausibility.mask_fault(sample)
        if not self.masks.are_inverted(sample):
            return None
        if plausibility.mask_fault(self.sample):
            return "the masks there look inverted. Enrol it again, with a set bit for valid"
        return plausibility.INVERTED

    def layout_fault(self, sample: Templates) -> str | None:
        """For a batch's sample, or for one template."""
        layout = self.codes.wrong_layout(sample) or self.masks.wrong_layout(sample)
        return _as_if(layout) or _other_encoder(self.codes.other_encoder(sample))

    def each_misfit(self, templates: Templates, usable: Array) -> dict[int, str]:
        """In a batch too small to be judged as a whole."""
        singles = {row: templates[row : row + 1] for row in np.flatnonzero(usable).tolist()}
        causes = {
            row: self.mask_fault(one) or self.layout_fault(one) for row, one in singles.items()
        }
        return {row: cause for row, cause in causes.items() if cause}

    def rare_misfits(self, templates: Templates, usable: Array) -> dict[int, str]:
        """In a batch that fits as a whole. Only a known layout counts: a record that merely lacks
        the usual texture is more likely a poor capture."""
        causes: dict[int, str] = {}
        cleared = 0
        suspects = self.codes.suspects(templates)
        for row in suspects[usable[suspects]].tolist():
            if cause := _as_if(self.codes.wrong_layout(templates[row : row + 1])):
                causes[row] = cause
            else:
                cleared += 1
            if cleared == MAX_CLEARED_SUSPECTS or len(causes) == MIN_BATCH:
                break
        return causes


@lru_cache(maxsize=4)
def _gallery_reference(codes: bytes, masks: bytes, geometry: Geometry) -> _Reference:
    """Remembered by the sample's bits, for programs that search one probe at a time."""
    shape = (-1, geometry.rows, geometry.row_bytes)
    code_array, mask_array = (
        np.frombuffer(bits, np.uint8).reshape(shape) for bits in (codes, masks)
    )
    return _Reference("the gallery", Templates(code_array, mask_array, geometry.columns))


def _mean_code_of(gallery: Gallery) -> MeanCode:
    count = sample_size(MEAN_RECORDS, gallery.geometry)
    return gallery.derived("mean code", lambda: MeanCode(gallery.sample(count)))


class FitCheck:
    """Takes every chunk of the input, and refuses a batch that does not fit.

    Without a gallery, the first batch is checked by itself and then stands for the gallery.
    `misfits` gets the id and the cause of each record that does not fit, while they are too few
    to refuse the input.
    """

    def __init__(self, gallery: Gallery | None, misfits: list[tuple[str, str]]) -> None:
        self._misfits = misfits
        self._pool: list[_InputBatch] = []
        self._pooled_records = 0
        self._reference: _Reference | None = None
        self._mean_code: Callable[[], MeanCode] | None = None
        self._trial: Trial | None = None
        self._unoriented: list[int] = []  # the size of each sample that the mean code left open
        self._is_new = gallery is None or not len(gallery)
        if gallery is not None and not self._is_new and _is_comparable(gallery.geometry):
            sample = gallery.derived("layout sample", lambda: gallery.sample(SAMPLE))
            if len(sample):
                with _one_blas_thread():
                    bits = sample.codes.tobytes(), sample.masks.tobytes()
                    self._reference = _gallery_reference(*bits, sample.geometry)
                self._mean_code = partial(_mean_code_of, gallery)
                self._trial = Trial(gallery, sample)

    @property
    def sign_is_unknown(self) -> bool:
        """Whether the mean code left open if some batch's codes have the gallery's sign."""
        return bool(self._unoriented)

    def add(self, name: str, records: Records, usable: Array, first: int = 0) -> None:
        """One chunk, which starts at record `first` of its input."""
        batch = _InputBatch(name, records, usable, first)
        if first + len(records) >= MIN_BATCH:
            with _one_blas_thread():
                self._check(batch)
            return
        self._pool.append(batch)
        self._pooled_records += len(records)
        if self._pooled_records >= POOLED_BATCH:
            self.finish()

    def finish(self) -> None:
        """Check the records that came in small chunks."""
        pool, self._pool, self._pooled_records = self._pool, [], 0
        if pool:
            more = f" and {len(pool) - 1:,} more inputs" if len(pool) > 1 else ""
            records = Records.join([batch.records for batch in pool])
            usable = np.concatenate([batch.usable for batch in pool])
            with _one_blas_thread():
                self._check(_InputBatch(pool[0].name + more, records, usable))

    def _check_by_itself(self, batch: _InputBatch) -> None:
        templates = batch.records.templates
        masked, usable = np.flatnonzero(templates.valid_bits), np.flatnonzero(batch.usable)
        if not len(masked):
            return
        # A fault can make many records look blank, so those are not left out here.
        sample = _spread(templates, masked)
        cause = plausibility.mask_fault(sample)
        if cause := cause or plausibility.code_fault(sample, templates[:SAMPLE]):
            raise InputError(f"{batch.name}: {cause}. {OVERRULE}")
        self._is_new = not len(usable)
        if self._is_new or not _is_comparable(templates.geometry):
            return
        self._reference = _Reference(f"the records of {batch.name}", _spread(templates, usable))
        count = sample_size(MEAN_RECORDS, templates.geometry)
        self._mean_code = cache(lambda: MeanCode(_spread(templates, usable, count)))
        if len(usable) >= 2 * MIN_BATCH:
            # If half of the batch is in another layout, its sample shows neither. So the batch is
            # also set against its own first records.
            first = _Reference("its first records", templates[usable[:MIN_BATCH]])
            causes = first.rare_misfits(templates, batch.usable)
            if len(causes) == MIN_BATCH:
                self._note(batch, first, causes)

    def _batch_fault(self, batch: _InputBatch, reference: _Reference) -> str | None:
        templates = batch.records.templates
        masked, usable = np.flatnonzero(templates.valid_bits), np.flatnonzero(batch.usable)
        # Inverted masks can make every code look blank, so those are not left out here.
        if len(masked) >= MIN_BATCH and (cause := reference.mask_fault(_spread(templates, masked))):
            return cause
        if len(usable) < MIN_BATCH:
            return None
        sample = _spread(templates, usable)
        if batch.first:
            # The input's first batch has passed, and `rare_misfits` notices a change of layout.
            return _as_if(reference.masks.wrong_layout(sample)) or (
                reference.codes.other_encoder(sample) and reference.layout_fault(sample)
            )
        return reference.layout_fault(sample)

    def _orientation_fault(self, batch: _InputBatch, reference: _Reference) -> str | None:
        usable = np.flatnonzero(batch.usable)
        if self._mean_code is None or len(usable) < MIN_BATCH:
            return None
        # Testing every chunk against a mean that shows nothing would only invite a false alarm.
        has_trials_left = len(self._unoriented) < MAX_TRIALS
        if not has_trials_left and min(len(usable), ORIENTED_SAMPLE) <= max(self._unoriented):
            return None
        sample = _spread(batch.records.templates, usable, ORIENTED_SAMPLE)
        shown = self._mean_code().orientation(sample)
        if shown.fault or shown.is_right:
            return _as_if(shown.fault)
        self._unoriented.append(len(sample))
        if self._trial is None or batch.first or not has_trials_left:
            return None
        masks_show_bands = reference.masks.has_shape and UsualMasks(sample).has_shape
        return _as_if(self._trial.fault(sample, try_band_orders=not masks_show_bands))

    def _check(self, batch: _InputBatch) -> None:
        is_first = self._is_new
        if is_first:
            self._check_by_itself(batch)
        reference, templates = self._reference, batch.records.templates
        if reference is None:
            return
        cause = self._batch_fault(batch, reference)
        if not (cause or is_first):
            cause = self._orientation_fault(batch, reference)
        if cause:
            where = f"{batch.name}, from record {batch.first}," if batch.first else batch.name
            raise InputError(f"{where} does not fit {reference.name}: {cause}. {OVERRULE}")
        is_small = batch.first + np.count_nonzero(batch.usable) < MIN_BATCH
        find_misfits = reference.each_misfit if is_small else reference.rare_misfits
        causes = find_misfits(templates, batch.usable)
        inverted = reference.masks.inverted_rows(templates)
        causes |= dict.fromkeys(inverted[batch.usable[inverted]].tolist(), plausibility.INVERTED)
        self._note(batch, reference, causes)

    def _note(self, batch: _InputBatch, reference: _Reference, causes: dict[int, str]) -> None:
        for row, cause in sorted(causes.items()):
            record_id = batch.records.labels.ids[row]
            self._misfits.append((record_id.decode(), f"does not fit {reference.name}: {cause}"))
            if len(self._misfits) == MIN_BATCH:
                raise InputError(
                    f"{batch.name}: {MIN_BATCH} or more records, such as {quoted(record_id)}, do "
                    f"not fit {reference.name}: {cause}. {OVERRULE}"
                )
