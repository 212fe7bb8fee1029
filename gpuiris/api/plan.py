"""`plan`: index settings, memory and time for a gallery that does not exist yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuiris.api.synth import synth
from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.evaluation.entries import chosen_methods
from gpuiris.evaluation.planning import make_plan, read_sample
from gpuiris.formats.inputs import Input
from gpuiris.search.settings import Settings

MAX_TEMPLATES = 1e11
SYNTHETIC_SAMPLE = 1024


@verb
def plan(
    templates: int,
    sample: Input | None = None,
    *,
    method: str | Sequence[str] | None = None,
    methods: str | Sequence[str] | None = None,
    rows: int = 20,
    columns: int = 512,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
    options: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Recommend settings for a gallery of `templates`, and predict each method's memory and time.

    `sample` is a gallery or an input from the same encoder; without it, synthetic templates of
    `rows` x `columns` stand in. `method`, also spelt `methods`, is a name or a list of names.
    `options` are the settings of `bloom`. Rates are measured here on a small gallery, and times
    are calculated from them.
    """
    require_number("templates", templates, 2, MAX_TEMPLATES, whole=True)
    settings = Settings.from_keywords(
        method="bloom",
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        options=options,
    )
    names = [str(name) for name in chosen_methods(method, methods)]
    if sample is not None:
        return make_plan(templates, read_sample(sample), names, settings)
    synthetic = synth(count=SYNTHETIC_SAMPLE, rows=rows, columns=columns, duplicates=0)
    return make_plan(templates, read_sample(synthetic), names, settings) | {"sample": None}
