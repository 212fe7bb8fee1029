"""Searches a batch of applicants against the gallery and against itself."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.provenance import Provenance
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.linkage.admission.applicants import Applicants
from gpuiris.linkage.probe_matches import WithProbes, doubts_among
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.driver import search_for_probes
from gpuiris.search.inversion import refuse_inverted
from gpuiris.search.runners import find_hits, running
from gpuiris.search.setup import Setup

EXHAUSTIVE_BATCH = 4096  # records; a smaller batch does not repay an index of its own


@dataclass(frozen=True)
class Matches:
    """The matching `pairs` and their `doubts`, numbered as in `records`.

    The probe is an applicant's record as presented. The other is an enrolled record, or an
    earlier record of the batch, upright. `set_aside` has an item for each record of the batch.
    """

    setup: Setup
    records: WithProbes
    pairs: Hits
    doubts: Array
    set_aside: Array
    summary: dict[str, Any]


def _within_batch(setup: Setup, applicants: Applicants, aside: Array, scratch: Path) -> Hits:
    if len(applicants) < 2:
        return Hits.join([])
    batch = scratch_gallery(scratch / "batch", applicants.records.templates)
    if len(batch) <= EXHAUSTIVE_BATCH:
        batch_setup = replace(setup, gallery=batch, method=Exhaustive())
    else:
        batch_setup = Setup.make(batch, setup.settings, None, setup.threshold)
    hits = find_hits(batch_setup, applicants.presented.hiding(aside))
    return hits[hits.gallery < applicants.record_of(hits.probe)]


def find_matches(
    setup: Setup,
    applicants: Applicants,
    first_time: Gallery | None,
    admitted: Array,
    provenance: Provenance,
    scratch: Path,
    sign_is_unknown: bool,
) -> Matches:
    """When a batch is repeated, `first_time` is the gallery as it was back then, and
    `admitted` lists the enrolment numbers that the batch was given. Those count as the batch's."""
    checkpoint = Checkpoint(None, {} if first_time is None else {"decoys": None})
    with running(setup) as runner:
        found = search_for_probes(setup, runner, applicants.presented, checkpoint, provenance)
        if sign_is_unknown:
            refuse_inverted(found.setup, runner, applicants.records.templates, found.hits)
    setup, end = found.setup, found.setup.gallery.end
    in_gallery = found.hits[~np.isin(found.hits.gallery, admitted)]
    in_batch = _within_batch(setup, applicants, found.set_aside, scratch)
    pairs = Hits.join([in_gallery.offset(end, 0), in_batch.offset(end, end)])
    records = WithProbes(setup.gallery, applicants.presented, applicants.presented_labels)
    reference = setup if first_time is None else replace(setup, gallery=first_time)
    _, doubts = next(iter(doubts_among(reference, records, pairs)))
    by_way = found.set_aside.reshape(len(applicants.ways), len(applicants))
    set_aside = np.logical_or.reduce(by_way)
    return Matches(reference, records, pairs, doubts, set_aside, found.summary)
