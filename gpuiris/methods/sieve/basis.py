"""The sieve's index: spectra, on components that are fitted to a sample of the gallery."""

import base64
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.backends.spectra import COMPONENTS, MAX_BITS, Basis
from gpuiris.core.templates import Array, Geometry, Templates, chunks
from gpuiris.gallery import Gallery
from gpuiris.gallery.store import fingerprint
from gpuiris.methods.base import Method

SAMPLE = 2048
MAX_ROWS = 256
# Each component is divided by its power to this exponent. At 0 the strongest few would decide the
# buckets, and impostors would meet more often. At 0.5 all count alike, and real mates, which
# agree best in the strongest, would meet less often.
WHITENING = 0.25
# The deviation, in radians, of a rotation that varies round the eye. It blurs the phase of high
# frequencies, so low ones are preferred. A larger value would lose more mates to reflections.
WOBBLE = 1 / 40


def _usable_frequencies(geometry: Geometry) -> int:
    """Those above zero and below half the columns, whose components have two parts."""
    return (geometry.columns - 1) // 2


def has_spectrum(geometry: Geometry) -> bool:
    enough = geometry.rows * _usable_frequencies(geometry) >= COMPONENTS
    return enough and geometry.rows <= MAX_ROWS and geometry.bits <= MAX_BITS


def fit_basis(sample: Templates) -> str:
    """The principal components of the rows at each frequency, and of all those the strongest
    after `WOBBLE`. The text holds their frequencies and then their mixes."""
    geometry, usable = sample.geometry, _usable_frequencies(sample.geometry)
    covariances = np.zeros((usable, geometry.rows, geometry.rows), np.complex128)
    for chunk in chunks(len(sample), geometry.chunk_rows):
        codes, masks = sample[chunk].unpack()
        waves = np.fft.rfft((2 * codes.astype(np.float32) - 1) * masks)[..., 1 : usable + 1]
        by_frequency = np.ascontiguousarray(waves.T)
        covariances += by_frequency @ by_frequency.conj().swapaxes(1, 2)
    powers, vectors = np.linalg.eigh(covariances)
    coherence = np.exp(-((WOBBLE * np.arange(1, usable + 1)) ** 2) / 2)
    strongest = np.sort(np.argsort(-powers * coherence[:, None] ** 2, None, "stable")[:COMPONENTS])
    frequency, vector = np.unravel_index(strongest, powers.shape)
    power = np.maximum(powers[frequency, vector], 1e-3 * powers.max() + 1e-9)
    weights = np.sqrt(coherence[frequency]) / power**WHITENING
    mixes = vectors[frequency, :, vector].conj() * weights[:, None]
    parts = np.stack([mixes.real, mixes.imag], axis=-1)
    whole = np.rint(127 * parts / np.abs(parts).max()).astype(np.int8)
    return base64.b64encode((frequency + 1).astype("<u2").tobytes() + whole.tobytes()).decode()


def _sample(gallery: Gallery) -> Templates:
    """The same numbers whatever has been removed, since a new basis needs a new index."""
    drawn = np.random.default_rng(2).choice(gallery.end, min(SAMPLE, gallery.end), replace=False)
    return gallery.templates(drawn)


@dataclass(frozen=True)
class SpectrumIndex(Method):
    """Each record's spectrum, on the basis that `fit_basis` wrote as `text`."""

    name = "sieve"

    geometry: Geometry
    text: str

    @classmethod
    def of(cls, gallery: Gallery) -> "SpectrumIndex":
        def fitted() -> SpectrumIndex:
            part = gallery.settled()
            text = part.remembered("basis", None, lambda: fit_basis(_sample(part)))
            return cls(gallery.geometry, text)

        return gallery.derived("basis", fitted)

    @cached_property
    def basis(self) -> Basis:
        content = base64.b64decode(self.text)
        frequencies = np.frombuffer(content, "<u2", COMPONENTS).astype(np.int64)
        mixes = np.frombuffer(content, np.int8, offset=2 * COMPONENTS)
        return Basis(self.geometry, frequencies, mixes.reshape(COMPONENTS, self.geometry.rows, 2))

    @cached_property
    def index_settings(self) -> Any:
        return fingerprint(self.text)

    def build(self, templates: Templates, backend: Backend) -> dict[str, Array]:
        return {"spectra": backend.spectra(templates, self.basis)}
