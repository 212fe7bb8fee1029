"""`evaluate`: methods side by side with the exhaustive baseline."""

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.checks import require_number
from gpuiris.core.errors import InputError, OutputError
from gpuiris.core.files import PathLike, make_folder, write_json
from gpuiris.core.progress import log, track
from gpuiris.core.version import VERSION
from gpuiris.evaluation import identification, systems, verification, workload
from gpuiris.evaluation.dataset import Dataset, Split, scratch_gallery, split
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import read_records
from gpuiris.formats.outputs import claim
from gpuiris.methods import METHODS, USUAL_METHODS
from gpuiris.methods.bloom import SAMPLE, model
from gpuiris.search.settings import Settings, parse_options
from gpuiris.search.setup import Setup

MAX_LABELLED = 200_000
MAX_ENTRIES = 500
# Settings that only an evaluation has, each 0 or 1. All but the last belong to `bloom`.
MODES = ("rescore", "accept", "drop", "both_eyes")


@dataclass(frozen=True)
class Entry:
    """One method with one choice of settings."""

    method: str
    options: Mapping[str, float]

    def __str__(self) -> str:
        settings = ",".join(f"{name}={value:g}" for name, value in self.options.items())
        return f"{self.method}:{settings}" if settings else self.method

    @property
    def both_eyes(self) -> bool:
        return bool(self.options.get("both_eyes"))

    @property
    def own_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in MODES}

    def trial(self, setup: Setup, sets: Split) -> systems.Trial:
        accept, drop = bool(self.options.get("accept")), bool(self.options.get("drop"))
        rescore = bool(self.options.get("rescore", 1)) and not (accept or drop)
        if self.method == "bloom" and (self.both_eyes or not rescore):
            return systems.of_forest(setup, sets, self.own_options, accept, drop, rescore)
        if self.both_eyes:
            return systems.of_both_eyes(setup, sets)
        return systems.of_method(setup, sets, self.method, self.own_options)


def _settings_of(method: str) -> set[str]:
    modes = {"bloom": MODES, "exhaustive": MODES[-1:]}.get(method, ())
    return {*modes, *(METHODS[method].options if method in METHODS else ())}


def entries(methods: Iterable[str], sweep: Mapping[str, Sequence[float]]) -> list[Entry]:
    """The baselines first. A sweep applies to each method that leaves that setting open."""
    found, unused = list[Entry](), set(sweep)
    for text in methods:
        name, _, settings = text.partition(":")
        fixed = parse_options(filter(None, settings.split(",")))
        swept = {key: sweep[key] for key in sweep if key in _settings_of(name) - set(fixed)}
        unused -= set(swept)
        if len(found) + math.prod(map(len, swept.values())) > MAX_ENTRIES:
            raise InputError(f"That is over {MAX_ENTRIES} settings to try. Sweep fewer values.")
        found += [
            Entry(name, fixed | dict(zip(swept, values, strict=True)))
            for values in product(*swept.values())
        ]
    if unused:
        raise InputError(f"No method given has the setting {unused.pop()!r} left open to sweep.")
    for entry in found:
        modes = {
            name: entry.options[name]
            for name in MODES
            if name in entry.options and name in _settings_of(entry.method)
        }
        Settings(entry.method, options={k: x for k, x in entry.options.items() if k not in modes})
        for name, value in modes.items():
            require_number(name, value, 0, 1, whole=True)
    baselines = [Entry("exhaustive", {})]
    if any(entry.both_eyes for entry in found):
        baselines.append(Entry("exhaustive", {"both_eyes": 1}))
    others = (entry for entry in found if entry.method != "exhaustive")
    return list({str(entry): entry for entry in (*baselines, *others)}.values())


def _result(entry: Entry, setup: Setup, sets: Split) -> dict[str, Any]:
    trial, enrolled, genuine = entry.trial(setup, sets), len(sets.enrolled[0]), len(sets.mates)
    result = {
        "method": entry.method,
        "label": str(entry),
        "settings": trial.settings,
        "both_eyes": entry.both_eyes,
    }
    result |= identification.rates(trial.answers, genuine, enrolled)
    result["operating_point"] = identification.operating_point(
        trial.threshold, trial.accepted, trial.answers, genuine
    )
    if bloom := trial.bloom:
        size = bloom.mean_size(sets.enrolled[0][: 4 * SAMPLE], setup.backend)
        result["theta"] = model.theta(
            bloom.height, size, len(sets.enrolled) * min(bloom.leaves, enrolled)
        )
    return result | workload.measure(
        trial, enrolled, genuine, len(sets.enrolled), setup.goal.scoring
    )


