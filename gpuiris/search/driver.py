"""Drives a search to its end: the part that `identify` and `dedup` share."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpuiris.core.errors import BackendError, ClusterError
from gpuiris.core.progress import duration, log, track
from gpuiris.core.provenance import Provenance
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.core.version import VERSION
from gpuiris.methods.base import Workload
from gpuiris.search.artefacts import Fetch
from gpuiris.search.canaries import (
    CanaryCount,
    canaries_wanted,
    judge_canaries,
    plant_canaries,
    search_canaries,
)
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.coverage import RemovalWatch, reconcile_hits
from gpuiris.search.crowds import Crowds
from gpuiris.search.decoys import search_decoys
from gpuiris.search.recall import audit, audited_rows, estimate_misses, true_matches, worse_misses
from gpuiris.search.runners import Runner
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ProbeRange, pairs_per_second, ranges_of_probes

LONG_SECONDS = 3600
TIMED_FROM_BITS = 1e13  # bit comparisons; no backend needs an hour for fewer


def _exhaustive_rate(setup: Setup) -> float:
    """How many pairs this machine's backend searches in a second."""
    scoring, capacity = setup.goal.scoring, setup.backend.capacity
    if capacity.resident_bytes:  # a sample would not fill a device, whose kernels have been timed
        return pairs_per_second(setup.goal, setup.method, capacity)
    # Rotated by half, the probes are impostors, as nearly all of a real search's are.
    sample = setup.gallery.sample(min(8192, max(16, (1 << 27) // scoring.geometry.bits)))
    probes = sample[: len(sample) // 32 + 1].rotated(sample.columns // 2)
    for _ in range(2):  # the first pass may compile
        started = time.perf_counter()
        setup.backend.scan(
            probes, sample, slice(0, len(sample)), scoring, np.full(len(probes), setup.goal.min_key)
        )
    return max(1, len(probes) * len(sample)) / (time.perf_counter() - started)


def warn_if_long(setup: Setup, pairs: int) -> None:
    scoring = setup.goal.scoring
    bits = len(scoring.shifts) * scoring.geometry.bits
    if setup.method.name != "exhaustive" or pairs * bits < TIMED_FROM_BITS:
        return
    seconds = pairs / _exhaustive_rate(setup)
    if seconds > LONG_SECONDS:
        log.warning(
            f"An exhaustive search of {pairs:.3g} pairs will take about {duration(seconds)} on "
            f"this machine's {setup.backend.name} backend. --method cascade is usually many times "
            "faster, and keeps 99.9% of the matches."
        )


def advance_to_end(
    setup: Setup,
    runner: Runner,
    checkpoint: Checkpoint,
    batches: Sequence[ProbeRange],
    kept: Callable[[Hits], Hits] = lambda hits: hits,
) -> None:
    """Search `batches`, and keep what is finished if anything interrupts. Only the hits that
    are `kept` reach the checkpoint."""
    pairs = sum(batch.pairs(setup.gallery) for batch in batches)
    warn_if_long(setup, pairs)
    removals = RemovalWatch(setup.gallery, checkpoint)
    pairs_before, last_finish = checkpoint.work["pairs"], time.perf_counter_ns()
    try:
        with track("Searching", pairs_before + pairs, "pairs", pairs_before) as advance:
            for batch, outcome in runner.run(setup, batches, advance):
                now = time.perf_counter_ns()
                work = outcome.work + Counter(nanoseconds=now - last_finish)
                last_finish = now
                removals.look()
                checkpoint.add(batch.stop, kept(outcome.hits), work)
    except (BackendError, ClusterError):
        checkpoint.save()
        raise
    except KeyboardInterrupt:
        checkpoint.save()
        if checkpoint.folder:
            log.warning("Stopped. To go on from here, repeat the command with --resume.")
        raise


def announce(setup: Setup, pairs: int) -> dict[str, Any]:
    """State the threshold, and return that for the summary."""
    described = setup.threshold.describe(pairs)
    expected = described["expected_false_pairs"]
    if expected is not None:
        outlook = f"expect about {expected:.2g} false pairs (extrapolated)"
    elif setup.threshold.calibration.eyes:
        outlook = "too few distinct eyes to say how many false pairs to expect"
    else:
        outlook = "the gallery is not calibrated, so the false pairs to expect are unknown"
    source = described["threshold_source"]
    log.info(
        f"Threshold: {setup.settings.score} score {setup.threshold.value}, {source}; {outlook}"
    )
    return described


def summarise(
    setup: Setup, runner: Runner, checkpoint: Checkpoint, provenance: Provenance
) -> dict[str, Any]:
    scoring, work = setup.goal.scoring, checkpoint.work.copy()
    seconds = work.pop("nanoseconds", 0) / 1e9
    baseline = work["pairs"] * len(scoring.shifts) * scoring.geometry.bits
    canaries = CanaryCount(**checkpoint.record.get("canaries", {}))
    return {
        "version": VERSION,
        "gallery": str(setup.gallery.path),
        "time": provenance.time,
        "user": provenance.user,
        "inputs": list(provenance.inputs),
        "settings": setup.settings.deciding(),
        "method": setup.method.name,
        "method_settings": asdict(setup.method),
        "backend": runner.description,
        "workload": {**work, "fraction": work["bit_comparisons"] / baseline if baseline else None},
        "search_seconds": seconds,
        "decoys": checkpoint.record.get("decoys"),
        "canaries": asdict(canaries),
        "estimated_misses": worse_misses(
            estimate_misses(setup, canaries), checkpoint.record.get("inherited_misses")
        ),
    }


def with_decoys(
    setup: Setup,
    runner: Runner,
    checkpoint: Checkpoint,
    probe_rows: range,
    fetch: Fetch,
    pairs: int,
    enrolled: bool = True,
) -> Setup:
    """Search the decoys and canaries that go ahead of a search for `probe_rows`, and record them
    with the setup that they leave. Raises `MissedCanariesError` if the search loses matches.
    The probes are the gallery's last records if `enrolled`. The method is sized for them here.

    A run that has begun keeps its sizes and decoys. It may go on with another backend or other
    workers, so it gets canaries again.
    """
    probes_left = len(range(max(probe_rows.start, checkpoint.done), probe_rows.stop))
    begun = checkpoint.done or "decoys" in checkpoint.record
    workload = Workload(len(probe_rows), setup.gallery.end, enrolled)
    if probes_left and not begun:
        setup = setup.for_search(workload)
    runner.expect(setup, min(pairs, probes_left * len(setup.gallery)))
    wanted, record = canaries_wanted(setup, probes_left, pairs), dict(checkpoint.record)
    canaries = plant_canaries(setup, wanted, pairs)
    if begun:
        count = search_canaries(setup, runner, canaries)
    else:
        searched = setup
        setup, decoys, count = search_decoys(setup, runner, probe_rows, fetch, pairs, canaries)
        if setup is not searched:  # the threshold has tightened, and the method was fitted anew
            setup = setup.for_search(workload)
            count = search_canaries(setup, runner, plant_canaries(setup, wanted, pairs))
        record |= setup.record() | {"decoys": decoys}
    if probes_left and setup.method.note:
        log.info(f"Method: {setup.method.note}")
    record.setdefault("canaries", asdict(judge_canaries(setup, runner, count, pairs)))
    if record != checkpoint.record:
        checkpoint.set_record(record)
    return setup


@dataclass(frozen=True)
class ProbeResults:
    """An identification's ranked `hits`, the probes that were `set_aside`, and its final setup."""

    setup: Setup
    hits: Hits
    set_aside: Array
    summary: dict[str, Any]


def runs_of_ways(setups: Sequence[Setup], probes: int) -> list[tuple[slice, Setup]]:
    """The rows of the upright probes, and those of all the others, each with its setup."""
    upright = probes // len(setups)
    return list(zip((slice(0, upright), slice(upright, probes)), setups, strict=False))


def search_for_probes(
    setup: Setup,
    runner: Runner,
    probes: Templates,
    checkpoint: Checkpoint,
    provenance: Provenance,
    by_way: Callable[[Setup], Sequence[Setup]] = lambda setup: [setup],
) -> ProbeResults:
    """Where the probes are the same eyes in several ways, one way after another, `by_way` gives
    each way's setup from the one that the decoys leave."""
    pairs = len(probes) * len(setup.gallery)
    every, fetch = range(len(probes)), probes.__getitem__
    setup = with_decoys(setup, runner, checkpoint, every, fetch, pairs, enrolled=False)
    threshold = announce(setup, pairs)
    set_aside = Crowds(setup, pairs).members(probes)
    probes = probes.hiding(set_aside)
    for run, of_way in runs_of_ways(by_way(setup), len(probes)):
        start = max(run.start, checkpoint.done)
        batches = ranges_of_probes(setup.gallery, probes, setup.goal.top, start, run.stop)
        advance_to_end(of_way, runner, checkpoint, batches)
    setup, hits = reconcile_hits(setup, runner, probes, checkpoint)
    summary = summarise(setup, runner, checkpoint, provenance) | threshold
    if setup.settings.audit:
        rows = audited_rows(setup.settings.audit, 0, len(probes))
        truth = true_matches(setup, runner, probes[rows])
        summary["audit"] = audit(len(rows), np.array([rows[truth.probe], truth.gallery]), [hits])
    return ProbeResults(setup, hits, set_aside, summary)
