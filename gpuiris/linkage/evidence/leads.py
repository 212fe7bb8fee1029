"""Follows each lead to the subjects' other eyes, and keeps those that match together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gpuiris.core.progress import track
from gpuiris.core.scores import NO_MIN_KEY, Hits
from gpuiris.core.templates import Array, Templates
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.search.artefacts import Fetch, Grader, without_flat_patches
from gpuiris.search.base_runner import Runner
from gpuiris.search.decoys import PROBES_PER_DECOY, decoy_rotation
from gpuiris.search.presentations import signed_ways
from gpuiris.search.rescoring import score_records
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup
from gpuiris.search.together import TwoEyeRule

MAX_DECOYS = 1 << 16


@dataclass(frozen=True)
class Leads:
    """For hits between the records of `subjects`. Without a `rule`, no lead is kept."""

    setup: Setup
    subjects: Subjects
    rule: TwoEyeRule | None

    @classmethod
    def of(cls, setup: Setup, subjects: Subjects, stricter: float | None) -> Self:
        """`stricter` is what decoys have called for, or None if eyes are judged alone."""
        rule = None
        if stricter and subjects.any_with_two_eyes:
            rule = TwoEyeRule.of(setup.threshold, setup.gallery.population, stricter)
        return cls(setup, subjects, rule)

    @property
    def searching(self) -> Setup:
        """The setup whose searches return leads too."""
        return self.setup.with_leads(self.rule is not None)

    def kept(self, hits: Hits) -> Hits:
        """The matches, and the leads that match together with the other eyes."""
        keep, subjects = self.setup.goal.matches(hits), self.subjects
        if self.rule:
            rows = np.flatnonzero(~keep & (signed_ways(hits) == 0))
            rows = rows[subjects.of(hits.probe[rows]) != subjects.of(hits.gallery[rows])]
            keep[rows] = self._together(hits[rows], subjects.records.templates)
        return hits if keep.all() else hits[keep]

    def _scores(self, records: Array, probes: Fetch, others: Fetch) -> Array:
        """Of the (2, count) pairs of `records`; 0.5 where their masks do not overlap."""
        hits = score_records(self.setup, records[0], records[1], NO_MIN_KEY, others, probes)
        scores = np.full(records.shape[1], 0.5)
        scores[hits.probe] = self.setup.goal.scoring.score(hits.differing, hits.valid)
        return scores

    def _together(self, leads: Hits, probes: Fetch) -> Array:
        """`probes` gives the templates of the leads' probes, and of those subjects' other eyes."""
        assert self.rule is not None
        goal, fetch = self.setup.goal, self.subjects.records.templates
        ends = np.array([leads.probe, leads.gallery])
        other_ends = self.subjects.other_eye[ends].astype(np.int64)
        scores = goal.scoring.score(leads.differing, leads.valid)
        rows = np.flatnonzero((other_ends >= 0).all(axis=0) & (scores <= self.rule.lead))
        other_scores = self._scores(other_ends[:, rows], probes, fetch)
        # Where the other eyes match alone, that pair is the evidence.
        rows = rows[self.rule.matches(scores[rows], other_scores) & (other_scores > goal.threshold)]
        together = np.zeros(len(leads), bool)
        if len(rows):
            surprise = self._surprise_of_texture(ends[:, rows], other_ends[:, rows], probes)
            together[rows] = surprise >= self.rule.needed
        return together

    def _surprise_of_texture(self, ends: Array, other_ends: Array, probes: Fetch) -> Array:
        """A person's two captures share a sensor and its artefacts, which would count twice. So
        score them without flat patches, allow for their redundancy, and take off what the
        crossed pairs of eyes show: those share the artefacts, and not the irises."""
        assert self.rule is not None
        fetch, grader = self.subjects.records.templates, Grader(self.setup.gallery, self.setup.goal)
        crossed = [[ends[0], other_ends[1]], [other_ends[0], ends[1]]]
        records = np.concatenate([ends, other_ends, *crossed], axis=1)
        scores = self._scores(records, without_flat_patches(probes), without_flat_patches(fetch))
        excess = grader.excess_redundancy(records[0], records[1], probes, fetch)
        surprises = self.rule.surprise(0.5 - (0.5 - scores) / np.sqrt(np.maximum(excess, 1)))
        lead, other, crossed_one, crossed_other = surprises.reshape(4, -1)
        surprise: Array = lead + other - crossed_one - crossed_other
        return surprise

    def search_decoys(self, runner: Runner, numbers: Array) -> tuple[int, int]:
        """Search the gallery for some of these records, with both of their subject's eyes rotated
        far round. Returns how many were searched, and how many matched someone together."""
        rotation = decoy_rotation(self.setup.goal.scoring)
        count = min(len(numbers) // PROBES_PER_DECOY, MAX_DECOYS)
        if not self.rule or not rotation or not count:
            return 0, 0
        drawn = np.random.default_rng(6).choice(numbers, count, replace=False)

        def decoys(numbers: Array) -> Templates:
            return self.subjects.records.templates(numbers).rotated(rotation)

        with track(
            "Searching decoys of both eyes", count * self.setup.gallery.end, "pairs"
        ) as step:
            hits = find_hits(self.searching, decoys(drawn), runner, step, as_a_check=True)
        leads = hits[~self.setup.goal.matches(hits)].renumbered(probes=drawn)
        return count, int(np.count_nonzero(self._together(leads, decoys)))
