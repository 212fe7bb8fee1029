"""Finds the faults that leave a code's texture as it was: its sign, its starting angle, and the
order of its bands.

Such a code looks like any other iris. So it is correlated with the gallery's codes, with both signs
and at every angle at once, to see which way round it agrees best. Real irises share a faint pattern
of lighting and eyelids, so the gallery's mean code serves, with nobody in the batch enrolled. Where
the mean shows nothing, single records serve, if some of the batch's eyes are among them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.formats.fit.layouts import Layout, another_angle, likely_layouts
from gpuiris.formats.texture import signs
from gpuiris.gallery import Gallery

INVERTED_CODES = "the codes are inverted"
UPRIGHT = 1 / 12  # of the circle: a head or a camera may tilt this far
MAX_SAMPLED_BITS = 1 << 25  # lowers the sizes of the samples for large templates

MEAN_RECORDS = 512  # of the gallery, which make its mean code
MIN_EYES = 4  # in a batch. One eye may resemble the mean code by chance.
# In standard deviations of chance. There are many angles and band orders, and one other sign.
SIGN_DEVIATIONS, ANGLE_DEVIATIONS = 4.5, 5.5
CLEARLY_BETTER = 1.3  # times the agreement of the batch as it is
MIN_UPSIDE_DOWN = 32  # records. Fewer may have been presented so, which is for `admit` to find.

TRIED_RECORDS = 2048  # of the gallery
MAX_TRIED_GALLERY = 16_384  # past this, the probes' mates would seldom be among those tried
MIN_PROBES, MAX_PROBES = 8, 32
TRIED_ROWS, TRIED_FREQUENCIES = 20, 32
MIN_MATCHES, MATCH_DEVIATIONS = 3, 7


def sample_size(wanted: int, geometry: Geometry) -> int:
    return min(wanted, MAX_SAMPLED_BITS // geometry.bits)


def _spectra(templates: Templates) -> Array:
    """complex64 (N, rows, frequencies round the eye)."""
    return np.fft.rfft(signs(*templates.unpack()).astype(np.float32))


def _band_orders(geometry: Geometry) -> list[Layout]:
    return [layout for layout in likely_layouts(geometry) if layout.reorders_bands]


@dataclass(frozen=True)
class Orientation:
    """What the mean code shows of a batch: a `fault`, that it `is_right`, or neither."""

    fault: str | None = None
    is_right: bool = False


class MeanCode:
    def __init__(self, sample: Templates) -> None:
        self._geometry = geometry = sample.geometry
        parts = chunks(len(sample), geometry.chunk_rows)
        total = sum(signs(*sample[rows].unpack()).sum(axis=0, dtype=np.int32) for rows in parts)
        power = (np.abs(_spectra(sample[: geometry.chunk_rows // 8])) ** 2).mean(axis=(0, 1))
        # Weak frequencies get more weight, as they add evidence that the strong ones lack.
        # A row's share of set bits gets none: it depends on how masked bits are filled.
        weights = (power + 0.02 * power.max() + 1e-6) ** -0.5
        weights[0] = 0
        self._pattern = (np.fft.rfft(total).conj() * weights).astype(np.complex64)
        self._pattern_power = (np.abs(self._pattern) ** 2).mean(axis=0)

    def _by_angle(self, spectra: Array) -> Array:
        """(N, columns): each one's correlation with the mean code, were it rolled back so far."""
        return np.fft.irfft((spectra * self._pattern).sum(axis=1), self._geometry.columns)

    def _distinct_eyes(self, spectra: Array, total: Array) -> float:
        """About how many eyes `spectra` are of. Captures of one eye add up to a larger `total`
        than those of different eyes do."""
        apart, summed = (
            float((self._pattern_power * np.abs(each) ** 2).sum()) for each in (spectra, total)
        )
        return len(spectra) * apart / max(summed, 1e-9)

    def orientation(self, batch: Templates) -> Orientation:
        spectra, columns = _spectra(batch), batch.columns
        total = spectra.sum(axis=0, keepdims=True)
        eyes, one_deviation = self._distinct_eyes(spectra, total), self._by_angle(spectra).std()
        if eyes < MIN_EYES or not one_deviation:
            return Orientation()
        deviation = one_deviation * len(spectra) / np.sqrt(eyes)  # of the total's correlation
        by_angle = self._by_angle(total)[0] / deviation
        upright = np.abs(np.fft.fftfreq(columns)) <= UPRIGHT
        as_given, turned = by_angle[upright].max(), int(np.abs(by_angle).argmax())
        # Each fault, with the agreement once it is undone, and the least that proves it.
        undone = [(INVERTED_CODES, -by_angle[upright].min(), SIGN_DEVIATIONS)]
        upside_down = abs(turned / columns - 0.5) <= UPRIGHT and by_angle[turned] > 0
        if not upright[turned] and not (upside_down and len(batch) < MIN_UPSIDE_DOWN):
            fault = another_angle(columns - turned)
            fault = fault if by_angle[turned] > 0 else f"{INVERTED_CODES}, and {fault}"
            undone.append((fault, abs(by_angle[turned]), ANGLE_DEVIATIONS))
        for layout in _band_orders(self._geometry):
            reordered = self._by_angle(layout.undo(total))[0] / deviation
            undone.append((layout.fault, reordered[upright].max(), ANGLE_DEVIATIONS))
        fault, best, least = max(undone, key=lambda candidate: candidate[1])
        if best > max(least, CLEARLY_BETTER * as_given):
            return Orientation(fault)
        return Orientation(is_right=bool(as_given > max(SIGN_DEVIATIONS, best)))


