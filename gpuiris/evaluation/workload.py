"""A system's cost by the thesis's requirements R1 to R6: counted, by its formula, and timed."""

import time
from typing import Any

import numpy as np

from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.evaluation.systems import Trial
from gpuiris.methods.bloom import model

SMALLEST, GROWTH, CURVE_PROBES = 16, 4, 256


def _timed(trial: Trial, probes: slice, rows: int) -> tuple[float, Array]:
    trial.search(slice(probes.start, min(probes.stop, probes.start + 8)), rows)  # compile and load
    started = time.perf_counter()
    bits = trial.search(probes, rows)
    return (time.perf_counter() - started) / len(bits), bits


def formula(trial: Trial, enrolled: int, scoring: Scoring) -> dict[str, float] | None:
    """The worst case as the thesis counts it: no rescoring, one shift, and a baseline of 17."""
    if trial.bloom is None:
        return None
    trees, bits = -(-enrolled // trial.bloom.leaves), trial.bloom.shape(scoring.geometry).bits
    selected = trial.bloom.descended(trees)
    compared = model.comparisons(enrolled, trees, selected if selected < trees else None)
    fraction = model.workload_fraction(compared, bits, enrolled, scoring.geometry.bits)
    return {"trees": trees, "comparisons": compared, "omega": compared * bits, "fraction": fraction}


def measure(
    trial: Trial, enrolled: int, genuine: int, eyes: int, scoring: Scoring
) -> dict[str, Any]:
    count = len(trial.accepted)
    seconds, bits = _timed(trial, slice(0, count), enrolled)
    baseline = eyes * enrolled * len(scoring.shifts) * scoring.geometry.bits
    omega = {
        "worst": bits.max(),
        "average": bits.mean(),
        "genuine": bits[:genuine].mean(),
        "impostor": bits[genuine:].mean(),
    }
    # Impostors alone, since the smaller galleries lack most of the mates.
    sizes = [SMALLEST * GROWTH**step for step in range(16) if SMALLEST * GROWTH**step < enrolled]
    impostors = slice(genuine, min(count, genuine + CURVE_PROBES))
    curve = [(size, *_timed(trial, impostors, size)) for size in (*sizes, enrolled)]
    return {
        "workload_fraction": float(bits.mean() / baseline),
        "probes_per_second": 1 / seconds,
        "workload": {
            "baseline_omega": baseline,
            "omega": {name: float(value) for name, value in omega.items()},
            "fraction": {name: float(value / baseline) for name, value in omega.items()},
            "formula": formula(trial, enrolled, scoring),
            "by_size": [
                {"enrolled": size, "seconds": s, "bits": float(b.mean())} for size, s, b in curve
            ],
        },
        "build_seconds": trial.build_seconds,
        "index_bytes": trial.index_bytes,
    }


def pays_from(
    own: list[dict[str, float]], baseline: list[dict[str, float]], unit: str
) -> dict[str, Any]:
    """The gallery size from which a search costs less than the baseline's, None if it never would.

    The saving is taken as linear between the measured sizes, and past the last two.
    """
    sizes = [point["enrolled"] for point in own]
    savings = np.array(
        [theirs[unit] - ours[unit] for ours, theirs in zip(own, baseline, strict=True)]
    )
    losing = np.flatnonzero(savings <= 0)
    if not len(losing):
        return {"enrolled": sizes[0], "extrapolated": False}
    low = min(losing[-1], len(sizes) - 2)
    if low < 0 or savings[low + 1] <= savings[low]:
        return {"enrolled": None, "extrapolated": True}
    crossing = sizes[low] - savings[low] * (sizes[low + 1] - sizes[low]) / (
        savings[low + 1] - savings[low]
    )
    return {"enrolled": round(crossing), "extrapolated": bool(savings[-1] <= 0)}
