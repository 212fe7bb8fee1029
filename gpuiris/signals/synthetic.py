"""Labelled synthetic templates with the statistics of real ones.

An eye is a random complex texture, band-passed along its rings like a log-Gabor filter's output
and correlated from ring to ring. A capture mixes in noise of the same kind, turns it, lays eyelids
over it, and keeps the signs of the real and imaginary parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuiris.core.checks import require_number
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.core.templates import Array, Geometry, chunks
from gpuiris.core.threads import parallel
from gpuiris.formats.containers import write_npz
from gpuiris.formats.outputs import claim_archive

MAX_TEMPLATES = 100_000_000
CYCLES = 15.0  # the filter's peak, in cycles round the eye
BANDWIDTH = 0.55  # its width in log frequency
EYE_SPREAD = 0.10  # how the peak varies from eye to eye, in log frequency
MIN_WAVELENGTH = 4  # columns


@dataclass(frozen=True)
class Conditions:
    """Noise is an angle between texture and capture, log-normal with a few `spoilt` captures.

    Each lid hides a bump of the outer rings, of exponentially distributed depth with mean `lids`.
    """

    ring_correlation: float
    noise: float
    noise_spread: float
    spoilt: float
    lids: float
    closed: float


CLEAN = Conditions(0.46, noise=0.28, noise_spread=0.44, spoilt=0.012, lids=0.34, closed=0.0)
HARD = Conditions(0.73, noise=0.535, noise_spread=0.40, spoilt=0.01, lids=0.45, closed=0.004)


@dataclass(frozen=True)
class _Population:
    geometry: Geometry
    conditions: Conditions
    eyes: Array  # the true eye of each record
    rotation: int
    seed: int
    visit: int

    def _random(self, purpose: int, some: slice) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose, self.visit, some.start])

    def _shifts(self, some: slice) -> Array:
        draws = self._random(1, some).normal(0, self.rotation / 2.5, some.stop - some.start)
        shifts: Array = draws.round().clip(-self.rotation, self.rotation)
        return shifts

    def codes(self, some: slice) -> Array:
        rows, columns, conditions = self.geometry.rows, self.geometry.columns, self.conditions
        peak = min(CYCLES, max(1.0, columns / MIN_WAVELENGTH))
        cycles = np.arange(1, max(1, min(columns // 2, int(peak * np.exp(3.5 * BANDWIDTH)))) + 1)
        shape = (-(-rows // 2), len(cycles), 2)
        eyes, places = np.unique(self.eyes[some], return_inverse=True)
        textures, peaks = np.empty((len(eyes), *shape), np.float32), np.empty(len(eyes))
        for row, eye in enumerate(eyes.tolist()):
            own = np.random.default_rng([self.seed, 0, eye])
            own.standard_normal(dtype=np.float32, out=textures[row])
            peaks[row] = peak * np.exp(EYE_SPREAD * own.standard_normal())

        random, count = self._random(2, some), len(places)
        angles: Array = conditions.noise * np.exp(
            conditions.noise_spread * random.standard_normal(count)
        )
        angles = np.where(
            random.random(count) < conditions.spoilt, random.uniform(0.8, 1.4, count), angles
        )
        angles = np.minimum(angles, 1.5).astype(np.float32)[:, None, None, None]
        noise = random.standard_normal((count, *shape), np.float32)
        spectra = (np.cos(angles) * textures[places] + np.sin(angles) * noise).view(np.complex64)[
            ..., 0
        ]
        link = conditions.ring_correlation
        for ring in range(1, shape[0]):
            spectra[:, ring] = link * spectra[:, ring - 1] + (1 - link**2) ** 0.5 * spectra[:, ring]
        gain = -(np.log(cycles / peaks[places, None]) ** 2) / (2 * BANDWIDTH**2)
        turn = -2j * np.pi * cycles * self._shifts(some)[:, None] / columns
        spectra *= np.exp(gain + turn).astype(np.complex64)[:, None]
        padded = np.zeros((count, shape[0], max(columns, 2)), np.complex64)
        padded[..., cycles] = spectra
        field = np.fft.ifft(padded)[..., :columns]
        bits = np.stack([field.real > 0, field.imag > 0], axis=2).reshape(count, -1, columns)
        return np.packbits(bits[:, :rows], axis=-1)

    def masks(self, some: slice) -> Array:
        rows, columns, conditions = self.geometry.rows, self.geometry.columns, self.conditions
        random, count = self._random(3, some), some.stop - some.start
        round_the_eye = ((np.arange(columns) - self._shifts(some)[:, None]) / columns).astype(
            np.float32
        )
        closed = random.random((count, 1)) < conditions.closed
        hidden = np.zeros((count, columns), np.float32)
        for centre, weight in ((0.25, 1.3), (0.75, 0.7)):
            depth = weight * conditions.lids * random.gamma(2, 0.5, (count, 1))
            depth = np.where(closed, random.uniform(2, 6, (count, 1)), depth)
            half_width = np.minimum(0.11 + 0.07 * depth, 0.245)
            offset = np.abs(
                (round_the_eye - random.normal(centre, 0.015, (count, 1)) + 0.5) % 1 - 0.5
            )
            hidden = np.maximum(hidden, depth * (1 - (offset / half_width) ** 2), dtype=np.float32)
        outside = (1 - (np.arange(rows) // 2 + 0.5) / -(-rows // 2)).astype(np.float32)
        valid = hidden[:, None, :] < outside[:, None]
        valid[:, 0, 0] |= ~valid.any(axis=(1, 2))
        return np.packbits(valid, axis=-1)

    def chunks(self, name: str) -> Iterator[Array]:
        parts = chunks(len(self.eyes), max(1, self.geometry.chunk_rows // 2))
        with track(f"Making {name}", len(self.eyes), "templates") as advance:
            for some in chunks(len(parts), 64):
                for chunk in parallel(getattr(self, name), parts[some]):
                    advance(len(chunk))
                    yield chunk


def _labels(
    count: int, captures: int, duplicates: float, seed: int, visit: int
) -> tuple[dict[str, Array], Array]:
    """The label arrays, and each record's true eye."""
    subject, within = np.divmod(np.arange(count), 2 * captures)
    side, subjects = within // captures, -(-count // (2 * captures))
    again = min(round(duplicates * subjects), subjects // 2)
    pairs = np.random.default_rng([seed, 4]).choice(subjects, (2, again), replace=False)
    person = np.arange(subjects)
    person[pairs.max(axis=0)] = pairs.min(axis=0)
    names = np.array([f"s{seed}-{number:06d}" for number in range(subjects)], "S")
    endings = [
        f"-{eye}{visit * captures + capture + 1}" for eye in "LR" for capture in range(captures)
    ]
    labels = {
        "ids": np.strings.add(names[subject], np.array(endings, "S")[within]),
        "subjects": names[subject],
        "eyes": np.array([b"L", b"R"])[side],
        "people": names[person[subject]],
    }
    return {name: text.astype(str) for name, text in labels.items()}, 2 * person[subject] + side


def synth(
    output: PathLike | None = None,
    *,
    count: int = 1000,
    captures: int = 1,
    duplicates: float = 0.01,
    hard: bool = False,
    noise: float = 1.0,
    rows: int = 20,
    columns: int = 512,
    rotation: int = 8,
    seed: int = 0,
    visit: int = 0,
    overwrite: bool = False,
) -> dict[str, Array]:
    """Make `count` templates: `captures` of each of a subject's two eyes, in our input format.

    A share `duplicates` of the subjects are an earlier one again; the extra array `people` holds
    the truth. Captures turn by up to `rotation` columns either way. Another `visit` gives new
    captures of the same people. With `output`, the bits are streamed to that `.npz` file and only
    the other arrays are returned.
    """
    require_number("count", count, 1, MAX_TEMPLATES, whole=True)
    require_number("captures", captures, 1, 10_000, whole=True)
    require_number("noise", noise, 0, 10)
    require_number("duplicates", duplicates, 0, 0.5)
    for name, value in (("rotation", rotation), ("seed", seed), ("visit", visit)):
        require_number(name, value, 0, 1 << 31, whole=True)
    geometry = Geometry(rows, columns)
    if output is not None:
        claim_archive(Path(output), overwrite)
    arrays, eyes = _labels(count, captures, duplicates, seed, visit)
    arrays["columns"] = np.array(columns)
    conditions = HARD if hard else CLEAN
    conditions = replace(conditions, noise=noise * conditions.noise)
    population = _Population(geometry, conditions, eyes, rotation, seed, visit)
    if output is None:
        return arrays | {
            name: np.concatenate(list(population.chunks(name))) for name in ("codes", "masks")
        }
    write_npz(
        Path(output), count, {name: population.chunks(name) for name in ("codes", "masks")} | arrays
    )
    return arrays
