"""Sorts the pairs into sections, and chooses those to show where a section has too many.

A section is what a reviewer sees together: a cluster, or a connected set of pairs that link
nothing because they are doubted or cleared. A cluster's section has the cluster's number, and the
others have negative numbers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.formats.tables import Table
from gpuiris.gallery.marks import SAME
from gpuiris.linkage.evidence.groups import Groups

# The most pairs that a section may have and still be shown whole. One `same` for each member
# settles a cluster, but each doubtful pair needs a mark of its own, so many more are shown.
MAX_CLUSTER_PAIRS, MAX_DOUBTFUL_PAIRS = 2_000, 50_000

# A member is a subject in one section. Its key is the cluster's number, or 0, above these bits.
SUBJECT_BITS = 32

_LINK = np.dtype([("a", np.int64), ("b", np.int64), ("row", np.int64), ("cost", np.float64)])


def subject_of(members: Array) -> Array:
    return members & ((1 << SUBJECT_BITS) - 1)


def subjects_in(table: Table, side: str = "") -> Iterator[tuple[str, int]]:
    """Each row's subject, as its name and its application. `side` is "_a" or "_b" for pairs."""
    return zip(table[f"subject{side}"].tolist(), table[f"application{side}"].tolist(), strict=True)


def _spanning_forest(links: Array) -> Array:
    """The links of least cost that join all that `links` join. Ties go to the earlier link."""
    if len(links) < 2:
        return links
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import minimum_spanning_tree

    links = links[np.argsort(links["cost"], kind="stable")]
    members, ends = np.unique([links["a"], links["b"]], return_inverse=True)
    low, high = np.sort(ends.reshape(2, -1), axis=0).astype(np.int32)  # for older SciPy
    # A sparse matrix would add up a repeated link. Its weights are ranks, which name the links.
    _, ranks = np.unique(low.astype(np.int64) * len(members) + high, return_index=True)
    graph = coo_array((ranks + 1.0, (low[ranks], high[ranks])), (len(members),) * 2)
    forest: Array = links[np.sort(minimum_spanning_tree(graph).data.astype(np.int64)) - 1]
    return forest


def _totals(keys: Array, counts: Array) -> tuple[Array, Array]:
    """The distinct keys in order, and the sum of each one's counts."""
    distinct, indexes = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(indexes, counts, len(distinct)).astype(np.int64)


@dataclass(frozen=True)
class ChosenPairs:
    """The `rows` of a table to show, each with its section and its two members.

    The `spanning` pairs of a section are the fewest that join all its members.
    """

    rows: Array
    section: Array
    a: Array
    b: Array
    spanning: Array


class PairSelection:
    """Made in one pass over the pairs, in memory that grows with their subjects alone.

    `subject_numbers` numbers the subjects from 0. `members` is in order, and
    `member_pairs` and `member_section` have each one's count of pairs and its section.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        self.subject_numbers: dict[tuple[str, int], int] = {}
        self.members = self.member_pairs = np.empty(0, np.int64)
        forest, first_row = np.empty(0, _LINK), 0
        for table in tables:
            links = self._links(table, first_row)
            first_row += len(table)
            self.members, self.member_pairs = _totals(
                np.concatenate([self.members, links["a"], links["b"]]),
                np.concatenate([self.member_pairs, np.ones(2 * len(links))]),
            )
            forest = _spanning_forest(np.concatenate([forest, links]))
        self._spanning_rows = forest["row"]

        self._unclustered = Groups()
        outside = forest[forest["a"] >> SUBJECT_BITS == 0]
        self._unclustered.link(outside["a"], outside["b"])
        self.member_section = self._section_of(self.members)
        self._cluster_of_subject = np.zeros(len(self.subject_numbers), np.int64)
        np.maximum.at(self._cluster_of_subject, subject_of(self.members), self.member_section)

        sections, pair_ends = _totals(self.member_section, self.member_pairs)
        limits = np.where(sections > 0, MAX_CLUSTER_PAIRS, MAX_DOUBTFUL_PAIRS)
        self._too_large = sections[pair_ends > 2 * limits]

    def _members_of(self, table: Table) -> tuple[Array, Array]:
        numbers, cluster = self.subject_numbers, table.cluster.astype(np.int64)
        a, b = (
            np.array([numbers.setdefault(subject, len(numbers)) for subject in side], np.int64)
            for side in (subjects_in(table, "_a"), subjects_in(table, "_b"))
        )
        return cluster << SUBJECT_BITS | a, cluster << SUBJECT_BITS | b

    def _links(self, table: Table, first_row: int) -> Array:
        """A contradicted pair is left out, since it is shown with the cluster that it is in."""
        links = np.empty(len(table), _LINK)
        links["a"], links["b"] = self._members_of(table)
        links["row"] = first_row + np.arange(len(table))
        # So that the work ends, a cluster keeps to the links that have been confirmed, and
        # doubtful pairs move on to those that have no mark yet. After that, the best score wins.
        preferred = np.where(table.cluster > 0, table.mark == SAME, table.mark == "")
        links["cost"] = np.nan_to_num(table.score, nan=1.0) - 2 * preferred
        return links[~table.contradicted]

    def _section_of(self, members: Array) -> Array:
        cluster = members >> SUBJECT_BITS
        return np.where(cluster > 0, cluster, -1 - self._unclustered.of(members))

    def choose(self, table: Table, first_row: int) -> ChosenPairs:
        """For a second pass. A large section shows only its spanning and its marked pairs."""
        a, b = self._members_of(table)
        cluster = self._cluster_of_subject[subject_of(a)] * table.contradicted
        a, b = (
            np.where(cluster > 0, cluster << SUBJECT_BITS | subject_of(members), members)
            for members in (a, b)
        )
        section = self._section_of(a)
        spanning = np.isin(first_row + np.arange(len(table)), self._spanning_rows)
        rows = np.flatnonzero(spanning | (table.mark != "") | ~np.isin(section, self._too_large))
        return ChosenPairs(rows, section[rows], a[rows], b[rows], spanning[rows])
