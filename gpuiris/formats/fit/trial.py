"""Tries a few probes against the gallery in the layouts that leave the texture as it was.

Inverted codes, reversed bands and another starting angle look like any other iris. They show only
when enrolled eyes among the probes match after the fault is undone, and not before. The trial
correlates the strongest frequencies of a few rows, which covers all angles and both signs at once.
"""

from functools import cached_property

import numpy as np

from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.formats.fit.layouts import another_angle, likely_layouts
from gpuiris.formats.texture import signs
from gpuiris.gallery import Gallery

MAX_ENROLLED = 2048  # records of the gallery that are tried
MIN_PROBES, MAX_PROBES = 8, 32
MAX_GALLERY = 16_384  # past this, the probes' mates would seldom be among those tried
MAX_TRIED_BITS = 1 << 25  # lowers MAX_ENROLLED for large templates
ROWS, FREQUENCIES = 20, 32
MIN_MATCHES = 3
MATCH_DEVIATIONS = 7  # of the correlation of unrelated templates
UPRIGHT = 1 / 8  # of the circle. An eye that is upside down is one that `admit` must find.


class Trial:
    def __init__(self, gallery: Gallery, sample: Templates) -> None:
        """`sample` is a few of the gallery's templates."""
        self._gallery, self._sample = gallery, sample
        rows = gallery.geometry.rows
        self._rows = np.unique(np.linspace(0, rows - 1, min(rows, ROWS)).astype(int))

    @cached_property
    def _frequencies(self) -> Array:
        spectra = np.fft.rfft(signs(*self._sample.unpack())[:, self._rows])
        return np.argsort(-np.abs(spectra[..., 1:]).mean(axis=(0, 1)))[:FREQUENCIES] + 1

    def _waves(self, points: int) -> Array:
        """complex64 (points round the circle, frequencies)."""
        angles = 2 * np.pi * np.arange(points) / points
        return np.asarray(np.exp(-1j * np.outer(angles, self._frequencies)), np.complex64)

    def _spectra(self, bits: Array) -> Array:
        """(frequencies, N, rows) of unit length for each template, from `signs` of the rows."""
        count, rows, columns = bits.shape
        flat = bits.reshape(-1, columns).astype(np.float32) @ self._waves(columns).view(np.float32)
        flat = flat.reshape(count, -1)
        flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-6)
        return np.asarray(flat.view(np.complex64).reshape(count, rows, -1).transpose(2, 0, 1))

    @cached_property
    def _enrolled(self) -> Array:
        """The conjugate spectra, as (frequencies, rows, N)."""
        sample = self._gallery.sample(
            min(MAX_ENROLLED, MAX_TRIED_BITS // self._gallery.geometry.bits)
        )
        tried = Templates(sample.codes[:, self._rows], sample.masks[:, self._rows], sample.columns)
        parts = [self._spectra(signs(*tried[rows].unpack())) for rows in chunks(len(tried), 256)]
        return np.ascontiguousarray(np.concatenate(parts, axis=1).conj().transpose(0, 2, 1))

    def _best_matches(self, bits: Array) -> tuple[Array, Array]:
        """For each probe: its strongest correlation, signed and zero if it is no match; and the
        share of the circle by which it is rotated."""
        points = min(bits.shape[2], 4 * int(self._frequencies.max()))
        waves = self._waves(points).view(np.float32).T
        cross = np.ascontiguousarray(self._spectra(bits[:, self._rows])) @ self._enrolled
        peaks, angles = np.zeros((2, len(bits)))
        for probe in range(len(bits)):
            by_angle = np.ascontiguousarray(cross[:, probe].T).view(np.float32) @ waves
            best = max(by_angle.argmax(), by_angle.argmin(), key=lambda i: abs(by_angle.flat[i]))
            if abs(by_angle.flat[best]) > max(0.3, MATCH_DEVIATIONS * by_angle[::4].std()):
                peaks[probe], angles[probe] = by_angle.flat[best], best % points / points
        return peaks, angles

    def wrong_layout(self, batch: Templates, try_row_orders: bool) -> str | None:
        """The fault, if several probes match once it is undone, and few do as they are."""
        enrolled = len(self._gallery)
        if not MIN_MATCHES <= enrolled <= MAX_GALLERY:
            return None
        count = min(MAX_PROBES, MIN_PROBES * -(-enrolled // MAX_ENROLLED))
        bits = signs(*batch[:: max(1, len(batch) // count)][:count].unpack())
        peaks, angles = self._best_matches(bits)
        off_axis = np.abs((angles + 0.25) % 0.5 - 0.25) > UPRIGHT
        as_they_are = int(np.count_nonzero((peaks > 0) & ~off_axis))
        least = max(MIN_MATCHES, 3 * as_they_are)
        if np.count_nonzero(peaks < 0) >= least:
            return "the codes are inverted"
        rotated = angles[(peaks > 0) & off_axis]
        if len(rotated) >= least and np.ptp(rotated) < UPRIGHT:
            return another_angle(round(-np.median(rotated) % 1 * batch.columns))
        for layout in likely_layouts(batch.geometry) if try_row_orders else ():
            if layout.hidden and least <= len(bits):
                undone, _ = self._best_matches(layout.undo(bits))
                if np.count_nonzero(np.abs(undone) > np.abs(peaks)) >= least:
                    return layout.fault
        return None
