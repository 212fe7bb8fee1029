"""The sieve's primitives on every backend, against the reference and against their meaning."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import emulated

from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.protocol import NO_STOP
from gpuiris.backends.reference import NumpyBackend
from gpuiris.backends.spectra import FULL_CORRELATION, LENGTH, ProbeSpectra, Sifting
from gpuiris.core.templates import Templates
from gpuiris.gallery.store import Store
from gpuiris.methods.sieve.basis import SpectrumIndex, fit_basis

REFERENCE = NumpyBackend()


def textured(count, rows=8, columns=125):
    random = np.random.default_rng(0)
    codes = (random.random((count, rows, columns)) < 0.15).cumsum(axis=-1) % 2 == 1
    return Templates.pack(codes, random.random(codes.shape) < 0.9)


def basis_of(templates):
    return SpectrumIndex(templates.geometry, fit_basis(templates)).basis


def block(templates, spectra, first=0):
    index = Store({"spectra": spectra})
    return Block([MemoryPart(templates, first)], index_of=lambda part: index)


def sifted(backend, probes, blocks, sifting):
    pairs, overfull = backend.sift(probes, blocks, sifting, lambda rows: None)
    assert (np.diff(pairs[0]) >= 0).all()
    return sorted(pairs.T.tolist()), overfull.tolist()


@pytest.fixture(scope="module")
def case():
    """200 records, of which one is removed and the last 60 are copies, rotated or not."""
    originals = textured(140)
    copies = [originals[:25].rotated(5), originals[25:50].rotated(-3), originals[[60] * 10]]
    templates = Templates.join([originals, *copies]).hiding(np.arange(200) == 7)
    basis = basis_of(originals)
    least = FULL_CORRELATION // 8
    sifting = Sifting(basis, 6, 3, 2, 20, (7, 3, 1), range(3, 5), 200, least, 8)
    return templates, REFERENCE.spectra(templates, basis), sifting


@pytest.mark.parametrize("shape", [(8, 125), (1, 1100)])
def test_spectra_equal_the_reference(backend, shape):
    templates = textured(70, *shape).hiding(np.arange(70) == 3)
    basis = basis_of(templates)
    spectra = backend.spectra(templates, basis)
    assert np.array_equal(spectra, REFERENCE.spectra(templates, basis))
    lengths = np.linalg.norm(spectra, axis=1)
    assert lengths[3] == 0 and np.allclose(np.delete(lengths, 3), LENGTH, rtol=0.01)


def test_a_reflection_does_not_swamp_the_spectrum(backend):
    clean = textured(70, 20, 512)
    codes, masks = clean.unpack()
    codes[..., 100:330] = True
    basis, spoiled = basis_of(clean), Templates.pack(codes, masks)
    spectra = backend.spectra(spoiled, basis)
    assert np.array_equal(spectra, REFERENCE.spectra(spoiled, basis))
    correlations = (spectra / LENGTH * backend.spectra(clean, basis) / LENGTH).sum(axis=1)
    assert correlations.mean() > 0.57  # 0.55 if the peaks are not limited


def check_sifting(backend, case):
    templates, spectra, sifting = case
    blocks = [
        block(templates[rows], spectra[rows], 1000 + rows.start) for rows in np.s_[0:67, 67:200]
    ]
    probes = ProbeSpectra([spectra[120:150], spectra[150:]], np.arange(80) != 22, 1120)
    pairs, overfull = found = sifted(backend, probes, blocks, sifting)
    assert found == sifted(REFERENCE, probes, blocks, sifting)
    mates = [[20 + row, 1000 + row] for row in range(50) if row not in (2, 7)]
    assert all(mate in pairs for mate in mates) and len(pairs) > len(mates) + 30
    assert all(number < 1120 + probe and probe != 22 and number != 1007 for probe, number in pairs)
    assert {78, 79} <= set(overfull) and not {probe for probe, _ in pairs} & set(overfull)


def test_the_host_backends_sift_alike(case):
    from gpuiris.backends.cpu import CpuBackend

    check_sifting(CpuBackend(), case)


def test_each_route_sifts_as_the_reference(cuda, case):
    check_sifting(cuda, case)


def test_a_very_full_bucket_goes_in_small_steps_on_a_card(case):
    templates, spectra, sifting = case
    copies, sifting = np.zeros(400, int), replace(sifting, widths=(1,), rounds=range(1), slots=2)
    sifting = replace(sifting, max_shift=0, probe_versions=1, row_versions=1)
    rows = np.concatenate([copies, [1]])
    probes = ProbeSpectra([spectra[rows]], np.ones(401, bool), NO_STOP)
    card = emulated(free_bytes=8 << 20)
    found = sifted(card, probes, [block(templates[rows], spectra[rows])], sifting)
    assert found == ([[400, 400]], list(range(400)))
    assert card.device.cupy.launched.count("hold") > 1
