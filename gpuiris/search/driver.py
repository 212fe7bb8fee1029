"""Drives a search to its end: the part that `identify` and `dedup` share."""

import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import numpy as np

from gpuiris.core.progress import duration, log, track
from gpuiris.core.version import VERSION
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.recall import estimate_misses
from gpuiris.search.runners import Runner
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import ProbeRange

LONG_SECONDS = 3600
TIMED_FROM_BITS = 1e13  # bit comparisons; no backend needs an hour for fewer


def warn_if_long(setup: Setup, pairs: int) -> None:
    scoring = setup.goal.scoring
    bits = len(scoring.shifts) * scoring.geometry.bits
    if setup.method.name != "exhaustive" or pairs * bits < TIMED_FROM_BITS:
        return
    # Turned round, the sample's probes are impostors, as nearly all of a real search's are.
    sample = setup.gallery.sample(min(8192, max(16, (1 << 27) // scoring.geometry.bits)))
    probes = sample[: len(sample) // 32 + 1].rotated(sample.columns // 2)
    for _ in range(2):  # the first pass may compile
        started = time.perf_counter()
        setup.backend.scan(
            probes, sample, slice(0, len(sample)), scoring, np.full(len(probes), setup.goal.min_key)
        )
    seconds = (time.perf_counter() - started) * pairs / max(1, len(probes) * len(sample))
    if seconds > LONG_SECONDS:
        log.warning(
            f"An exhaustive search of {pairs:.3g} pairs will take about {duration(seconds)} on "
            f"this machine's {setup.backend.name} backend. --method cascade is usually many times "
            "faster, and keeps 99.9% of the matches."
        )


def advance_to_end(
    setup: Setup, runner: Runner, checkpoint: Checkpoint, batches: Iterable[ProbeRange], pairs: int
) -> None:
    """Search `batches`, which hold `pairs`, and keep what is finished if anything interrupts."""
    warn_if_long(setup, pairs)
    before, since = checkpoint.work["pairs"], time.perf_counter_ns()
    try:
        with track("Searching", before + pairs, "pairs", before) as advance:
            for batch, outcome in runner.run(setup, batches, advance):
                taken, since = (now := time.perf_counter_ns()) - since, now
                checkpoint.add(batch.stop, outcome.hits, outcome.work + Counter(nanoseconds=taken))
    except KeyboardInterrupt:
        checkpoint.save()
        if checkpoint.folder:
            log.warning("Stopped. To go on from here, repeat the command with --resume.")
        raise


def announce(setup: Setup, pairs: int) -> dict[str, Any]:
    """State the threshold, and return that for the summary."""
    described = setup.threshold.describe(pairs)
    expected = described["expected_false_pairs"]
    outlook = (
        "too few distinct eyes to say how many false pairs to expect"
        if expected is None
        else f"expect about {expected:.2g} false pairs (extrapolated)"
    )
    source = described["threshold_source"]
    log.info(
        f"Threshold: {setup.settings.score} score {setup.threshold.value}, {source}; {outlook}"
    )
    return described


def summarise(setup: Setup, runner: Runner, checkpoint: Checkpoint) -> dict[str, Any]:
    scoring, work = setup.goal.scoring, checkpoint.work.copy()
    seconds = work.pop("nanoseconds", 0) / 1e9
    baseline = work["pairs"] * len(scoring.shifts) * scoring.geometry.bits
    return {
        "version": VERSION,
        "gallery": str(setup.gallery.path),
        "settings": setup.settings.deciding(),
        "method": setup.method.name,
        "method_settings": asdict(setup.method),
        "backend": runner.description,
        "workload": {**work, "fraction": work["bit_comparisons"] / baseline if baseline else None},
        "search_seconds": seconds,
        "estimated_misses": estimate_misses(setup),
    }
