"""Labelled synthetic templates with the statistics of real ones.

An eye is a random complex texture, band-passed along its rings like a log-Gabor filter's output
and correlated from ring to ring. A capture mixes in noise of the same kind, rotates it, covers part
of it with eyelids, and keeps the signs: row 2k is ring k's real part, and row 2k + 1 its imaginary.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuiris.core.progress import track
from gpuiris.core.templates import Array, Geometry, chunks
from gpuiris.core.threads import parallel

CYCLES = 15.0  # the filter's peak, in cycles round the eye
BANDWIDTH = 0.55  # its width in log frequency
EYE_SPREAD = 0.10  # how the peak varies from eye to eye, in log frequency
MIN_WAVELENGTH = 4  # columns
EYELIDS = ((0.25, 1.3), (0.75, 0.7))  # each one's centre, as a share of the circle, and its weight

# Each kind of draw has a separate random stream, so that codes and masks can be made separately.
_TEXTURES, _SHIFTS, _NOISE, _EYELIDS, _DUPLICATES = range(5)


@dataclass(frozen=True)
class Conditions:
    """How good the captures are.

    A capture is cos(angle) * texture + sin(angle) * noise. The angle is log-normal, with median
    `noise` and log-deviation `noise_spread`, except in a share `spoilt` of very noisy captures.
    Each eyelid hides a parabola of the outer rings, whose mean depth as a share of the rings is
    `eyelid_depth`. In a share `closed` of captures, the eye is nearly shut.
    """

    ring_correlation: float
    noise: float
    noise_spread: float
    spoilt: float
    eyelid_depth: float
    closed: float


CLEAN = Conditions(0.46, noise=0.28, noise_spread=0.44, spoilt=0.012, eyelid_depth=0.34, closed=0)
HARD = Conditions(0.73, noise=0.535, noise_spread=0.4, spoilt=0.01, eyelid_depth=0.45, closed=0.004)


@dataclass(frozen=True)
class CaptureMaker:
    """Makes the captures of a list of eyes. `eyes` has the number of each record's true eye."""

    geometry: Geometry
    conditions: Conditions
    eyes: Array
    rotation: int
    seed: int
    visit: int

    @property
    def _rings(self) -> int:
        return -(-self.geometry.rows // 2)

    def _random(self, stream: int, chunk: slice) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, self.visit, chunk.start])

    def _shifts(self, chunk: slice) -> Array:
        """Each capture's rotation, in columns."""
        count = chunk.stop - chunk.start
        draws = self._random(_SHIFTS, chunk).normal(0, self.rotation / 2.5, count)
        shifts: Array = draws.round().clip(-self.rotation, self.rotation)
        return shifts

    def _textures(self, chunk: slice, frequencies: int, peak: float) -> tuple[Array, Array]:
        """Each record's true spectrum, as (rings, frequencies, real and imaginary), and its peak
        frequency. Both depend on the seed and the eye alone."""
        eyes, eye_of_record = np.unique(self.eyes[chunk], return_inverse=True)
        textures = np.empty((len(eyes), self._rings, frequencies, 2), np.float32)
        peaks = np.empty(len(eyes))
        for index, eye in enumerate(eyes.tolist()):
            random = np.random.default_rng([self.seed, _TEXTURES, eye])
            random.standard_normal(dtype=np.float32, out=textures[index])
            peaks[index] = peak * np.exp(EYE_SPREAD * random.standard_normal())
        return textures[eye_of_record], peaks[eye_of_record]

    def _add_noise(self, chunk: slice, textures: Array) -> Array:
        """The captures' complex spectra, as (records, rings, frequencies)."""
        conditions, random, count = self.conditions, self._random(_NOISE, chunk), len(textures)
        angles = conditions.noise * np.exp(conditions.noise_spread * random.standard_normal(count))
        spoilt = random.random(count) < conditions.spoilt
        angles = np.where(spoilt, random.uniform(0.8, 1.4, count), angles)
        mix = np.minimum(angles, 1.5).astype(np.float32)[:, None, None, None]
        noise = random.standard_normal(textures.shape, np.float32)
        mixed: Array = np.cos(mix) * textures + np.sin(mix) * noise
        return mixed.view(np.complex64)[..., 0]

    def codes(self, chunk: slice) -> Array:
        rows, columns = self.geometry.rows, self.geometry.columns
        peak = min(CYCLES, max(1.0, columns / MIN_WAVELENGTH))
        highest = max(1, min(columns // 2, int(peak * np.exp(3.5 * BANDWIDTH))))
        cycles = np.arange(1, highest + 1)
        textures, peaks = self._textures(chunk, len(cycles), peak)
        spectra = self._add_noise(chunk, textures)

        correlation = self.conditions.ring_correlation
        for ring in range(1, self._rings):
            independent = (1 - correlation**2) ** 0.5 * spectra[:, ring]
            spectra[:, ring] = correlation * spectra[:, ring - 1] + independent

        log_gain = -(np.log(cycles / peaks[:, None]) ** 2) / (2 * BANDWIDTH**2)
        phase = -2j * np.pi * cycles * self._shifts(chunk)[:, None] / columns
        spectra *= np.exp(log_gain + phase).astype(np.complex64)[:, None]
        padded = np.zeros((len(spectra), self._rings, max(columns, 2)), np.complex64)
        padded[..., cycles] = spectra
        response = np.fft.ifft(padded)[..., :columns]
        signs = np.stack([response.real > 0, response.imag > 0], axis=2)
        return np.packbits(signs.reshape(len(spectra), -1, columns)[:, :rows], axis=-1)

    def masks(self, chunk: slice) -> Array:
        rows, columns, conditions = self.geometry.rows, self.geometry.columns, self.conditions
        random, count = self._random(_EYELIDS, chunk), chunk.stop - chunk.start
        # Angles are shares of the circle, and depths are shares of the rings from the outside in.
        angles = ((np.arange(columns) - self._shifts(chunk)[:, None]) / columns).astype(np.float32)
        closed = random.random((count, 1)) < conditions.closed
        hidden_depth = np.zeros((count, columns), np.float32)
        for usual_centre, weight in EYELIDS:
            depth = weight * conditions.eyelid_depth * random.gamma(2, 0.5, (count, 1))
            depth = np.where(closed, random.uniform(2, 6, (count, 1)), depth)
            half_width = np.minimum(0.11 + 0.07 * depth, 0.245)
            centre = random.normal(usual_centre, 0.015, (count, 1))
            offset = np.abs((angles - centre + 0.5) % 1 - 0.5)
            eyelid = depth * (1 - (offset / half_width) ** 2)
            hidden_depth = np.maximum(hidden_depth, eyelid, dtype=np.float32)
        row_depth = (1 - (np.arange(rows) // 2 + 0.5) / self._rings).astype(np.float32)
        valid = hidden_depth[:, None, :] < row_depth[:, None]
        valid[:, 0, 0] |= ~valid.any(axis=(1, 2))  # an empty mask could not be enrolled
        return np.packbits(valid, axis=-1)

    def chunks(self, name: str) -> Iterator[Array]:
        """All the packed "codes" or "masks", a chunk at a time."""
        make = self.codes if name == "codes" else self.masks
        all_chunks = chunks(len(self.eyes), max(1, self.geometry.chunk_rows // 2))
        with track(f"Making {name}", len(self.eyes), "templates") as advance:
            for group in chunks(len(all_chunks), 64):
                for bits in parallel(make, all_chunks[group]):
                    advance(len(bits))
                    yield bits


def make_labels(
    count: int, captures: int, duplicates: float, seed: int, visit: int
) -> tuple[dict[str, Array], Array]:
    """The label arrays, and the number of each record's true eye."""
    subject, index_in_subject = np.divmod(np.arange(count), 2 * captures)
    side = index_in_subject // captures
    subjects = -(-count // (2 * captures))
    duplicate_count = min(round(duplicates * subjects), subjects // 2)
    random = np.random.default_rng([seed, _DUPLICATES])
    pairs = random.choice(subjects, (2, duplicate_count), replace=False)
    person = np.arange(subjects)
    person[pairs.max(axis=0)] = pairs.min(axis=0)
    names = np.array([f"s{seed}-{number:06d}" for number in range(subjects)], "S")
    endings = [
        f"-{eye}{visit * captures + capture + 1}" for eye in "LR" for capture in range(captures)
    ]
    labels = {
        "ids": np.strings.add(names[subject], np.array(endings, "S")[index_in_subject]),
        "subjects": names[subject],
        "eyes": np.array([b"L", b"R"])[side],
        "people": names[person[subject]],
    }
    return {name: text.astype(str) for name, text in labels.items()}, 2 * person[subject] + side
