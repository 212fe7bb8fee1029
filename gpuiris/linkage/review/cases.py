"""Puts the cases in the order that they need attention, and divides them into pages."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuiris.core.templates import Array, chunks
from gpuiris.linkage.review.selection import MAX_CLUSTER_PAIRS, Selection, subject_of

PAGE_PAIRS = 500  # a page takes no further case once it has this many pairs
PART_PAIRS = MAX_CLUSTER_PAIRS  # a case that shows more is spread over pages, in parts
MAX_LISTED_MEMBERS = 20_000  # of one case, that a page names beside those whose pairs it shows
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


@dataclass
class Page:
    """Each of `cases` takes the next `shown` of the rows in `facts`."""

    cases: list[dict[str, Any]] = field(default_factory=list)
    facts: list[Array] = field(default_factory=list)
    pair_count: int = 0


class Cases:
    """From the `facts` of `ShownPairs`. Each array here has an item for each case."""

    def __init__(self, facts: Array, selection: Selection) -> None:
        self._selection, self._names = selection, list(selection.subject_numbers)
        # Within a case: what reviewers have put in question, what is undecided, what holds the
        # case together, and then the weakest.
        questioned = facts["disputed"] | facts["contradicted"]
        keys = (-facts["score"], ~facts["one_eye"], ~facts["spanning"], facts["decided"])
        self._facts = facts[np.lexsort((*keys, ~questioned, facts["case"]))]
        self._numbers, self._firsts, self._shown = np.unique(
            self._facts["case"], return_index=True, return_counts=True
        )
        self._by_case = np.argsort(selection.member_case, kind="stable")
        member_case = selection.member_case[self._by_case]
        self._first_members = np.searchsorted(member_case, self._numbers)
        self._subjects = np.searchsorted(member_case, self._numbers, "right") - self._first_members
        links = self._sum_over_members(selection.member_pairs) // 2
        self._pairs = links + self._count(self._facts["contradicted"])

    def _count(self, flags: Array) -> Array:
        """How many of each case's shown pairs have the flag."""
        return np.add.reduceat(flags, self._firsts, dtype=np.int64)

    def _sum_over_members(self, values: Array) -> Array:
        sums = np.concatenate([[0], values[self._by_case].cumsum()])
        totals: Array = sums[self._first_members + self._subjects] - sums[self._first_members]
        return totals

    def _facts_of(self, case: int) -> Array:
        return self._facts[self._firsts[case] : self._firsts[case] + self._shown[case]]

    def counts(self) -> dict[str, int]:
        clusters, facts = self._numbers > 0, self._facts
        cleared = self._count(facts["cleared"])
        return {
            "clusters": int(clusters.sum()),
            "duplicates": int((self._pairs - cleared)[clusters].sum()),
            "doubtful": int((self._pairs - cleared)[~clusters].sum()),
            "cleared": int(cleared.sum()),
            "undecided": int(np.count_nonzero(~facts["decided"])),
            "left_out": int(self._pairs.sum()) - len(facts),
        }

    def _held_by_one_link(self) -> Array:
        several = (self._numbers > 0) & (self._subjects > 2)
        held: Array = several & (self._sum_over_members(self._selection.member_pairs == 1) > 0)
        # Otherwise the link joins two rings, of at least three subjects each.
        traced = (self._subjects >= 6) & (self._subjects <= MAX_TRACED)
        traced &= several & ~held & (self._shown == self._pairs)
        for case in np.flatnonzero(traced).tolist():
            links = self._facts_of(case)
            links = links[~links["contradicted"]]
            held[case] = has_bridge(np.array([links["a"], links["b"]]).T.tolist())
        return held

    def _weaknesses(self, typical_valid_bits: float) -> dict[str, Array]:
        facts = self._facts
        low_overlap = facts["matched"] & (facts["valid_bits"] < LOW_OVERLAP * typical_valid_bits)
        return {
            "one eye only": self._count(facts["one_eye"] & ~facts["cleared"]) > 0,
            "low overlap": self._count(low_overlap & ~facts["cleared"]) > 0,
            "held by a single link": self._held_by_one_link(),
        }

    def _members_with_other_pairs(self, case: int, facts: Array) -> list[str] | None:
        """The case's subjects that have pairs beside those in `facts`. None if too many."""
        if len(facts) == self._pairs[case]:
            return []
        if self._subjects[case] > MAX_LISTED_MEMBERS:
            return None
        first, links = self._first_members[case], facts[~facts["contradicted"]]
        indexes = self._by_case[first : first + self._subjects[case]]
        members = self._selection.members[indexes]
        ends = np.searchsorted(members, np.concatenate([links["a"], links["b"]]))
        more = self._selection.member_pairs[indexes] > np.bincount(ends, minlength=len(members))
        return [self._names[number] for number in subject_of(members[more]).tolist()]

    def _parts(self, typical_valid_bits: float) -> Iterator[tuple[dict[str, Any], Array]]:
        """Undecided cases come first. Of those: the questioned, clusters, and doubtful pairs."""
        facts, weaknesses = self._facts, self._weaknesses(typical_valid_bits)
        decided = self._count(~facts["decided"]) == 0
        questioned = self._count(facts["disputed"] | facts["contradicted"]) > 0
        worst = np.maximum.reduceat(facts["score"], self._firsts)
        keys = (-worst, -np.sum(list(weaknesses.values()), axis=0), self._numbers < 0)
        for case in np.lexsort((*keys, ~questioned, decided)).tolist():
            parts = chunks(self._shown[case], PART_PAIRS)
            for part_number, part in enumerate(parts, 1):
                shown = self._facts_of(case)[part]
                described = {
                    "cluster": max(int(self._numbers[case]), 0),
                    "subjects": int(self._subjects[case]),
                    "pairs": int(self._pairs[case]),
                    "shown": len(shown),
                    "part": part_number,
                    "parts": len(parts),
                    "weaknesses": [name for name, found in weaknesses.items() if found[case]],
                    "others": self._members_with_other_pairs(case, shown),
                }
                yield described, shown

    def pages(self, typical_valid_bits: float) -> Iterator[Page]:
        """There is always at least one."""
        page = Page()
        for described, facts in self._parts(typical_valid_bits):
            if page.pair_count >= PAGE_PAIRS:
                yield page
                page = Page()
            page.cases.append(described)
            page.facts.append(facts)
            page.pair_count += len(facts)
        yield page
