"""Artificial mates that only just match, for tuning an inexact method and estimating its misses.

A mate is its original with parts replaced by an impostor's, under another record's mask, and
rotated. Real noise spares a code's stable bits, and this does not, so it errs on the hard side.
"""

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, chunks, count_bits
from gpuiris.methods.base import Goal

BAND = 0.04  # mates' scores spread over this much below the threshold
PATCH_BYTES = 4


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


def plant(
    originals: Templates, backend: Backend, goal: Goal, seed: int, speckled: bool = False
) -> tuple[Templates, Hits]:
    """One attempt at a mate for each original, and the hits of those that landed in the band.

    Replaced parts are patches along a row, which keep the code's texture; or, if `speckled`,
    single bits. In the hits the original is the probe, and both rows are the same.
    """
    random, scoring, count = np.random.default_rng(seed), goal.scoring, len(originals)
    # Rotated far round, a donor is an impostor even if it is a copy of the original.
    donors = originals[random.permutation(count)].rotated(originals.columns // 3).codes
    masks = originals.masks[random.permutation(count)]
    valid = np.maximum(count_bits(masks & originals.masks), 1)
    aims = goal.threshold - random.uniform(-BAND / 4, 5 * BAND / 4, count)
    kept = _kept_bits(originals, least_agreement(scoring, aims, valid) / valid, speckled, random)
    mates = Templates(originals.codes & kept | donors & ~kept, masks, originals.columns)
    shifts = random.choice(scoring.shifts, count)
    for shift in np.unique(shifts):
        rotated = mates[shifts == shift].rotated(shift)
        mates.codes[shifts == shift], masks[shifts == shift] = rotated.codes, rotated.masks
    pairs = np.array([np.arange(count)] * 2)
    hits = backend.score_pairs(
        originals, mates, pairs, scoring, np.full(count, goal.min_key)
    ).by_pair()
    return mates, hits[scoring.score(hits.differing, hits.valid) >= goal.threshold - BAND]
