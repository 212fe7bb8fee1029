"""`plan`: index settings, memory and time for a gallery that does not exist yet."""

import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.api.synth import synth
from gpuiris.backends.protocol import Backend
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.core.templates import Templates
from gpuiris.evaluation.dataset import scratch_gallery
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import Intake
from gpuiris.gallery import Gallery
from gpuiris.gallery.manifest import MANIFEST
from gpuiris.methods import USUAL_METHODS
from gpuiris.methods.bloom import SAMPLE, Bloom, model
from gpuiris.search.calibration import calibrate
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, Threshold, local_backend
from gpuiris.search.tasks import ProbeRange, search_segments

SAMPLE_TEMPLATES = 4096
TRIAL_BITS = 1 << 28  # in the gallery that is timed
TRIAL_SECONDS = 1.0
PATIENCE_SECONDS = 600  # an exact answer is worth waiting this long for
HEIGHTS, WIDTHS = (8, 10, 12), (16, 32)


def _sample(source: Input | None, rows: int, columns: int) -> Templates:
    """Templates in random order: a gallery's, the first of an input, or synthetic ones."""
    if isinstance(source, str | Path) and Path(source, MANIFEST).exists():
        return Gallery(source).sample(SAMPLE_TEMPLATES)
    if source is None:
        source = synth(count=1024, rows=rows, columns=columns, duplicates=0)
    parts: list[Templates] = []
    for _, records in Intake([source], None, None, skip_bad=True, allow_mismatch=True).read(0):
        parts.append(records.templates[records.templates.valid_bits > 0])
        if sum(map(len, parts)) >= SAMPLE_TEMPLATES:
            break
    if not sum(map(len, parts)):
        raise InputError("The sample holds no usable template.")
    joined = Templates.join(parts)
    return joined[np.random.default_rng(0).permutation(len(joined))[:SAMPLE_TEMPLATES]]


