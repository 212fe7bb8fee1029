"""A system's cost by the thesis's requirements R1 to R6: counted, by its formula, and timed."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuiris.core.templates import Array, Geometry
from gpuiris.evaluation.splits import NO_MATE, Eyes, Split
from gpuiris.evaluation.systems import Enrolled, System
from gpuiris.methods.bloom import SAMPLE, Bloom, model

SMALLEST_SIZE, SIZE_STEP, CURVE_PROBES = 16, 4, 256

Curve = Sequence[Mapping[str, float]]  # a cost at each number `enrolled`


def timed_sizes(enrolled: int) -> list[int]:
    """The gallery sizes at which a search is timed, up to the whole gallery."""
    sizes, size = [], SMALLEST_SIZE
    while size < enrolled:
        sizes.append(size)
        size *= SIZE_STEP
    return [*sizes, enrolled]


def _timed(system: System, probes: Eyes) -> tuple[float, Array]:
    """The seconds for one probe, and each one's bit comparisons."""
    system.search([eye[:8] for eye in probes])  # compile and load
    started = time.perf_counter()
    bits = system.search(probes)
    assert bits is not None
    return (time.perf_counter() - started) / len(bits), bits


def formula(bloom: Bloom, enrolled: int, geometry: Geometry) -> dict[str, float]:
    """The worst case as the thesis counts it: no rescoring, one shift, and a baseline of 17."""
    trees, bits = -(-enrolled // bloom.leaves), bloom.shape(geometry).bits
    selected = bloom.descended(trees)
    compared = model.comparisons(enrolled, trees, selected if selected < trees else None)
    fraction = model.workload_fraction(compared, bits, enrolled, geometry.bits)
    return {"trees": trees, "comparisons": compared, "omega": compared * bits, "fraction": fraction}


def theta(bloom: Bloom, system: System, enrolled: Enrolled) -> float:
    filter_size = bloom.mean_size(enrolled.eyes[0][: 4 * SAMPLE], system.setup.backend)
    templates_in_tree = len(enrolled.eyes) * min(bloom.leaves, len(enrolled))
    return model.theta(bloom.height, filter_size, templates_in_tree)


def measure(system: System, split: Split, galleries: Sequence[Enrolled]) -> dict[str, Any]:
    """`system` is built on the last of `galleries`, and is left so."""
    whole, scoring, bloom = galleries[-1], system.setup.goal.scoring, system.bloom
    seconds, bits = _timed(system, split.probes)
    baseline = len(whole.eyes) * len(whole) * len(scoring.shifts) * scoring.geometry.bits
    genuine = split.mates != NO_MATE
    omega = {
        "worst": bits.max(),
        "average": bits.mean(),
        "genuine": bits[genuine].mean(),
        "impostor": bits[~genuine].mean(),
    }
    # Impostors alone, since the smaller galleries lack most of the mates.
    impostors, curve = [eye[~genuine][:CURVE_PROBES] for eye in split.probes], []
    for gallery in galleries:
        system.build(gallery)
        time_taken, spent = _timed(system, impostors)
        curve.append({"enrolled": len(gallery), "seconds": time_taken, "bits": float(spent.mean())})
    return {
        "workload_fraction": float(bits.mean() / baseline),
        "probes_per_second": 1 / seconds,
        "workload": {
            "baseline_omega": baseline,
            "omega": {name: float(value) for name, value in omega.items()},
            "fraction": {name: float(value / baseline) for name, value in omega.items()},
            "formula": formula(bloom, len(whole), scoring.geometry) if bloom else None,
            "by_size": curve,
        },
    } | ({"theta": theta(bloom, system, whole)} if bloom else {})


def pays_from(curve: Curve, baseline: Curve, unit: str) -> dict[str, Any]:
    """The gallery size from which a search costs less than the baseline's, None if it never would.

    The saving is taken as linear between the measured sizes, and past the last two.
    """
    sizes = [point["enrolled"] for point in curve]
    savings = np.array([point[unit] for point in baseline]) - [point[unit] for point in curve]
    losing = np.flatnonzero(savings <= 0)
    if not len(losing):
        return {"enrolled": sizes[0], "extrapolated": False}
    last = min(losing[-1], len(sizes) - 2)
    if last < 0 or savings[last + 1] <= savings[last]:
        return {"enrolled": None, "extrapolated": True}
    slope = (savings[last + 1] - savings[last]) / (sizes[last + 1] - sizes[last])
    crossing = sizes[last] - savings[last] / slope
    return {"enrolled": round(crossing), "extrapolated": bool(savings[-1] <= 0)}