def _claimed(folder: Path, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise OutputError(f"{folder} is a file. Name a folder for the results.")
    claim([folder / "results.json"], ".json", overwrite)
    claim([folder / "report.html"], ".html", overwrite)


def evaluate(
    *inputs: Input,
    output: PathLike | None = None,
    methods: Sequence[str] = USUAL_METHODS,
    sweep: Mapping[str, Sequence[float]] | None = None,
    distractors: Input | None = None,
    enrolled: int | None = None,
    merge_labels: bool = False,
    seed: int = 0,
    format: str | None = None,
    id_from: str = "stem",
    labels: PathLike | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    backend: str = "auto",
    max_shift: int = 16,
    score: str = "normalised",
    threshold: float | None = None,
    fpir: float | None = None,
) -> dict[str, Any]:
    """Split labelled templates, run each method, and return what `results.json` holds.

    A method is a name, or "name:setting=value,...". `sweep` gives settings several values.
    `enrolled` is the number of eyes in the gallery, filled up with `distractors`; by default all.
    """
    given: dict[str, Any] = {
        "backend": backend,
        "max_shift": max_shift,
        "score": score,
        "threshold": threshold,
        "fpir": fpir,
    }
    settings = Settings(**given)
    chosen = entries([methods] if isinstance(methods, str) else methods, sweep or {})
    require_number("seed", seed, 0, 1 << 31, whole=True)
    if enrolled is not None:
        require_number("enrolled", enrolled, 2, math.inf, whole=True)
    if output is not None:
        _claimed(Path(output), overwrite)
    dataset = Dataset.of(
        read_records(inputs, skip_bad, MAX_LABELLED, format=format, id_from=id_from, labels=labels)
    )
    extra = None if distractors is None else read_records([distractors], skip_bad).templates
    templates = dataset.records.templates
    if extra is not None and extra.geometry != templates.geometry:
        raise InputError(
            f"The distractors are {extra.geometry}, but the input is {templates.geometry}."
        )

    with tempfile.TemporaryDirectory(prefix="gpuiris-") as folder:
        errors, merged = dataset.checked(
            Path(folder, "all"),
            threshold,
            backend=backend,
            max_shift=max(max_shift, Settings.max_shift),
        )
        if errors and not merge_labels:
            log.warning(f"{len(errors)} pairs of eyes match across labels. See --merge-labels.")
        dataset = merged if merge_labels else dataset
        splits = {
            both: split(dataset, extra, enrolled, seed, both)
            for both in {entry.both_eyes for entry in chosen}
        }
        setup = Setup.make(
            scratch_gallery(Path(folder, "enrolled"), splits[False].enrolled[0]), settings
        )
        shapes = [
            (h, w)
            for h in verification.HEIGHTS
            if h <= templates.geometry.rows
            for w in verification.WIDTHS
        ]
        shapes = shapes if any(entry.method == "bloom" for entry in chosen) else []
        results, filters = [], []
        with track("Evaluating", len(chosen) + len(shapes) + 1, "steps") as advance:
            codes = verification.of_codes(dataset, setup.backend, setup.goal.scoring)
            advance(1)
            for shape in shapes:
                filters.append(verification.of_filters(dataset, setup.backend, *shape))
                advance(1)
            for entry in chosen:
                results.append(_result(entry, setup, splits[entry.both_eyes]))
                advance(1)
    for result in results:
        baseline = results[result["both_eyes"]]
        ours, theirs = (own["workload"]["by_size"] for own in (result, baseline))
        units = () if result is baseline else ("bits", "seconds")
        result["pays_from"] = {unit: workload.pays_from(ours, theirs, unit) for unit in units}

    report = {
        "version": VERSION,
        "backend": setup.backend_note,
        "settings": given | {"seed": seed, "merge_labels": merge_labels},
        "data": {
            "templates": len(templates),
            "eyes": len(np.unique(dataset.eye)),
            "geometry": str(templates.geometry),
        },
        "split": splits[False].counts(),
        "both_eyes_split": splits[True].counts() if True in splits else None,
        "label_errors": errors,
        "verification": {"codes": codes, "bloom": filters},
        "methods": results,
    }
    if output is not None:
        from gpuiris.evaluation.report import write_report

        make_folder(Path(output))
        write_json(Path(output, "results.json"), report)
        write_report(Path(output, "report.html"), report)
    return report
