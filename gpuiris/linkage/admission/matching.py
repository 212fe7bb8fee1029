"""Searches applications against everyone who is enrolled or held, and stores their matches."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.provenance import Provenance
from gpuiris.core.records import LEFT, RIGHT
from gpuiris.core.scores import Hits, Scoring
from gpuiris.core.templates import Array, Templates, index_in_run
from gpuiris.gallery import Gallery
from gpuiris.gallery.numbering import HELD
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import Matches
from gpuiris.gallery.scratch import scratch_gallery
from gpuiris.linkage.evidence.doubts import ONLY_TOGETHER, PARTNERS
from gpuiris.linkage.evidence.leads import Leads
from gpuiris.linkage.evidence.probes import doubts_among
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.linkage.evidence.weighing import with_both_eyes
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.driver import runs_of_ways, search_for_probes
from gpuiris.search.evasion import convincing, for_other_ways
from gpuiris.search.inversion import refuse_inverted
from gpuiris.search.presentations import Presenter, signed_ways, with_ways
from gpuiris.search.probe_files import FiledProbes
from gpuiris.search.runners import find_hits, running
from gpuiris.search.setup import Setup
from gpuiris.search.together import kept_strictness

EXHAUSTIVE_RECORDS = 4096  # fewer do not repay an index


def _hits_among(setups: Sequence[Setup], applicants: Gallery, probes: Templates) -> Hits:
    """`setups` has one for each way in which the probes are presented."""
    found = []
    for rows, setup in runs_of_ways(setups, len(probes)) if len(applicants) and len(probes) else ():
        method = Exhaustive() if len(applicants) <= EXHAUSTIVE_RECORDS else setup.method
        hits = find_hits(replace(setup, gallery=applicants, method=method), probes[rows])
        found.append(hits.offset(rows.start, 0))
    return Hits.join(found)


def _telling(register: Register, hits: Hits) -> Hits:
    """Less the matches with unusable captures, and those between the captures of one eye."""
    held = np.flatnonzero(hits.gallery >= HELD)
    ends = np.array([hits.probe[held], hits.gallery[held]])
    captures, numbers = register.captures[ends - HELD], np.unique(ends)
    sides = register.records.labels(numbers).eyes[np.searchsorted(numbers, ends)]
    own = captures.application[0] == captures.application[1]
    useful = (captures.application[1] > 0) & (captures.fault[1] == b"")
    useful &= ~own | (sides[0] * sides[1] == LEFT * RIGHT)
    return hits[np.setdiff1d(np.arange(len(hits)), held[~useful], assume_unique=True)]


def _unknown(stored: Hits, hits: Hits) -> Hits:
    """Those that are not `stored`, each once, whichever of its records was the probe."""
    both = Hits.join([stored, hits])
    keys = np.array([*np.sort([both.probe, both.gallery], axis=0), np.abs(signed_ways(both))])
    order = np.lexsort(keys)
    firsts = order[np.diff(keys[:, order], prepend=-1).any(axis=0)]
    return both[np.sort(firsts[firsts >= len(stored)])]


def _best_few(hits: Hits, scoring: Scoring) -> Hits:
    """A flood of copies must not be stored as all its pairs. So each capture keeps its best few
    matches among the enrolled and among the held, and its earliest. Whoever is cleared of these
    is searched again."""
    kind = 2 * hits.probe + (hits.gallery >= HELD)
    by_score = np.lexsort((hits.gallery, -hits.rank_key(scoring), kind))
    by_age = np.lexsort((hits.gallery, kind))
    rank = index_in_run(kind[by_score])
    return hits[np.union1d(by_score[rank < PARTNERS], by_age[rank == 0])]


class ApplicantSearch:
    """`setup` follows the decoys. `eyes` is the rule on eyes.

    `scratch` is a folder that does not exist yet."""

    def __init__(
        self,
        register: Register,
        setup: Setup,
        presenter: Presenter,
        eyes: str,
        provenance: Provenance,
        scratch: Path,
    ) -> None:
        self._register, self.setup, self._presenter = register, setup, presenter
        self._eyes, self._provenance, self._scratch = eyes, provenance, scratch

    def search(
        self, applications: Array, test_sign: bool = False
    ) -> tuple[Hits, Array, dict[str, Any]]:
        """Their captures' hits, the numbers of those that are set aside, and a summary.

        With `test_sign`, captures that match only when they are inverted are refused.
        """
        register, ways = self._register, len(self._presenter.ways)
        numbers = register.captures_of(applications)
        upright = register.records.templates(numbers)
        in_ways = (self._presenter.presented(upright, way) for way in range(ways))
        probes: Templates = FiledProbes.write(in_ways, upright.geometry)
        subjects = Subjects.in_register(register, numbers, self._presenter)
        leads = self._eyes == "together" and subjects.any_with_two_eyes

        def by_way(setup: Setup) -> list[Setup]:
            return [setup.with_leads(leads), *[for_other_ways(setup, self._presenter)] * (ways - 1)]

        with running(self.setup) as runner:
            found = search_for_probes(
                self.setup, runner, probes, Checkpoint(None, {}), self._provenance, by_way
            )
            if test_sign:
                refuse_inverted(found.setup, runner, upright, found.hits)
        self.setup, probes = found.setup, probes.hiding(found.set_aside)
        parts = [found.hits, _hits_among(by_way(self.setup), register.held, probes).offset(0, HELD)]
        first_new = HELD + register.held.end
        if len(numbers) > 1 and numbers[-1] >= first_new:
            batch = scratch_gallery(self._scratch, register.holding.templates)
            in_batch = _hits_among(by_way(self.setup), batch, probes).offset(0, first_new)
            parts.append(in_batch[in_batch.gallery < numbers[in_batch.probe % len(numbers)]])
        hits = Hits.join(parts)
        way, row = np.divmod(hits.probe, max(len(numbers), 1))
        hits = with_ways(replace(hits, probe=numbers[row]), way)
        set_aside = numbers[found.set_aside.reshape(ways, len(numbers)).any(axis=0)]
        return hits[convincing(self.setup, self._presenter, hits)], set_aside, found.summary

    def _by_the_rule(self, hits: Hits) -> Hits:
        """Those that the rule on eyes lets count."""
        register, setup = self._register, self.setup
        if self._eyes != "both" and setup.goal.matches(hits).all():
            return hits
        numbers, _ = register.whole_people(np.union1d(hits.probe, hits.gallery))
        subjects = Subjects.in_register(register, numbers, self._presenter)
        probe, gallery = np.searchsorted(numbers, [hits.probe, hits.gallery])
        hits = replace(hits, probe=probe, gallery=gallery)
        if self._eyes == "both":
            hits = hits[with_both_eyes(setup, subjects, hits)]
        else:
            stricter = kept_strictness(register.gallery, setup.goal.scoring)
            hits = Leads.of(setup, subjects, stricter).kept(hits)
        return hits.renumbered(numbers, numbers)

    def store(self, hits: Hits) -> None:
        register, stored, goal = self._register, self._register.matches, self.setup.goal
        known = stored[stored.touching(np.unique(hits.probe))].hits
        hits = _unknown(known, self._by_the_rule(_telling(register, hits)))
        hits = _best_few(hits, goal.scoring)
        matching, doubts = goal.matches(hits), np.full(len(hits), ONLY_TOGETHER)
        judged = doubts_among(self.setup, register.records, hits[matching], self._presenter)
        _, doubts[matching] = next(iter(judged))
        register.matches = Matches.join([stored, Matches.of(hits, doubts)])

    def again(self, applications: Array) -> None:
        self.store(self.search(applications)[0])
