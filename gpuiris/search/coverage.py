"""Keeps a run's pairs true to the records that the gallery holds.

Records are removed while a run goes on and between runs, and a backup can bring them back. So a
checkpoint lists the records that it may not cover, and those that return are searched then.
"""

from collections.abc import Callable

import numpy as np

from gpuiris.core.progress import log, track
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array, Templates, chunks
from gpuiris.gallery import Gallery
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.rescoring import score_records
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup

RESTORED_AT_ONCE = 1 << 16


class RemovalWatch:
    """Adds to a checkpoint's `uncovered` whenever the gallery has lost records."""

    def __init__(self, gallery: Gallery, checkpoint: Checkpoint) -> None:
        self._gallery, self._checkpoint = gallery, checkpoint
        self._content: str | None = None
        self._note(gallery)

    def _note(self, gallery: Gallery) -> None:
        if gallery.manifest.content != self._content:
            self._content = gallery.manifest.content
            removed = gallery.removed()
            removed = removed[removed < self._gallery.end]
            self._checkpoint.set_uncovered(np.union1d(self._checkpoint.uncovered, removed))

    def look(self) -> None:
        """Call this after each search, before its hits are added to the checkpoint."""
        self._note(self._gallery.latest())


def touching(hits: Hits, numbers: Array) -> Array:
    """Which pairs of enrolment numbers include one of `numbers`."""
    either: Array = np.isin(hits.probe, numbers) | np.isin(hits.gallery, numbers)
    return either


def pairs_of(setup: Setup, runner: Runner, numbers: Array) -> Hits:
    """The matching pairs that include one of these records, as a de-duplication states them."""
    found = []
    with track(
        "Searching earlier records again", len(numbers) * setup.gallery.end, "pairs"
    ) as advance:
        for chunk in chunks(len(numbers), RESTORED_AT_ONCE):
            hits = find_hits(setup, setup.gallery.templates(numbers[chunk]), runner, advance)
            found.append(hits.renumbered(probes=numbers[chunk]))
    hits = Hits.join(found)
    ends = np.sort([hits.probe, hits.gallery], axis=0)
    earlier, later = np.unique(ends[:, ends[0] < ends[1]], axis=1)
    # The earlier record is the probe by definition, which can change the shift in a tie.
    return score_records(setup, earlier, later, NO_MIN_KEY).renumbered(earlier, later)


def replace_pairs(checkpoint: Checkpoint, is_stale: Callable[[Hits], Array], added: Hits) -> None:
    """In a finished de-duplication. It is safe to repeat if the `added` pairs count as stale."""

    def revised(later_records: range, hits: Hits) -> Hits | None:
        stale = is_stale(hits)
        fresh = added[(added.gallery >= later_records.start) & (added.gallery < later_records.stop)]
        if not stale.any() and not len(fresh):
            return None
        return Hits.join([hits[~stale], fresh]).by_later_record()

    checkpoint.revise(revised)


def reconcile_pairs(
    setup: Setup, runner: Runner, checkpoint: Checkpoint, kept: Callable[[Hits], Hits]
) -> None:
    """Drop the pairs of removed records from a finished de-duplication, and add those of restored
    ones that are `kept`. It is safe to repeat after a kill."""
    removed = setup.gallery.removed()
    restored = np.setdiff1d(checkpoint.uncovered, removed)
    changed = np.union1d(removed, restored)
    if not len(changed):
        return
    added = Hits.join([])
    if len(restored):
        log.info(f"{len(restored):,} records are back that were missing from the search.")
        added = kept(pairs_of(setup, runner, restored))
    checkpoint.set_uncovered(changed)
    replace_pairs(checkpoint, lambda hits: touching(hits, changed), added)
    checkpoint.set_uncovered(removed)


def reconcile_hits(
    setup: Setup, runner: Runner, probes: Templates, checkpoint: Checkpoint
) -> tuple[Setup, Hits]:
    """A finished identification's hits among the records that the gallery holds now.

    A probe that hit a removed record is searched again, since another may take that rank.
    """
    hits = Hits.join(list(checkpoint.hits()))
    setup = setup.latest()
    removed = setup.gallery.removed()
    if len(np.setdiff1d(checkpoint.uncovered, removed)):
        log.info("Records are back that were missing from the search, so it is repeated.")
        hits = find_hits(setup, probes, runner)
    while len(stale := np.unique(hits.probe[np.isin(hits.gallery, removed)])):
        fresh = find_hits(setup, probes[stale], runner).renumbered(probes=stale)
        hits = Hits.join([hits[~np.isin(hits.probe, stale)], fresh]).ranked(setup.goal.scoring)
        setup = setup.latest()
        removed = setup.gallery.removed()
    return setup, hits