class Trial:
    """Looks for a batch's eyes among some of a small gallery's records. For speed, it correlates
    only the strongest frequencies of a few rows."""

    def __init__(self, gallery: Gallery, sample: Templates) -> None:
        """`sample` is a few of the gallery's templates."""
        self._gallery, self._sample = gallery, sample
        rows = gallery.geometry.rows
        self._rows = np.unique(np.linspace(0, rows - 1, min(rows, TRIED_ROWS)).astype(int))

    @cached_property
    def _frequencies(self) -> Array:
        strength = np.abs(_spectra(self._sample)[:, self._rows, 1:]).mean(axis=(0, 1))
        return np.argsort(-strength)[:TRIED_FREQUENCIES] + 1

    def _waves(self, points: int) -> Array:
        """(points round the circle, the real and imaginary part of each frequency)."""
        angles = 2 * np.pi * np.arange(points) / points
        waves = np.exp(-1j * np.outer(angles, self._frequencies)).astype(np.complex64)
        return np.asarray(waves.view(np.float32))

    def _unit_spectra(self, templates: Templates) -> Array:
        """(frequencies, N, rows), of unit length for each template."""
        codes, masks, columns = templates.codes, templates.masks, templates.columns
        bits = signs(*Templates(codes[:, self._rows], masks[:, self._rows], columns).unpack())
        flat = bits.reshape(-1, columns).astype(np.float32) @ self._waves(columns)
        flat = flat.reshape(len(bits), -1)
        flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1e-6)
        return np.asarray(flat.view(np.complex64).reshape(*bits.shape[:2], -1).transpose(2, 0, 1))

    @cached_property
    def _enrolled(self) -> Array:
        """The conjugate spectra, as (frequencies, rows, N)."""
        tried = self._gallery.sample(sample_size(TRIED_RECORDS, self._gallery.geometry))
        parts = [self._unit_spectra(tried[rows]) for rows in chunks(len(tried), 256)]
        return np.ascontiguousarray(np.concatenate(parts, axis=1).conj().transpose(0, 2, 1))

    def _best_matches(self, probes: Templates) -> tuple[Array, Array]:
        """For each probe: its strongest correlation, signed and zero if it is no match; and the
        share of the circle by which it is rotated."""
        points = min(probes.columns, 4 * int(self._frequencies.max()))
        waves = self._waves(points).T
        cross = np.ascontiguousarray(self._unit_spectra(probes)) @ self._enrolled
        peaks, angles = np.zeros((2, len(probes)))
        for probe in range(len(probes)):
            by_angle = np.ascontiguousarray(cross[:, probe].T).view(np.float32) @ waves
            best = max(by_angle.argmax(), by_angle.argmin(), key=lambda i: abs(by_angle.flat[i]))
            if abs(by_angle.flat[best]) > max(0.3, MATCH_DEVIATIONS * by_angle[::4].std()):
                peaks[probe], angles[probe] = by_angle.flat[best], best % points / points
        return peaks, angles

    def fault(self, batch: Templates, try_band_orders: bool) -> str | None:
        """The fault, if several probes match once it is undone, and few do as they are."""
        enrolled = len(self._gallery)
        if not MIN_MATCHES <= enrolled <= MAX_TRIED_GALLERY:
            return None
        count = min(MAX_PROBES, MIN_PROBES * -(-enrolled // TRIED_RECORDS))
        probes = batch[:: max(1, len(batch) // count)][:count]
        peaks, angles = self._best_matches(probes)
        # These few eyes may be upside down, so half a turn counts as no rotation.
        off_axis = np.abs((angles + 0.25) % 0.5 - 0.25) > UPRIGHT
        as_they_are = int(np.count_nonzero((peaks > 0) & ~off_axis))
        least = max(MIN_MATCHES, 3 * as_they_are)
        if np.count_nonzero(peaks < 0) >= least:
            return INVERTED_CODES
        rotated = angles[(peaks > 0) & off_axis]
        if len(rotated) >= least and np.ptp(rotated) < 2 * UPRIGHT:
            return another_angle(round(-np.median(rotated) % 1 * batch.columns))
        for layout in _band_orders(batch.geometry) if try_band_orders else ():
            reordered = Templates(
                layout.undo(probes.codes), layout.undo(probes.masks), batch.columns
            )
            undone, _ = self._best_matches(reordered)
            if np.count_nonzero(np.abs(undone) > np.abs(peaks)) >= least:
                return layout.fault
        return None
