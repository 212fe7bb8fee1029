"""Refuses a batch of probes whose codes are inverted, where only a search can show it.

Inverted codes match nobody, so every enrolled person among them would be cleared. The intake sees
the fault in the gallery's mean code, or by a trial on a small gallery. Some encoders' mean shows
nothing, and a trial on a large gallery takes the search's own speed.
"""

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.formats.fit import OVERRULE
from gpuiris.formats.fit.orientation import MIN_MATCHES, TRIED_RECORDS
from gpuiris.search.runners import Runner, find_hits
from gpuiris.search.setup import Setup

LEAST_TRIED, TRIED_SHARE = 32, 1 / 16  # of the probes
# Inverted and shifted by half a wavelength, a code matches its mate weakly, but never closely.
CLOSE_SCORE = 0.28
CONVINCING_SCORE = 0.35  # at a looser threshold, a few probes may match either way by chance


def _best_scores(setup: Setup, hits: Hits, probes: int) -> Array:
    """Of each probe's matches, and 1 where it has none."""
    matches, best = hits[setup.goal.matches(hits)], np.ones(probes)
    np.minimum.at(best, matches.probe, setup.goal.scoring.score(matches.differing, matches.valid))
    return best


def refuse_inverted(setup: Setup, runner: Runner | None, probes: Templates, hits: Hits) -> None:
    """If next to none of the `probes` has a close match in `hits`, try some of them inverted.

    Hits of further probes, such as these upside down, are passed over.
    """
    if len(setup.gallery) <= TRIED_RECORDS:
        return
    as_given = _best_scores(setup, hits[hits.probe < len(probes)], len(probes))
    if np.count_nonzero(as_given <= CLOSE_SCORE) >= MIN_MATCHES:
        return
    count = min(len(probes), max(LEAST_TRIED, int(TRIED_SHARE * len(probes))))
    rows = np.linspace(0, len(probes) - 1, count).astype(int)
    tried = probes[rows]
    inverted = Templates(~tried.codes & tried.masks, tried.masks, tried.columns)
    undone = _best_scores(setup, find_hits(setup, inverted, runner), count)
    matching = np.count_nonzero(undone < np.minimum(as_given[rows], CONVINCING_SCORE))
    better_as_given = np.count_nonzero(as_given[rows] < np.minimum(undone, CONVINCING_SCORE))
    if matching >= MIN_MATCHES * max(1, int(better_as_given)):
        raise InputError(
            "The input does not fit the gallery: it looks as if the codes are inverted. "
            f"Of {count} that were tried, {matching} match the gallery when inverted. Save codes "
            f"as the gallery's are. {OVERRULE}"
        )
