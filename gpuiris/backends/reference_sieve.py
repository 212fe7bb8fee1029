"""The sieve's two primitives on the `numpy` backend. Every float here holds an exact integer."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.spectra import (
    COMPONENTS,
    DIMENSIONS,
    DIRECTION_BITS,
    LENGTH,
    MAGNITUDE_SHIFT,
    MAX_MAGNITUDE,
    PEAK_LIMIT,
    SIGN_BITS,
    TURN_SHIFT,
    Basis,
    Candidates,
    ProbeSpectra,
    Scramble,
    Sifting,
    stored_spectra,
)
from gpuiris.core.templates import Array, Templates, chunks, count_bits, index_in_run

RECORDS_AT_ONCE, PAIRS_AT_ONCE = 1024, 1 << 15


def _complex(parts: Array) -> Array:
    """From real and imaginary parts in turn along the last axis."""
    return parts.astype(np.float64, order="C").view(np.complex128)


def _without_peaks(values: Array) -> Array:
    parts = values.reshape(len(values), COMPONENTS, 2)
    magnitudes = np.floor(np.sqrt(np.square(parts.astype(np.int64)).sum(axis=2, keepdims=True)))
    limits = PEAK_LIMIT * magnitudes.sum(axis=1, keepdims=True) // COMPONENTS
    scales = np.minimum(limits / np.maximum(magnitudes, 1), 1)
    return np.asarray(np.rint(parts * scales).reshape(values.shape))


def spectra(templates: Templates, basis: Basis) -> Array:
    waves, mixes = basis.waves.reshape(templates.columns, -1), _complex(basis.mixes)[..., 0]
    out = np.empty((len(templates), DIMENSIONS), np.int8)
    for chunk in chunks(len(templates), templates.geometry.chunk_rows):
        codes, masks = templates[chunk].unpack()
        sums = _complex((2 * codes.astype(np.float32) - 1) * masks @ waves.astype(np.float32))
        components = np.einsum("nrk,kr->nk", sums[..., basis.wave_of], mixes, order="C")
        values = _without_peaks(components.view(np.float64))
        squares = np.square(values.astype(np.int64)).sum(axis=1, keepdims=True)
        out[chunk] = np.rint(values * (LENGTH / np.sqrt(np.maximum(squares, 1)))).clip(-127, 127)
    return out


class _Entries(NamedTuple):
    """One for each bucket that a version enters."""

    bucket: Array
    record: Array
    version: Array
    signs: Array


def _entries(spectra: Array, records: Array, scramble: Scramble, sifting: Sifting) -> _Entries:
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 9)
    re, im = (spectra[records, None, part::2].repeat(2, axis=-1) for part in (0, 1))
    turned = re * scramble.weights[..., 0] + im * scramble.weights[..., 1]
    turned = turned + (1 << TURN_SHIFT - 1) >> TURN_SHIFT
    shuffled = turned[..., np.argsort(scramble.order)].reshape(-1, DIMENSIONS)
    values = (shuffled.astype(np.float32) @ hadamard).astype(np.int32)
    lists = values.reshape(-1, 2, DIMENSIONS // 2)[..., : sifting.size]
    magnitudes = np.minimum(np.abs(lists) >> MAGNITUDE_SHIFT, MAX_MAGNITUDE)
    keys = magnitudes << DIRECTION_BITS | 2 * np.arange(sifting.size) | (lists < 0)
    directions = np.sort(keys)[..., ::-1] % (1 << DIRECTION_BITS)
    firsts, seconds = (directions[:, which, ranks] for which, ranks in enumerate(sifting.ranks))
    lines = np.flatnonzero(magnitudes[:, 0].any(axis=1))  # a spectrum of zeros enters no bucket
    buckets = (firsts * 2 * sifting.size + seconds)[lines].ravel()
    lines = lines.repeat(sifting.copies)
    place, version = np.divmod(lines, len(scramble.weights))
    return _Entries(buckets, records[place], version, np.packbits(values < 0, axis=1)[lines])


def _round(probes: ProbeSpectra, rows: Array, first: int, sifting: Sifting, number: int) -> Array:
    """(2, count): the probes and record numbers that pass in one round, with repeats."""
    spectra, turns = np.concatenate(probes.pieces), _complex(sifting.turns)[..., 0]
    for_probes, for_rows = sifting.scrambles(number)
    every_row, searching = np.arange(len(rows)), np.flatnonzero(probes.searching)
    pieces = [
        _entries(rows, every_row[chunk], for_rows, sifting)
        for chunk in chunks(len(rows), RECORDS_AT_ONCE)
    ]
    theirs = _Entries(*map(np.concatenate, zip(*pieces, strict=True)))
    order, passed = np.argsort(theirs.bucket), [np.empty((2, 0), np.int64)]
    for chunk in chunks(len(searching), RECORDS_AT_ONCE):
        ours = _entries(spectra, searching[chunk], for_probes, sifting)
        starts, stops = np.searchsorted(theirs.bucket[order], [ours.bucket, ours.bucket + 1])
        met = np.repeat(np.arange(len(starts)), stops - starts)
        others = order[starts[met] + index_in_run(met)]
        for part in chunks(len(met), PAIRS_AT_ONCE):
            a, b = met[part], others[part]
            differing = count_bits((ours.signs[a] ^ theirs.signs[b])[:, : SIGN_BITS // 8])
            wanted = first + theirs.record[b] < probes.first_stop + ours.record[a]
            a, b = (side[wanted & (differing <= sifting.most_differing)] for side in (a, b))
            probe, row = ours.record[a], theirs.record[b]
            turn = turns[ours.version[a] * sifting.row_versions + theirs.version[b]]
            correlation = (_complex(spectra[probe]) * turn * _complex(rows[row]).conj()).real.sum(1)
            passed.append(
                np.array([probe, first + row])[:, correlation >= sifting.least_correlation]
            )
    return np.concatenate(passed, axis=1)


def sift(
    probes: ProbeSpectra, blocks: Sequence[Block], sifting: Sifting, advance: Callable[[int], None]
) -> Candidates:
    pairs = np.empty((2, 0), np.int64)
    for block in blocks:
        if met := probes.rows_met(block.first, len(block)):
            rows = np.concatenate(stored_spectra(block, met))
            for number in sifting.rounds:
                passed = _round(probes, rows, block.first, sifting, number)
                pairs = np.unique(np.concatenate([pairs, passed], axis=1), axis=1)
                advance(met)
    overfull = np.bincount(pairs[0], minlength=len(probes)) > sifting.slots
    return Candidates(pairs[:, ~overfull[pairs[0]]], np.flatnonzero(overfull))
