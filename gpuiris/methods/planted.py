"""Artificial mates that only just match, for tuning an inexact method and measuring misses.

A mate is its original with parts replaced by an impostor's, under another record's mask, and
rotated. Real noise spares a code's stable bits, and this does not, so it errs on the hard side.
"""

from dataclasses import replace

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.methods.base import Goal

BAND = 0.04  # mates' scores spread over this much below the threshold
PATCH_BYTES = 4
MOST_WARP = 1 / 50  # of a turn
LEAST_KEPT_WARPED = 0.7


def least_agreement(scoring: Scoring, threshold: Array | float, valid: Array) -> Array:
    """The m = n - 2d at which a pair with `valid` bits in common scores `threshold`."""
    scale = np.sqrt(valid * float(scoring.geometry.bits)) if scoring.normalised else valid
    agreement: Array = (1 - 2 * threshold) * scale
    return agreement


def _kept_bits(
    like: Templates, shares: Array, speckled: bool, random: np.random.Generator
) -> Array:
    count, rows, row_bytes = like.codes.shape
    limits = np.clip(256 * shares, 0, 255).astype(np.uint8)[:, None, None]
    if speckled:
        kept = np.empty_like(like.codes)
        for chunk in chunks(count, like.geometry.chunk_rows):
            draws = random.integers(0, 256, (len(limits[chunk]), rows, 8 * row_bytes), np.uint8)
            kept[chunk] = np.packbits(draws <= limits[chunk], axis=-1)
        return kept
    patches = (
        random.integers(0, 256, (count, rows, row_bytes // PATCH_BYTES + 1), np.uint8) <= limits
    )
    return np.repeat(patches * np.uint8(0xFF), PATCH_BYTES, axis=-1)[..., :row_bytes]


def _unrotated_mates(
    originals: Templates, goal: Goal, speckled: bool, random: np.random.Generator
) -> Templates:
    scoring, count = goal.scoring, len(originals)
    # Rotated far round, a donor is an impostor even if it is a copy of the original.
    donors = originals[random.permutation(count)].rotated(originals.columns // 3).codes
    masks = originals.masks[random.permutation(count)]
    valid = np.maximum(count_bits(masks & originals.masks), 1)
    aims = goal.threshold - random.uniform(-BAND / 4, 5 * BAND / 4, count)
    kept = _kept_bits(originals, least_agreement(scoring, aims, valid) / valid, speckled, random)
    return Templates(originals.codes & kept | donors & ~kept, masks, originals.columns)


def _rotate_in_place(mates: Templates, shifts: Array) -> None:
    for shift in np.unique(shifts):
        rotated = mates[shifts == shift].rotated(shift)
        mates.codes[shifts == shift], mates.masks[shifts == shift] = rotated.codes, rotated.masks


def _within_band(matches: Hits, goal: Goal) -> Hits:
    return matches[goal.scoring.score(matches.differing, matches.valid) >= goal.threshold - BAND]


def _rotated_and_scored(
    originals: Templates,
    mates: Templates,
    backend: Backend,
    goal: Goal,
    random: np.random.Generator,
) -> tuple[Templates, Hits]:
    scoring, count = goal.scoring, len(originals)
    _rotate_in_place(mates, random.choice(scoring.shifts, count))
    pairs = np.array([np.arange(count)] * 2)
    hits = backend.score_pairs(originals, mates, pairs, scoring, np.full(count, goal.min_key))
    return mates, _within_band(hits.by_pair(), goal)


def plant(
    originals: Templates, backend: Backend, goal: Goal, seed: int, speckled: bool = False
) -> tuple[Templates, Hits]:
    """One attempt at a mate for each original, and the hits of those that landed in the band.

    Replaced parts are patches along a row, which keep the code's texture; or, if `speckled`,
    single bits. In the hits the original is the probe, and both rows are the same.
    """
    random = np.random.default_rng(seed)
    mates = _unrotated_mates(originals, goal, speckled, random)
    return _rotated_and_scored(originals, mates, backend, goal, random)


def plant_warped(
    originals: Templates, backend: Backend, goal: Goal, seed: int
) -> tuple[Templates, Hits]:
    """As `plant`, for mates whose rotation varies round the eye, as from a pupil's centre that is
    misplaced. They keep more of their original, and few land in the band."""
    random, count = np.random.default_rng(seed), len(originals)
    donors = originals[random.permutation(count)].rotated(originals.columns // 3).codes
    kept = _kept_bits(originals, random.uniform(LEAST_KEPT_WARPED, 1, count), False, random)
    masks = originals.masks[random.permutation(count)]
    straight = Templates(originals.codes & kept | donors & ~kept, masks, originals.columns)
    angles = 2 * np.pi * (np.arange(kept.shape[2]) / kept.shape[2] + random.random((count, 1)))
    amplitudes = random.uniform(0, MOST_WARP * originals.columns, (count, 1))
    shifts = np.rint(amplitudes * np.sin(angles)).astype(int)  # for each byte of a row
    mates = Templates(np.zeros_like(kept), np.zeros_like(kept), originals.columns)
    for shift in np.unique(shifts):
        rows = np.flatnonzero((shifts == shift).any(axis=1))
        rotated, chosen = straight[rows].rotated(shift), (shifts[rows] == shift)[:, None]
        mates.codes[rows] |= rotated.codes * chosen
        mates.masks[rows] |= rotated.masks * chosen
    return _rotated_and_scored(originals, mates, backend, goal, random)


def plant_without_backend(
    originals: Templates, goal: Goal, seed: int, most: int
) -> tuple[Templates, Hits]:
    """Up to `most` mates that landed in the band, for testing a backend, and a hit for each.

    In the hits the original is the probe. Each pair is scored only at the shift that it was
    planted with, so a search may find a better score, but never a worse one.
    """
    random, rows = np.random.default_rng(seed), np.arange(len(originals))
    mates = _unrotated_mates(originals, goal, False, random)
    common = mates.masks & originals.masks
    differing = count_bits((mates.codes ^ originals.codes) & common)
    shifts = random.choice(goal.scoring.shifts, len(rows))
    hits = Hits.of(rows, rows, differing, count_bits(common), shifts)
    hits = _within_band(hits[goal.matches(hits)], goal)[:most]
    mates = mates[hits.gallery]
    _rotate_in_place(mates, hits.shift)
    return mates, replace(hits, gallery=np.arange(len(hits)))