def _impostors(sample: Templates, count: int, seed: int) -> Templates:
    """Any number of unrelated templates with the sample's masks and texture along the rows."""
    random, geometry = np.random.default_rng(seed), sample.geometry
    pool = Templates.join(
        [sample[:512].rotated(turn) for turn in random.integers(geometry.columns, size=16)]
    )
    # Runs of four rows stay together, which keeps most of the correlation across rows.
    donors = random.integers(len(pool), size=(count, -(-geometry.rows // 4))).repeat(4, axis=1)
    codes = pool.codes[donors[:, : geometry.rows], np.arange(geometry.rows)]
    return Templates(
        codes, sample.masks[random.integers(len(sample), size=count)], geometry.columns
    )


def _modelled(
    sample: Templates, backend: Backend, size: int, options: dict[str, Any]
) -> dict[str, Any]:
    """The model of one forest beside the overlap measured on the sample."""
    method = Bloom.configure(sample[: 4 * SAMPLE], 1, backend, options)
    height = method.height
    width = method.width
    leaves = method.leaves
    shape = method.shape(sample.geometry)
    ones = method.mean_size(sample[: 4 * SAMPLE], backend)
    row: dict[str, Any] = {"height": height, "width": width, "leaves": leaves}
    row["epsilon"] = model.filter_size(height, width) - ones
    row |= {"filter_size": ones, "root_size": model.root_size(height, ones, leaves)}
    row |= {"theta": model.theta(height, ones, leaves), "measured_theta": None, "hellinger": None}
    if len(sample) >= leaves + SAMPLE:
        own = method.filters(sample[-SAMPLE:], backend)[:, 0, :-1, : shape.filters]
        trees = min(8, (len(sample) - SAMPLE) // leaves)
        roots = method.build(sample[: trees * leaves], backend)["roots"][
            :, None, :-1, : shape.filters
        ]
        overlaps = np.bitwise_count(roots & own).sum(axis=-2, dtype=np.int64).ravel()
        measured = np.bincount(overlaps, minlength=width + 1) / len(overlaps)
        row["measured_theta"] = float(
            overlaps.mean() / max(np.bitwise_count(own).sum(axis=-2).mean(), 1e-9)
        )
        row["hellinger"] = model.hellinger(
            model.overlap_distribution(height, width, ones, leaves), measured
        )
    trees = -(-size // leaves)
    selective = model.comparisons(size, trees, method.descended(trees))
    row["comparisons"] = {
        "all_trees": model.comparisons(size, trees),
        "first_plausible": model.comparisons(size, trees, first=True),
        "selected": selective,
    }
    row["fraction"] = model.workload_fraction(selective, shape.bits, size, sample.geometry.bits)
    return row | {"bytes_per_template": 8 * math.prod(shape.node_shape)}


def _pairs_per_second(plan: Setup, probes: Templates) -> float:
    """From batches that grow until one is long enough to time, after one that warms up."""
    count, gallery, warm = 8, plan.gallery, False
    while True:
        batch, started = ProbeRange(0, count, probes[:count]), time.perf_counter()
        search_segments(
            gallery, plan.backend, plan.goal, plan.method, batch, batch.segments(gallery)
        )
        seconds = time.perf_counter() - started
        if warm and (seconds > TRIAL_SECONDS / 2 or count == len(probes)):
            return count * len(gallery) / seconds
        count, warm = min(len(probes), count * (4 if warm else 1)), True


def plan(
    templates: int,
    sample: Input | PathLike | None = None,
    *,
    methods: Sequence[str] = USUAL_METHODS,
    rows: int = 20,
    columns: int = 512,
    **settings: Any,
) -> dict[str, Any]:
    """Recommend settings for a gallery of `templates`, and predict each method's memory and time.

    `sample` is a gallery or an input from the same encoder; without it, synthetic templates of
    `rows` x `columns` stand in. The `options` among `settings` are those of `bloom`. Rates are
    measured here on a small gallery, and times are calculated from them.
    """
    require_number("templates", templates, 2, 1e11, whole=True)
    chosen, own = Settings(method="bloom", **settings), _sample(sample, rows, columns)
    backend = local_backend(chosen)[0]
    scoring = chosen.scoring(own.geometry)
    geometry = own.geometry
    options, methods = dict(chosen.options), list(dict.fromkeys(["exhaustive", *methods]))
    others: list[dict[str, Any]] = [
        {"height": h, "width": w} for h, w in product(HEIGHTS, WIDTHS) if h <= geometry.rows
    ]
    forests = [_modelled(own, backend, templates, given) for given in (options, *others)]
    forests = forests[:1] + [row for row in forests[1:] if row != forests[0]]
    predictions: list[dict[str, Any]] = []
    with (
        tempfile.TemporaryDirectory(prefix="gpuiris-") as folder,
        track("Timing", len(methods), "methods") as advance,
    ):
        calibration = calibrate(scratch_gallery(Path(folder, "sample"), own), backend, scoring)
        threshold = Threshold.derive(calibration, templates, chosen, "the sample")
        size = min(
            templates,
            1 << 16,
            TRIAL_BITS // geometry.bits // (64 if backend.name == "numpy" else 1) + 256,
        )
        gallery = scratch_gallery(Path(folder, "trial"), _impostors(own, size, 0))
        probes = _impostors(own, min(2048, size), 1)
        for name in methods:
            own_settings = replace(chosen, method=name, options=options if name == "bloom" else {})
            trial, index_bytes = Setup.make(gallery, own_settings, None, threshold), 0.0
            if trial.method.index_settings is not None:
                built = trial.method.build(gallery.templates(np.arange(min(size, 1024))), backend)
                index_bytes = sum(array.nbytes for array in built.values()) / min(size, 1024)
            rate, stored = _pairs_per_second(trial, probes), templates * 2 * geometry.code_bytes
            predictions.append(
                {
                    "method": name,
                    "settings": asdict(trial.method),
                    "disk_bytes": round(stored + templates * index_bytes),
                    "memory_bytes": round(templates * index_bytes) or stored,
                    "pairs_per_second": rate,
                    "seconds_per_probe": templates / rate,
                    "dedup_seconds": templates * (templates - 1) / 2 / rate,
                }
            )
            advance(1)
    return {
        "templates": templates,
        "geometry": str(geometry),
        "sample": len(own) if sample is not None else None,
        "backend": trial.backend_note,
        "threshold": threshold.value,
        "recommended": "exhaustive"
        if predictions[0]["dedup_seconds"] < PATIENCE_SECONDS
        else "cascade",
        "methods": predictions,
        "forests": forests,
    }
