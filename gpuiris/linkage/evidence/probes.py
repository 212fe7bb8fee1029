"""Doubts and statuses for probes that are not in the gallery."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuiris.core.records import Labels, Records, as_labels
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.formats.intake import Intake
from gpuiris.formats.tables import Table
from gpuiris.gallery.numbering import Chained, InMemory, Numbered
from gpuiris.linkage.evidence.doubts import PARTNERS, Doubts
from gpuiris.linkage.evidence.status import (
    INCONCLUSIVE,
    FairChance,
    Seen,
    seen_in_matches,
    statuses,
)
from gpuiris.search.presentations import Presenter
from gpuiris.search.quality import Quality
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup


def doubts_among(
    setup: Setup,
    records: Numbered,
    pairs: Hits,
    presenter: Presenter,
    probe_redundancy: Callable[[Array], Array] | None = None,
) -> Doubts:
    """For matching pairs of `records`. Those with one name and side count as one eye."""
    numbers = np.union1d(pairs.probe, pairs.gallery)
    labels = records.labels(numbers)
    eyes = 3 * labels.first_of_subject() + labels.eyes
    return Doubts(
        setup,
        presenter.views(records.templates),
        lambda asked: eyes[np.searchsorted(numbers, asked)],
        lambda: [pairs],
        probe_redundancy=probe_redundancy,
    )


def doubts_of_hits(
    setup: Setup, runner: Runner | None, probes: Records, quality: Quality, hits: Hits
) -> Array:
    """An index into `DOUBTS` for each hit of a probe. One that does not match has no doubt."""
    end, goal = setup.gallery.end, setup.goal
    matching = goal.matches(hits)
    pairs = hits[matching].offset(end, 0)
    records = Chained({0: setup.gallery, end: InMemory(probes)})

    def judge(pairs: Hits) -> Doubts:
        return doubts_among(
            setup, records, pairs, Presenter(), lambda numbers: quality.redundancy[numbers - end]
        )

    judged = judge(pairs)
    if goal.top and goal.top < PARTNERS:
        # The top K may hide the other matches that would show a probe to be suspect.
        full = np.flatnonzero(np.bincount(hits.probe[matching]) == goal.top)
        cut_short = np.intersect1d(full, judged.unconvinced - end)
        if len(cut_short):
            wider = replace(setup, goal=replace(goal, top=PARTNERS))
            more = find_hits(wider, probes.templates[cut_short], runner)
            more = more[goal.matches(more) & (more.ranks() > goal.top)]
            more = more.renumbered(probes=cut_short + end)
            judged = judge(Hits.join([pairs, more]))
    doubts = np.zeros(len(hits), np.uint8)
    doubts[matching] = next(iter(judged))[1][: len(pairs)]
    return doubts


def faults_of(intake: Intake, labels: Labels) -> Array:
    """Why each record could not be searched fairly, as the intake found; or an empty string."""
    causes = dict(intake.misfits) | dict(intake.skipped)
    if not causes:
        return np.zeros(len(labels), "S1")
    return as_labels(causes.get(record_id.decode(), "") for record_id in labels.ids.tolist())


def unsearched_flags(setup: Setup, probes: Templates, quality: Quality) -> Array:
    """The `Seen` flags that probes have before they are searched."""
    flags = np.zeros(len(probes), np.uint8)
    flags[~FairChance(setup).of_templates(probes)] |= np.uint8(Seen.TOO_MASKED)
    flags[quality.no_texture] |= np.uint8(Seen.NO_TEXTURE)
    flags[quality.noisy] |= np.uint8(Seen.TOO_NOISY)
    return flags


def status_table(labels: Labels, seen: Array, faults: Array) -> Table:
    """A probe with a fault is inconclusive, unless it has found a match for all that."""
    names, reasons = statuses(seen)
    faulty = (faults != b"") & (seen & (Seen.OTHER_SUBJECT | Seen.OWN_SUBJECT).value == 0)
    return Table(
        id=labels.ids,
        status=np.where(faulty, INCONCLUSIVE, names),
        subject=labels.names,
        reason=np.where(faulty, faults, reasons),
    )


def add_matches(seen: Array, rows: Array, same_subject: Array, doubts: Array) -> None:
    """Set the flags of the probes in `rows`, each of which has one matching pair."""
    np.bitwise_or.at(seen, rows, seen_in_matches(same_subject, doubts))
    # A probe that matches its own subject's record has been identified, however masked it is.
    identified = rows[same_subject & (doubts == 0)]
    seen[identified] &= np.uint8(Seen.OWN_SUBJECT | Seen.OTHER_SUBJECT)
