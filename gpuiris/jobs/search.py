"""Drives a search to its end: the part that `identify` and `dedup` share."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import numpy as np

from gpuiris.jobs.checkpoint import Checkpoint
from gpuiris.jobs.indexing import build_indexes
from gpuiris.jobs.plan import Plan
from gpuiris.jobs.recall import estimate_misses
from gpuiris.jobs.tiles import Batch, LocalRunner, Runner
from gpuiris.progress import duration, log, track
from gpuiris.version import VERSION

LONG_SECONDS = 3600
TIMED_FROM_BITS = 1e13  # bit comparisons; no backend needs an hour for fewer


@contextmanager
def running(plan: Plan) -> Iterator[Runner]:
    if plan.settings.workers or plan.settings.scheduler:
        from gpuiris.jobs.cluster import dask_runner

        context: Any = dask_runner(plan)
    else:
        context = nullcontext(LocalRunner(plan.backend_note))
    with context as runner:
        log.info(f"Backend: {runner.description}")
        if isinstance(runner, LocalRunner):  # workers index their own segments
            build_indexes(plan.gallery, plan.method, plan.backend)
        yield runner


def warn_if_long(plan: Plan, pairs: int) -> None:
    scoring = plan.goal.scoring
    bits = len(scoring.shifts) * scoring.geometry.bits
    if plan.method.name != "exhaustive" or pairs * bits < TIMED_FROM_BITS:
        return
    # Turned round, the sample's probes are strangers, as nearly all of a real search's are.
    sample = plan.gallery.sample(min(8192, max(16, (1 << 27) // scoring.geometry.bits)))
    probes = sample[: len(sample) // 32 + 1].rolled(sample.columns // 2)
    for _ in range(2):  # the first pass may compile
        started = time.perf_counter()
        plan.backend.scan(
            probes, sample, slice(0, len(sample)), scoring, np.full(len(probes), plan.goal.bar)
        )
    seconds = (time.perf_counter() - started) * pairs / max(1, len(probes) * len(sample))
    if seconds > LONG_SECONDS:
        log.warning(
            f"An exhaustive search of {pairs:.3g} pairs will take about {duration(seconds)} on "
            f"this machine's {plan.backend.name} backend. --method cascade is usually many times "
            "faster, and keeps 99.9% of the matches."
        )


def advance_to_end(
    plan: Plan, runner: Runner, checkpoint: Checkpoint, batches: Iterable[Batch], pairs: int
) -> None:
    """Search `batches`, which hold `pairs`, and keep what is finished if anything interrupts."""
    warn_if_long(plan, pairs)
    before, since = checkpoint.work["pairs"], time.perf_counter_ns()
    try:
        with track("Searching", before + pairs, "pairs", before) as advance:
            for batch, outcome in runner.run(plan, batches, advance):
                taken, since = (now := time.perf_counter_ns()) - since, now
                checkpoint.add(batch.stop, outcome.hits, outcome.work + Counter(nanoseconds=taken))
    except KeyboardInterrupt:
        checkpoint.save()
        if checkpoint.folder:
            log.warning("Stopped. To go on from here, repeat the command with --resume.")
        raise


def announce(plan: Plan, pairs: int) -> dict[str, Any]:
    """State the threshold, and return that for the summary."""
    described = plan.threshold.describe(pairs)
    expected = described["expected_false_pairs"]
    outlook = (
        "too few distinct eyes to say how many false pairs to expect"
        if expected is None
        else f"expect about {expected:.2g} false pairs (extrapolated)"
    )
    source = described["threshold_source"]
    log.info(f"Threshold: {plan.settings.score} score {plan.threshold.value}, {source}; {outlook}")
    return described


def summarise(plan: Plan, runner: Runner, checkpoint: Checkpoint) -> dict[str, Any]:
    scoring, work = plan.goal.scoring, checkpoint.work.copy()
    seconds = work.pop("nanoseconds", 0) / 1e9
    baseline = work["pairs"] * len(scoring.shifts) * scoring.geometry.bits
    return {
        "version": VERSION,
        "gallery": str(plan.gallery.path),
        "settings": plan.settings.deciding(),
        "method": plan.method.name,
        "method_settings": asdict(plan.method),
        "backend": runner.description,
        "workload": {**work, "fraction": work["bit_comparisons"] / baseline if baseline else None},
        "search_seconds": seconds,
        "estimated_misses": estimate_misses(plan),
    }
