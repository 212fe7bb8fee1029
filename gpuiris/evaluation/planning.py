"""Predicts each method's memory, time and misses on a large gallery from a small one."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.backends.protocol import Backend
from gpuiris.backends.spectra import DIMENSIONS
from gpuiris.core.errors import InputError
from gpuiris.core.progress import track
from gpuiris.core.templates import Templates
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.gallery import Gallery
from gpuiris.gallery.manifest import MANIFEST
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.methods.base import Options, Workload
from gpuiris.methods.bloom import SAMPLE, Bloom, model
from gpuiris.methods.sieve import Sieve
from gpuiris.search.indexing import build_indexes, index_paths
from gpuiris.search.runners import find_hits
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, local_backend
from gpuiris.search.threshold import Threshold, calibrate
from gpuiris.signals.distractors import splice

SAMPLE_TEMPLATES = 4096
# The gallery that is timed, and its probes. The reference backend gets a smaller gallery.
TRIAL_BITS, MAX_TRIAL_TEMPLATES, NUMPY_SLOWDOWN = 1 << 28, 1 << 16, 64
TRIAL_PROBES, TRIAL_SECONDS = 2048, 0.5
PATIENCE_SECONDS = 600  # an exact answer is worth waiting this long for
NIGHT_SECONDS = 12 * 3600
EYES = 2  # of a person
# `admit` searches an eye upright and upside down, and each of those in a mirror. The night's
# `dedup` then searches it once more.
PRESENTATIONS = 4
HEIGHTS, WIDTHS = (8, 10, 12), (16, 32)
MEASURED_TREES = 8


def read_sample(source: Input) -> Templates:
    """Templates in random order: drawn from a gallery, or the first ones of an input."""
    if isinstance(source, str | Path) and Path(source, MANIFEST).exists():
        return Gallery(source).sample(SAMPLE_TEMPLATES)
    parts: list[Templates] = []
    options = InputOptions(skip_bad=True, allow_mismatch=True)
    for _, records in Intake([source], None, options).read(0):
        parts.append(records.templates[records.templates.valid_bits > 0])
        if sum(map(len, parts)) >= SAMPLE_TEMPLATES:
            break
    if not sum(map(len, parts)):
        raise InputError("The sample holds no usable template.")
    joined = Templates.join(parts)
    return joined[np.random.default_rng(0).permutation(len(joined))[:SAMPLE_TEMPLATES]]


def _measured_overlap(
    bloom: Bloom, sample: Templates, backend: Backend, filter_size: float
) -> dict[str, float | None]:
    """Theta as measured, and how far the measured overlaps lie from the model's.

    The first templates of the sample fill some trees, and the last ones are the impostors.
    """
    trees = min(MEASURED_TREES, (len(sample) - SAMPLE) // bloom.leaves)
    if trees < 1:
        return {"measured_theta": None, "hellinger": None}
    filters = bloom.shape(sample.geometry).filters
    # A node's last row holds its filters' sizes, and its columns past `filters` are padding.
    impostors = bloom.filters(sample[-SAMPLE:], backend)[:, 0, :-1, :filters]
    roots = bloom.build(sample[: trees * bloom.leaves], backend)["roots"][:, None, :-1, :filters]
    overlaps = np.bitwise_count(roots & impostors).sum(axis=-2, dtype=np.int64).ravel()
    impostor_size = np.bitwise_count(impostors).sum(axis=-2).mean()
    measured = np.bincount(overlaps, minlength=bloom.width + 1) / len(overlaps)
    modelled = model.overlap_distribution(bloom.height, bloom.width, filter_size, bloom.leaves)
    return {
        "measured_theta": float(overlaps.mean() / max(impostor_size, 1e-9)),
        "hellinger": model.hellinger(modelled, measured),
    }


def _model_forest(
    sample: Templates, backend: Backend, templates: int, options: Options
) -> dict[str, Any]:
    """The thesis's model of one forest, beside the overlap measured on the sample."""
    bloom = Bloom.configure(sample[: 4 * SAMPLE], 1, backend, options)
    shape, trees = bloom.shape(sample.geometry), -(-templates // bloom.leaves)
    filter_size = bloom.mean_size(sample[: 4 * SAMPLE], backend)
    selective = model.comparisons(templates, trees, bloom.descended(trees))
    return {
        "height": bloom.height,
        "width": bloom.width,
        "leaves": bloom.leaves,
        "epsilon": model.filter_size(bloom.height, bloom.width) - filter_size,
        "filter_size": filter_size,
        "root_size": model.root_size(bloom.height, filter_size, bloom.leaves),
        "theta": model.theta(bloom.height, filter_size, bloom.leaves),
        **_measured_overlap(bloom, sample, backend, filter_size),
        "comparisons": {
            "all_trees": model.comparisons(templates, trees),
            "first_plausible": model.comparisons(templates, trees, first=True),
            "selected": selective,
        },
        "fraction": model.workload_fraction(selective, shape.bits, templates, sample.geometry.bits),
        "bytes_per_template": 8 * math.prod(shape.node_shape),  # two nodes of 4-byte words
    }


def _model_forests(
    sample: Templates, backend: Backend, templates: int, options: Options
) -> list[dict[str, Any]]:
    """The forest that `index` would build, and then others to compare it with."""
    chosen = _model_forest(sample, backend, templates, options)
    others = [
        _model_forest(sample, backend, templates, {"height": height, "width": width})
        for height, width in product(HEIGHTS, WIDTHS)
        if height <= sample.geometry.rows
    ]
    return [chosen, *(forest for forest in others if forest != chosen)]


def _pairs_per_second(setup: Setup, probes: Templates) -> float:
    """From batches that grow until one takes long enough to time."""
    count = min(8, len(probes))
    find_hits(setup, probes[:count])  # compiles and loads
    while True:
        started = time.perf_counter()
        find_hits(setup, probes[:count])
        seconds = time.perf_counter() - started
        if seconds > TRIAL_SECONDS or count == len(probes):
            return count * len(setup.gallery) / seconds
        count = min(len(probes), 4 * count)


def _predict(setup: Setup, probes: Templates, templates: int, nightly: int) -> dict[str, Any]:
    """Scale the trial's index size and rate to a gallery of `templates`, which `nightly` eyes join
    each night. The sieve's trial is the cascade's, and its model of costs says what it saves."""
    gallery, method = setup.gallery, setup.method
    build_indexes(gallery, method, setup.backend)
    trial_bytes = sum(path.stat().st_size for path in index_paths(gallery, method))
    index_bytes = round(trial_bytes * templates / len(gallery))
    template_bytes = templates * 2 * gallery.geometry.code_bytes
    rate, sieve = _pairs_per_second(setup, probes), {}

    def seconds(workload: Workload) -> float:
        if isinstance(method, Sieve):
            saving = method.speed_up(gallery, setup.backend, setup.goal, workload)
            return workload.pairs / rate / saving
        return workload.pairs / rate

    everyone = Workload(templates, templates, enrolled=True)
    night = (
        Workload(PRESENTATIONS * nightly, templates),
        Workload(nightly, templates + nightly, True),
    )
    sized = method.for_search(gallery, setup.backend, setup.goal, everyone)
    if isinstance(method, Sieve):
        sieve = {"pays_from": method.pays_from(gallery, setup.backend, setup.goal)}
        index_bytes += sized.sifts * DIMENSIONS * templates
    return {
        "method": method.name,
        "settings": asdict(sized),
        "disk_bytes": template_bytes + index_bytes,
        "memory_bytes": index_bytes or template_bytes,
        "pairs_per_second": everyone.pairs / seconds(everyone),
        "seconds_per_probe": templates / rate,
        "dedup_seconds": seconds(everyone),
        "night_seconds": sum(map(seconds, night)),
        "miss_rate": sized.tuned_miss_rate,
        **sieve,
    }


def _recommended(predictions: Sequence[dict[str, Any]], templates: int) -> str:
    """The sieve misses more than the cascade, so it is for where the cascade takes too long."""
    by_name = {prediction["method"]: prediction for prediction in predictions}
    if by_name["exhaustive"]["dedup_seconds"] < PATIENCE_SECONDS:
        return "exhaustive"
    sieve = by_name.get("sieve")
    if sieve and sieve["settings"]["rounds"]:
        cascade_seconds = sieve["seconds_per_probe"] * (templates - 1) / 2
        if cascade_seconds > NIGHT_SECONDS:
            return "sieve"
    return "cascade"


def make_plan(
    templates: int, nightly: int, sample: Templates, methods: Sequence[str], settings: Settings
) -> dict[str, Any]:
    """`nightly` people apply each night. `settings.options` are those of `bloom`. Exhaustive search
    is always the first method."""
    (backend, backend_note), geometry = local_backend(settings), sample.geometry
    trials = [
        replace(settings, method=name, options=settings.options if name == "bloom" else {})
        for name in dict.fromkeys(["exhaustive", *methods])
    ]
    forests = _model_forests(sample, backend, templates, settings.options)
    trial_bits = TRIAL_BITS // (NUMPY_SLOWDOWN if backend.name == "numpy" else 1)
    size = min(templates, MAX_TRIAL_TEMPLATES, trial_bits // geometry.bits + 256)
    predictions = []
    with (
        tempfile.TemporaryDirectory(prefix="gpuiris-") as scratch,
        track("Timing", len(trials), "methods") as advance,
    ):
        stored_sample = scratch_gallery(Path(scratch, "sample"), sample)
        calibration = calibrate(stored_sample, backend, settings.scoring(geometry))
        threshold = Threshold.derive(calibration, templates, settings, "the sample")
        gallery = scratch_gallery(Path(scratch, "trial"), splice(sample, size, 0))
        probes = splice(sample, min(TRIAL_PROBES, size), 1)
        for trial in trials:
            setup = Setup.make(gallery, trial, threshold=threshold)
            predictions.append(_predict(setup, probes, templates, EYES * nightly))
            advance(1)
    pairs = Workload(templates, templates, enrolled=True).pairs
    return {
        "templates": templates,
        "geometry": str(geometry),
        "sample": len(sample),
        "backend": backend_note,
        "threshold": threshold.value,
        "nightly": nightly,
        "false_pairs": {
            "dedup": threshold.describe(pairs)["expected_false_pairs"],
            "night": threshold.describe(EYES * nightly * templates)["expected_false_pairs"],
        },
        "recommended": _recommended(predictions, templates),
        "methods": predictions,
        "forests": forests,
    }
