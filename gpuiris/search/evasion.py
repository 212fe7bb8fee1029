"""Searches a gallery's own records upside down and mirrored, as applicants are searched."""

import time
from dataclasses import replace

import numpy as np

from gpuiris.core.progress import track
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.gallery import Gallery
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.coverage import replace_pairs
from gpuiris.search.presentations import Presenter, signed_ways, with_ways
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup

RECORDS_AT_ONCE = 1 << 14
SAVE_SECONDS = 60  # each save reads all of the checkpoint's pairs


def for_other_ways(setup: Setup, presenter: Presenter) -> Setup:
    """Each way of presenting an eye is another chance of a false match, so those but the upright
    one need a stricter score."""
    threshold = setup.threshold.for_chances(len(presenter.ways))
    return replace(setup, goal=replace(setup.goal, threshold=threshold))


def convincing(setup: Setup, presenter: Presenter, hits: Hits) -> Array:
    """Which hits are upright, or reach the threshold of the other ways."""
    stands: Array = signed_ways(hits) == 0
    if not stands.all():
        stands |= for_other_ways(setup, presenter).goal.matches(hits)
    return stands


def _save(checkpoint: Checkpoint, searched: range, found: Hits) -> None:
    def searched_again(hits: Hits) -> Array:
        again: Array = (hits.gallery >= searched.start) & (signed_ways(hits) != 0)
        return again

    replace_pairs(checkpoint, searched_again, found)
    checkpoint.set_record({**checkpoint.record, "evasion_done": searched.stop})


def _end_of_segment(gallery: Gallery, records: slice) -> int:
    """Of the last that holds any of these records. Only matches with earlier records count, so
    no later segment is searched."""
    size = gallery.manifest.segment_rows
    return min(gallery.end, int(-(-records.stop // size) * size))


def search_evasion(setup: Setup, runner: Runner, checkpoint: Checkpoint) -> None:
    """Add to a finished de-duplication the pairs whose later record matches in another way than
    upright. The record's `evasion_done` says how many records have been searched so."""
    gallery, presenter = setup.gallery, Presenter(checkpoint.record["mirror"])
    start = checkpoint.record["evasion_done"]
    parts = chunks(gallery.end, RECORDS_AT_ONCE, start)
    met = sum((part.stop - part.start) * _end_of_segment(gallery, part) for part in parts)
    pairs = met * (len(presenter.ways) - 1)
    stricter, found, last_save = for_other_ways(setup, presenter), [], time.monotonic()
    with track("Searching other presentations", pairs, "pairs") as advance:
        for chunk in parts:
            numbers = np.arange(chunk.start, chunk.stop)
            records = gallery.templates(numbers).hiding(np.isin(numbers, checkpoint.set_aside))
            probes = presenter.in_ways(records, first_way=1)
            before = _end_of_segment(gallery, chunk)
            hits = find_hits(stricter, probes, runner, advance, before=before)
            way, row = np.divmod(hits.probe, len(numbers))
            hits = with_ways(replace(hits, probe=numbers[row]), way + 1)
            found.append(hits[hits.gallery < hits.probe].swapped())
            if chunk.stop == gallery.end or time.monotonic() - last_save > SAVE_SECONDS:
                _save(checkpoint, range(start, chunk.stop), Hits.join(found))
                start, found, last_save = chunk.stop, [], time.monotonic()
