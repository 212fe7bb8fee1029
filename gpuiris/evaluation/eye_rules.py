"""How many enrolled people each rule on eyes misses, at the threshold that a run would use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.records import LEFT, RIGHT, Labels
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.evaluation.exact import score_pairs
from gpuiris.evaluation.intervals import Tally, estimate
from gpuiris.evaluation.splits import NO_MATE, Split
from gpuiris.evaluation.systems import StoredEyes
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.linkage.evidence.leads import Leads
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.search.presentations import Presenter
from gpuiris.search.setup import Setup


@dataclass(frozen=True)
class _Returns:
    """One split's enrolled people who come again with both eyes, and whom each rule misses."""

    person: Array
    missed: dict[str, Array]

    def count(self, person_weights: Array) -> dict[str, Tally]:
        weights = person_weights[:, self.person]
        trials = weights.sum(axis=1, keepdims=True)
        return {rule: Tally(weights @ rows[:, None], trials) for rule, rows in self.missed.items()}


def _missed(setup: Setup, enrolled: Templates, probes: Templates, folder: Path) -> dict[str, Array]:
    """Both hold each person's left eye and then their right, row for row.

    They are stored as two subjects for each person, and judged by the code that judges a run.
    """
    templates, count = Templates.join([enrolled, probes]), len(probes)
    names = (np.arange(2 * count) // 2).astype("S")
    labels = Labels(names, names, np.resize(np.array([LEFT, RIGHT], np.uint8), 2 * count))
    subjects = Subjects.in_gallery(scratch_gallery(folder, templates, labels), Presenter())
    mates = np.array([count + np.arange(count), np.arange(count)])
    hits = score_pairs(setup.backend, templates, templates, mates, setup.goal.scoring)

    def eyes_of_each_person(found: Hits) -> Array:
        return np.bincount(found.gallery // 2, minlength=count // 2)

    alone = eyes_of_each_person(hits[setup.goal.matches(hits)])
    alone_or_together = eyes_of_each_person(Leads.of(setup, subjects, 1.0).kept(hits))
    return {"together": alone_or_together == 0, "either": alone == 0, "both": alone < 2}


def people_missed(
    setup: Setup, splits: Sequence[Split], galleries: Sequence[StoredEyes], folder: Path
) -> dict[str, Any] | None:
    """By exhaustive search, for each value of `--eyes`. None if nobody has probes of both eyes."""
    returns = []
    for number, (split, gallery) in enumerate(zip(splits, galleries, strict=True)):
        searches = split.two_eye_searches()
        probes = searches[:, split.mates[searches[0]] != NO_MATE].T.ravel()
        if len(probes):
            rows, dataset = split.probe_rows[0][probes], split.dataset
            enrolled = gallery.stored[0].templates(split.mates[probes])
            missed = _missed(setup, enrolled, dataset.records.templates[rows], folder / str(number))
            returns.append(_Returns(dataset.person[rows[::2]], missed))
    if not returns:
        return None
    people = 1 + max(int(each.person.max()) for each in returns)
    rates = estimate(returns, _Returns.count, people, max(len(each.person) for each in returns))
    return {
        rule: {"missed": rate.value, "missed_interval": rate.interval}
        for rule, (rate,) in rates.items()
    }
