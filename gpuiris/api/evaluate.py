"""`evaluate`: methods side by side with the exhaustive baseline."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.evaluation.dataset import read_dataset
from gpuiris.evaluation.entries import MethodChoice, chosen_methods, parse_entries
from gpuiris.evaluation.experiment import Design, run_experiment
from gpuiris.evaluation.outputs import claim_results, write_results
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, read_records
from gpuiris.search.settings import Settings


@verb
def evaluate(
    *inputs: Input,
    output: PathLike | None = None,
    method: MethodChoice | Sequence[MethodChoice] | None = None,
    methods: MethodChoice | Sequence[MethodChoice] | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    distractors: Input | None = None,
    enrolled: int | None = None,
    merge_labels: bool = False,
    splits: int | None = None,
    seed: int = 0,
    format: str | None = None,
    id_from: str = "stem",
    labels: PathLike | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
) -> dict[str, Any]:
    """Compare methods with exhaustive search on labelled templates, and say which to use.

    `method`, also spelt `methods`, is one or a list of: a name, "name:setting=value,...", or an
    object like `CustomMethod`. `sweep` gives settings several values. `enrolled` is the number of
    eyes in the gallery, which is filled up with `distractors`, or else with some made from the
    input. Failed encodings in the input are counted as failures to enrol; `skip_bad` drops those
    among the distractors. Returns what `results.json` holds.
    """
    settings = Settings.from_keywords(
        backend=backend, max_shift=max_shift, score=score, threshold=threshold, fpir=fpir
    )
    entries = parse_entries(chosen_methods(method, methods), sweep or {})
    design = Design(enrolled=enrolled, merge_labels=merge_labels, splits=splits, seed=seed)
    if output is not None:
        claim_results(Path(output), overwrite)
    dataset = read_dataset(inputs, InputOptions(format=format, id_from=id_from, labels=labels))
    given = None
    if distractors is not None:
        given = read_records([distractors], InputOptions(skip_bad=skip_bad)).templates
    results = run_experiment(dataset, given, entries, design, settings)
    if output is not None:
        write_results(Path(output), results)
    return results
