"""Puts the sections in the order that they need attention, and divides them into pages."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.linkage.review.selection import MAX_CLUSTER_PAIRS, PairSelection, subject_of

PAGE_PAIRS = 500  # a page takes no further section once it has this many pairs
PART_PAIRS = MAX_CLUSTER_PAIRS  # a section that shows more is spread over pages, in parts
MAX_LISTED_MEMBERS = 20_000  # of one section, that a page names beside those whose pairs it shows
LOW_OVERLAP = 0.6  # of a typical matching pair's valid bits
MAX_TRACED = 200  # subjects in a cluster that is searched for a single link


def has_bridge(edges: list[list[int]]) -> bool:
    """Whether one of a connected graph's edges alone holds it together."""
    neighbours: dict[int, list[int]] = {}
    for a, b in edges:
        neighbours.setdefault(a, []).append(b)
        neighbours.setdefault(b, []).append(a)
    depths: dict[int, int] = {}

    def highest(node: int, parent: int, depth: int) -> int:
        """The least depth that the node's subtree reaches by another way; -1 if it has a bridge."""
        least = depths[node] = depth
        for other in neighbours[node]:
            if other != parent:
                reached = depths[other] if other in depths else highest(other, node, depth + 1)
                least = min(least, reached)
        return -1 if depth and least == depth else least

    return highest(edges[0][0], -1, 0) < 0


class Sections:
    """From the `facts` of `ShownPairs`. Each array here has an item for each section."""

    def __init__(self, facts: Array, selection: PairSelection) -> None:
        self._selection, self._subject_keys = selection, list(selection.subject_numbers)
        # Within a section: what reviewers have put in question, what is undecided, what holds
        # the section together, and then the weakest.
        keys = (-facts["score"], ~facts["one_eye"], ~facts["spanning"], facts["decided"])
        self._facts = facts[np.lexsort((*keys, ~facts["questioned"], facts["section"]))]
        self._numbers, self._firsts, self._shown = np.unique(
            self._facts["section"], return_index=True, return_counts=True
        )
        self._by_section = np.argsort(selection.member_section, kind="stable")
        member_section = selection.member_section[self._by_section]
        self._first_members = np.searchsorted(member_section, self._numbers)
        self._subjects = (
            np.searchsorted(member_section, self._numbers, "right") - self._first_members
        )
        links = self._sum_over_members(selection.member_pairs) // 2
        self._pairs = links + self._count(self._facts["contradicted"])

    def _count(self, flags: Array) -> Array:
        """How many of each section's shown pairs have the flag."""
        return np.add.reduceat(flags, self._firsts, dtype=np.int64)

    def _sum_over_members(self, values: Array) -> Array:
        sums = np.concatenate([[0], values[self._by_section].cumsum()])
        totals: Array = sums[self._first_members + self._subjects] - sums[self._first_members]
        return totals

    def _facts_of(self, section: int) -> Array:
        return self._facts[self._firsts[section] : self._firsts[section] + self._shown[section]]

    def counts(self) -> dict[str, int]:
        clusters, facts = self._numbers > 0, self._facts
        cleared = self._count(facts["cleared"])
        return {
            "all_clusters": int(clusters.sum()),
            "duplicates": int((self._pairs - cleared)[clusters].sum()),
            "doubtful": int((self._pairs - cleared)[~clusters].sum()),
            "cleared": int(cleared.sum()),
            "left_out": int(self._pairs.sum()) - len(facts),
        }

    def _held_by_one_link(self) -> Array:
        several = (self._numbers > 0) & (self._subjects > 2)
        held: Array = several & (self._sum_over_members(self._selection.member_pairs == 1) > 0)
        # Otherwise the link joins two rings, of at least three subjects each.
        traced = (self._subjects >= 6) & (self._subjects <= MAX_TRACED)
        traced &= several & ~held & (self._shown == self._pairs)
        for section in np.flatnonzero(traced).tolist():
            links = self._facts_of(section)
            links = links[~links["contradicted"]]
            held[section] = has_bridge(np.array([links["a"], links["b"]]).T.tolist())
        return held

    def _weaknesses(self) -> dict[str, Array]:
        facts = self._facts
        valid_bits = facts["valid_bits"][facts["matched"]]
        typical_valid_bits = valid_bits.sum() / max(1, len(valid_bits))
        low_overlap = facts["matched"] & (facts["valid_bits"] < LOW_OVERLAP * typical_valid_bits)
        return {
            "one eye only": self._count(facts["one_eye"] & ~facts["cleared"]) > 0,
            "low overlap": self._count(low_overlap & ~facts["cleared"]) > 0,
            "held by a single link": self._held_by_one_link(),
        }

    def _members_with_other_pairs(self, section: int, facts: Array) -> list[tuple[str, int]] | None:
        """The section's subjects that have pairs beside those in `facts`. None if too many."""
        if len(facts) == self._pairs[section]:
            return []
        if self._subjects[section] > MAX_LISTED_MEMBERS:
            return None
        first, links = self._first_members[section], facts[~facts["contradicted"]]
        indexes = self._by_section[first : first + self._subjects[section]]
        members = self._selection.members[indexes]
        ends = np.searchsorted(members, np.concatenate([links["a"], links["b"]]))
        more = self._selection.member_pairs[indexes] > np.bincount(ends, minlength=len(members))
        return [self._subject_keys[number] for number in subject_of(members[more]).tolist()]

    def _parts(self) -> Iterator[tuple[dict[str, Any], range]]:
        """Undecided sections come first. Of those: the questioned, clusters, and doubtful pairs."""
        facts, weaknesses = self._facts, self._weaknesses()
        decided = self._count(~facts["decided"]) == 0
        questioned = self._count(facts["questioned"]) > 0
        worst = np.maximum.reduceat(facts["score"], self._firsts)
        keys = (-worst, -np.sum(list(weaknesses.values()), axis=0), self._numbers < 0)
        for section in np.lexsort((*keys, ~questioned, decided)).tolist():
            rows = range(self._firsts[section], self._firsts[section] + self._shown[section])
            parts = chunks(len(rows), PART_PAIRS)
            for part_number, part in enumerate(parts, 1):
                shown = self._facts_of(section)[part]
                described = {
                    "cluster": max(int(self._numbers[section]), 0),
                    "subjects": int(self._subjects[section]),
                    "pairs": int(self._pairs[section]),
                    "shown": len(shown),
                    "part": part_number,
                    "parts": len(parts),
                    "weaknesses": [name for name, found in weaknesses.items() if found[section]],
                    "others": self._members_with_other_pairs(section, shown),
                }
                yield described, rows[part]

    def pages(self) -> Iterator[tuple[list[dict[str, Any]], Array]]:
        """Each page's sections and facts. A section takes the next `shown` of those facts."""
        sections: list[dict[str, Any]] = []
        rows: list[int] = []
        for described, shown in self._parts():
            sections.append(described)
            rows.extend(shown)
            if len(rows) >= PAGE_PAIRS:
                yield sections, self._facts[rows]
                sections, rows = [], []
        if sections:
            yield sections, self._facts[rows]
