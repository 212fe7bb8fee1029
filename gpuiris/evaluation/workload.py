"""A system's cost by the thesis's requirements R1 to R6: counted, by its formula, and timed."""

import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.core.templates import Array, Geometry
from gpuiris.evaluation.splits import NO_MATE, Eyes, Split
from gpuiris.evaluation.systems import StoredEyes, System
from gpuiris.methods.bloom import SAMPLE, Bloom, model

SMALLEST_SIZE, SIZE_STEP = 16, 4
# A small gallery's times are mostly fixed costs, and say little about where an index breaks even.
# So it is timed again with distractors that fill it to this size.
ENLARGED_SIZE, ENLARGED_BITS = 2048, 1 << 25
TIMED_PROBES, WARMING_PROBES = 512, 128
GPU_TIMED_PROBES = 2048  # a GPU needs a larger batch to reach its rate
MIN_SECONDS, MAX_RUNS = 0.05, 5  # a quick search is repeated until one of these is reached

Curve = Sequence[Mapping[str, float]]  # a cost at each number `enrolled`


def smaller_sizes(enrolled: int) -> list[int]:
    """The sizes at which a search is timed besides the whole gallery's, all well below it."""
    sizes, size = [], SMALLEST_SIZE
    while 2 * size <= enrolled:
        sizes.append(size)
        size *= SIZE_STEP
    return sizes


def enlarged_size(enrolled: int, geometry: Geometry, backend: Backend) -> int | None:
    size = min(ENLARGED_SIZE, ENLARGED_BITS // geometry.bits)
    return size if 2 * enrolled <= size and backend.name != "numpy" else None


def cost_curve(cost: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every point that `measure` timed, by rising size."""
    enlarged = cost["workload"]["enlarged"]
    return [*cost["workload"]["by_size"], *([enlarged] if enlarged else [])]


def _timed(system: System, probes: Eyes, enrolled: int) -> tuple[dict[str, Any], Array | None]:
    """A point of the cost curve, for one probe; and each probe's bit comparisons."""
    bits = None
    runs: list[float] = []
    while sum(runs) < MIN_SECONDS and len(runs) < MAX_RUNS:
        started = time.perf_counter()
        bits = system.search(probes)
        runs.append(time.perf_counter() - started)
    seconds = statistics.median(runs) / len(probes[0])
    mean_bits = None if bits is None else float(bits.mean())
    return {"enrolled": enrolled, "seconds": seconds, "bits": mean_bits}, bits


def formula(bloom: Bloom, enrolled: int, geometry: Geometry) -> dict[str, float]:
    """The worst case as the thesis counts it: no rescoring, one shift, and a baseline of 17."""
    trees, bits = -(-enrolled // bloom.leaves), bloom.shape(geometry).bits
    selected = bloom.descended(trees)
    compared = model.comparisons(enrolled, trees, selected if selected < trees else None)
    fraction = model.workload_fraction(compared, bits, enrolled, geometry.bits)
    return {"trees": trees, "comparisons": compared, "omega": compared * bits, "fraction": fraction}


def theta(bloom: Bloom, backend: Backend, enrolled: StoredEyes) -> float:
    sample = enrolled.eyes(min(len(enrolled), 4 * SAMPLE))
    templates_in_tree = len(sample) * min(bloom.leaves, len(enrolled))
    return model.theta(bloom.height, bloom.mean_size(sample[0], backend), templates_in_tree)


def _omega(bits: Array, mated: Array) -> dict[str, float]:
    return {
        "worst": float(bits.max()),
        "average": float(bits.mean()),
        "genuine": float(bits[mated].mean()),
        "impostor": float(bits[~mated].mean()),
    }


def measure(
    system: System, split: Split, whole: StoredEyes, resized: Sequence[StoredEyes]
) -> dict[str, Any]:
    """Time and count one batch of probes against `whole`, on which `system` must be built, and
    then the same batch against each `resized` one. Every figure of speed comes from these."""
    scoring, bloom, count = system.setup.goal.scoring, system.bloom, len(split.mates)
    most = GPU_TIMED_PROBES if system.setup.backend.name == "cuda" else TIMED_PROBES
    # Evenly spaced from the first to the last, so that both genuine and impostor probes are there.
    chosen = np.linspace(0, count - 1, min(count, most)).round().astype(int)
    probes = [eye[chosen] for eye in split.probes()]
    system.search(probes)  # compiles, loads and fills the caches
    whole_point, bits = _timed(system, probes, len(whole))
    smaller, enlarged = [], None
    for gallery in resized:
        system.build(gallery)
        system.search([eye[:WARMING_PROBES] for eye in probes])  # only the gallery is new
        point = _timed(system, probes, len(gallery))[0]
        if len(gallery) < len(whole):
            smaller.append(point)
        else:
            enlarged = point

    baseline = len(probes) * len(whole) * len(scoring.shifts) * scoring.geometry.bits
    omega = None if bits is None else _omega(bits, split.mates[chosen] != NO_MATE)
    cost = {
        "probes_per_second": 1 / whole_point["seconds"],
        "workload_fraction": omega["average"] / baseline if omega else None,
        "workload": {
            "timed_probes": len(chosen),
            "baseline_omega": baseline,
            "omega": omega,
            "fraction": omega and {name: value / baseline for name, value in omega.items()},
            "formula": formula(bloom, len(whole), scoring.geometry) if bloom else None,
            "by_size": [*smaller, whole_point],
            "enlarged": enlarged,
        },
    }
    if bloom:
        cost["theta"] = theta(bloom, system.setup.backend, whole)
    return cost


def pays_from(curve: Curve, baseline: Curve, unit: str) -> dict[str, Any]:
    """The gallery size from which a search costs less than the baseline's, None if it never would.

    The saving is taken as linear between the measured sizes, and past the last two.
    """
    sizes = [point["enrolled"] for point in curve]
    savings = np.array([point[unit] for point in baseline]) - [point[unit] for point in curve]
    losing = np.flatnonzero(savings <= 0)
    if not len(losing):
        return {"enrolled": sizes[0], "extrapolated": False}
    low = min(losing[-1], len(sizes) - 2)
    if low < 0 or savings[low + 1] <= savings[low]:
        return {"enrolled": None, "extrapolated": True}
    slope = (savings[low + 1] - savings[low]) / (sizes[low + 1] - sizes[low])
    crossing = sizes[low] - savings[low] / slope
    return {"enrolled": round(crossing), "extrapolated": bool(savings[-1] <= 0)}
