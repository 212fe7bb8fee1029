"""How much an inexact method misses: estimated from planted mates, or measured by an audit."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Request
from gpuiris.core.progress import track
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.gallery import Segment
from gpuiris.gallery.store import checksum
from gpuiris.methods.base import ProbeBatch
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.methods.planted import BAND, plant
from gpuiris.methods.sieve import Sieve
from gpuiris.methods.sieve.tuning import found_mates
from gpuiris.search.canaries import CanaryCount
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import batch_size

PLANTED_ROWS = 8192  # of a segment, among which the planted mates are sought
ENOUGH_CANARIES = 1000  # to show a miss rate of 0.1%, which is the cascade's default


def wilson_interval(successes: int, trials: int) -> list[float]:
    """The 95% interval of a rate."""
    if not trials:
        return [0.0, 1.0]
    # SciPy has this, but importing its statistics takes longer than a small search.
    z = NormalDist().inv_cdf(0.975)
    centre, scale = successes + z**2 / 2, trials + z**2
    reach = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4)
    low = (centre - reach) / scale if successes else 0.0
    high = (centre + reach) / scale if successes < trials else 1.0
    return [float(low), float(high)]


def _estimate(planted: int, missed: int) -> dict[str, Any]:
    return {
        "rate": missed / planted if planted else None,
        "interval": wilson_interval(missed, planted),
        "mates": planted,
        "band": BAND,
    }


def _count_found(
    setup: Setup, segment: Segment, rows: int, mates: Templates, originals: Array
) -> int:
    """How many `mates` find the record of their number, among the segment's first `rows`."""
    gallery, backend, method = setup.gallery, setup.backend, setup.method
    goal, stop = replace(setup.goal, top=None), segment.first + rows
    owner = method.indexes(gallery)[-1]
    # Under another search's name, a device evicts this block before any of the run's own.
    block = replace(owner.block(gallery, backend, [segment]), search="planted mates")
    if isinstance(method, Sieve) and method.sifts:
        sifting = method.sifting(gallery, goal)
        spectra = backend.spectra(mates, sifting.basis)
        return int(found_mates(backend, spectra, originals, stop, block, sifting).sum())
    request = Request(mates, goal.scoring, goal.min_keys(len(mates)), np.full(len(mates), stop))
    found = method.queue(ProbeBatch(gallery, backend, goal, request), [block])()
    return int((found.gallery == originals[found.probe]).sum())


def _plant_and_search(setup: Setup, position: int, seed: int) -> tuple[int, int]:
    """How many mates are planted in the segment at `position`, and how many are missed."""
    goal, segment = replace(setup.goal, top=None), setup.gallery.segment(position)
    rows = min(len(segment), PLANTED_ROWS)
    live = np.flatnonzero(segment.valid_bits[:rows])
    if not len(live):
        return 0, 0
    originals = np.random.default_rng(seed).choice(live, batch_size(setup.gallery))
    mates, hits = plant(segment.templates(originals)[originals], setup.backend, goal, seed)
    if not len(hits):
        return 0, 0
    sought = mates[hits.gallery], segment.first + originals[hits.probe]
    return len(hits), len(hits) - _count_found(setup, segment, rows, *sought)


def _remembered_counts(setup: Setup, position: int, seed: int) -> list[int]:
    """As `_plant_and_search`. Once a segment has `PLANTED_ROWS`, its counts outlast appends."""
    gallery, method, goal = setup.gallery, setup.method, setup.goal
    valid_bits = gallery.segment(position).valid_bits[:PLANTED_ROWS]  # a removal changes these
    part = gallery.settled() if len(valid_bits) == PLANTED_ROWS else gallery
    search = (method.name, asdict(method), asdict(goal.scoring), goal.threshold)
    key = (search, position, seed, checksum(valid_bits))
    counts: list[int] = part.remembered(
        "misses", key, lambda: _plant_and_search(setup, position, seed)
    )
    return counts


def estimate_misses(setup: Setup, canaries: CanaryCount) -> dict[str, Any]:
    """The share missed of mates that score within `band` of the threshold: of the run's
    `canaries` if it had enough, and else of mates that are sought in a part of the gallery."""
    if setup.method.exact:
        return {"rate": 0.0, "interval": [0.0, 0.0], "mates": 0, "band": BAND}
    # The sieve sifts its canaries with the sizes of a small search, which are not the run's.
    if canaries.planted >= ENOUGH_CANARIES and not setup.method.sifts:
        return _estimate(canaries.planted, canaries.missed)
    # The oldest and the newest records, with seeds that tuning does not use.
    last = len(setup.gallery.manifest.segments) - 1
    counts = [_remembered_counts(setup, 0, 100), _remembered_counts(setup, last, 101)]
    return _estimate(*map(sum, zip(*counts, strict=True)))


def inherited_misses(
    setup: Setup, earlier_record: Mapping[str, Any], earlier_summary: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """The miss estimate for the pairs that a run takes over from an earlier one. None where they
    were searched exactly, or as this run searches, so that its own estimate covers them."""
    names = ("method", "recall", "options")
    recorded, current = earlier_record["settings"], setup.settings.deciding()
    carried: dict[str, Any] | None = earlier_record.get("inherited_misses")
    # Under the same settings, the sieve may sift in one run and be the cascade in the next.
    sifted = earlier_record["method"].get("rounds")
    alike = not sifted and all(recorded[name] == current[name] for name in names)
    if recorded["method"] == Exhaustive.name or alike:
        return carried
    unknown = {"rate": None, "interval": [0.0, 1.0], "mates": 0, "band": BAND}
    estimate = earlier_summary["estimated_misses"] if earlier_summary else unknown
    return {"inherited_from": recorded["method"]} | worse_misses(estimate, carried)


def worse_misses(estimate: dict[str, Any], other: dict[str, Any] | None) -> dict[str, Any]:
    """The estimate with the higher rate. An unknown rate counts as the highest."""
    estimates = [estimate] if other is None else [estimate, other]
    return max(estimates, key=lambda each: math.inf if each["rate"] is None else each["rate"])


def audited_rows(count: int, start: int, stop: int) -> Array:
    drawn = np.random.default_rng(0).choice(stop - start, min(count, stop - start), replace=False)
    rows: Array = np.sort(start + drawn)
    return rows


def true_matches(setup: Setup, runner: Runner, probes: Templates) -> Hits:
    with track("Auditing", len(probes) * setup.gallery.end, "pairs") as advance:
        hits = find_hits(replace(setup, method=Exhaustive()), probes, runner, advance)
    return hits[setup.goal.matches(hits)]


def audit(probes: int, truth: Array, found: Iterable[Hits]) -> dict[str, Any]:
    """How many of the pairs `truth` (2, count) are among those `found`."""

    def keys(probe: Array, gallery: Array) -> Array:
        joined: Array = probe.astype(np.uint64) << 32 | gallery.astype(np.uint64)
        return joined

    wanted = np.unique(keys(*truth))
    kept = sum(int(np.isin(keys(hits.probe, hits.gallery), wanted).sum()) for hits in found)
    recall = kept / len(wanted) if len(wanted) else None
    interval = wilson_interval(kept, len(wanted))
    return {
        "probes": probes,
        "matches": len(wanted),
        "found": kept,
        "recall": recall,
        "interval": interval,
    }
