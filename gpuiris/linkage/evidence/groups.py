"""Connected components of a graph whose edges come a batch at a time."""

import numpy as np

from gpuiris.core.columns import looked_up
from gpuiris.core.templates import Array


class Groups:
    """A group is named by its least member. Only the numbers that have an edge take up memory.

    `members` lists those numbers in order, and `names` has each one's group.
    """

    def __init__(self) -> None:
        self.members: Array = np.empty(0, np.int64)
        self.names: Array = np.empty(0, np.int64)

    def of(self, numbers: Array) -> Array:
        """Each number's group. A number with no edge is a group by itself."""
        return looked_up(numbers, self.members, self.names)

    def link(self, one: Array, other: Array) -> None:
        """Join the groups of `one[i]` and `other[i]`, for every i."""
        ends = np.array([self.of(one), self.of(other)], np.int64)
        ends = ends[:, ends[0] != ends[1]]
        if not ends.size:
            return
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        joined, nodes = np.unique(ends, return_inverse=True)
        edges = coo_array(
            (np.ones(ends.shape[1], bool), tuple(nodes.reshape(2, -1))), (len(joined),) * 2
        )
        _, components = connected_components(edges, directed=False)
        _, least, component = np.unique(components, return_index=True, return_inverse=True)
        members = np.union1d(self.members, joined)
        self.names = looked_up(self.of(members), joined, joined[least][component])
        self.members = members
