"""`plan`: index settings, memory and time for a gallery that does not exist yet."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuiris.api.synth import synth
from gpuiris.api.verbs import verb
from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError
from gpuiris.evaluation.entries import chosen_methods
from gpuiris.evaluation.planning import EYES, make_plan, read_sample
from gpuiris.formats.inputs import Input
from gpuiris.search.settings import Settings

MAX_TEMPLATES = 1e11
SYNTHETIC_SAMPLE = 1024
PEOPLE_PER_APPLICANT = 1000


@verb
def plan(
    templates: int | None = None,
    sample: Input | None = None,
    *,
    people: int | None = None,
    nightly: int | None = None,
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
    """Predict each method's memory, time and misses for a gallery of `templates`, or of `people`
    with two eyes each, to which `nightly` people apply each night: by default, one in a thousand.

    `sample` is a gallery or an input from the same encoder; without it, synthetic templates of
    `rows` x `columns` stand in. `method`, also spelt `methods`, is a name or a list of names.
    `options` are the settings of `bloom`. Rates are measured here on a small gallery, and times
    are calculated from them.
    """
    if templates is not None and people is not None:
        raise InputError("Give a number of templates or --people, not both.")
    if people is not None:
        require_number("people", people, 1, MAX_TEMPLATES / EYES, whole=True)
        templates = EYES * people
    if templates is None:
        raise InputError("Give the gallery's size, as a number of templates or with --people.")
    require_number("templates", templates, 2, MAX_TEMPLATES, whole=True)
    if nightly is None:
        nightly = max(1, templates // EYES // PEOPLE_PER_APPLICANT)
    require_number("nightly", nightly, 1, MAX_TEMPLATES / EYES, whole=True)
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
    if method is None and methods is None:
        names.append("sieve")
    if sample is not None:
        return make_plan(templates, nightly, read_sample(sample), names, settings)
    synthetic = synth(count=SYNTHETIC_SAMPLE, rows=rows, columns=columns, duplicates=0)
    return make_plan(templates, nightly, read_sample(synthetic), names, settings) | {"sample": None}
