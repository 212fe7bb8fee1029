"""Exact scores for listed pairs of a gallery's records."""

from dataclasses import replace

import numpy as np

from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, chunks
from gpuiris.search.artefacts import Fetch
from gpuiris.search.setup import Setup


def score_records(
    setup: Setup,
    probes: Array,
    others: Array,
    min_key: int,
    fetch: Fetch | None = None,
    fetch_probes: Fetch | None = None,
) -> Hits:
    """Score the enrolment numbers `probes[i]` against `others[i]`; or, with `fetch`, its numbers.
    `fetch_probes` gives the probes' templates where those come from elsewhere.

    The hits are the pairs that reach `min_key`. Both their `probe` and their `gallery` are i.
    """
    fetch, found = fetch or setup.gallery.templates, []
    for chunk in chunks(len(probes), 8 * setup.gallery.geometry.chunk_rows):
        distinct, probe_rows = np.unique(probes[chunk], return_inverse=True)
        hits = setup.backend.score_pairs(
            (fetch_probes or fetch)(distinct),
            fetch(others[chunk]),
            np.array([probe_rows, np.arange(len(probe_rows))]),
            setup.goal.scoring,
            np.full(len(distinct), min_key),
        )
        found.append(replace(hits, probe=hits.gallery).offset(chunk.start, chunk.start))
    return Hits.join(found)
