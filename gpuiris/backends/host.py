"""A batch on a backend that works in the host's memory, where a call is done when it returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from gpuiris.backends.blocks import Block, parts_of, split_by_part
from gpuiris.backends.protocol import (
    UNKNOWN_SIMILARITY,
    Backend,
    ForestSearch,
    Found,
    Queued,
    Request,
)
from gpuiris.backends.sketches import Screen
from gpuiris.core.limits import HitTally, check_hit_count
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array


def unranked_roots(probes: int, trees: int) -> Array:
    """What `select_roots` would give, where every tree is descended and no root is compared."""
    selected = np.zeros((3, probes, trees), np.int32)
    selected[0], selected[2] = np.arange(trees), UNKNOWN_SIMILARITY
    return selected


class HostBatch(ABC):
    """Each search in terms of the backend's primitives. A backend adds its own screen."""

    def __init__(self, backend: Backend, request: Request) -> None:
        self.backend, self.request = backend, request

    def as_block(self) -> Block:
        return Block.of(self.request.probes)

    @abstractmethod
    def screen(self, blocks: Sequence[Block], screen: Screen) -> Queued: ...

    def scan(self, blocks: Sequence[Block]) -> Queued:
        request, scoring, top = self.request, self.request.scoring, self.request.top
        min_keys, found = request.min_keys.copy(), []
        searched = 0
        for part in parts_of(blocks):
            rows, start = int(request.rows_met(part.first, len(part)).max(initial=0)), 0
            while start < rows:
                # Each probe's K-th best so far is its min key for the next, longer stretch.
                stop = min(rows, start + max(4 * top, 7 * searched)) if top else rows
                stretch = slice(start, stop)
                gallery = part.templates(stretch)
                hits = self.backend.scan(request.probes, gallery, stretch, scoring, min_keys)
                hits = hits.offset(0, part.first)
                found.append(hits[hits.gallery < request.stops[hits.probe]])
                if top:
                    ranked = Hits.join(found).ranked(scoring)
                    last = ranked[ranked.ranks() == top]
                    # In a tie the earlier record stays, so a later one must do better.
                    min_keys[last.probe] = np.minimum(last.rank_key(scoring) + 1, request.kept_key)
                    kept = ranked.rank_key(scoring) >= request.kept_key
                    found = [ranked[kept | (ranked.ranks() <= top)]]
                check_hit_count(sum(map(len, found)))
                searched += stop - start
                start = stop
        return lambda: Found(Hits.join(found))

    def score(self, blocks: Sequence[Block], pairs: Array) -> Hits:
        request, tally, found = self.request, HitTally(), []
        for part, indexes in split_by_part(parts_of(blocks), pairs[1]):
            listed = np.array([pairs[0, indexes], pairs[1, indexes] - part.first])
            hits = self.backend.score_pairs(
                request.probes, part.templates(listed[1]), listed, request.scoring, request.min_keys
            )
            found.append(tally.counted(hits).offset(0, part.first))
        return Hits.join(found)

    def search_forests(self, blocks: Sequence[Block], search: ForestSearch) -> Queued:
        backend, leaves = self.backend, search.leaves
        filters = backend.bloom_filters(search.templates, search.shape, search.shifts)
        scored, compared = np.zeros((2, len(filters)), np.int64)
        found = []
        for block in blocks:
            for part in block.parts:
                index = block.index_of(part)
                for probes, rows in self.request.runs(part.first, len(part)):
                    trees, queries = -(-rows // leaves), filters[probes]
                    if search.compares_roots(trees):
                        roots, weights = index.read("roots", slice(trees)), index.read("weights")
                        count = search.descended(trees)
                        selected = backend.select_roots(queries, roots, weights[:trees], count)
                        compared[probes] += len(search.shifts) * trees
                    else:
                        selected = unranked_roots(len(queries), trees)
                    nodes = index.read("nodes", selected[0].ravel())
                    node, _, steps, _ = backend.descend(queries, nodes, selected, search.rule)
                    reached = (selected[0] - 1) * leaves + node
                    real = (node >= leaves) & (reached < rows)
                    compared[probes] += steps.sum(axis=1)
                    scored[probes] += real.sum(axis=1)
                    pairs = [
                        np.nonzero(real)[0] + probes.start,
                        reached[real] + np.int64(part.first),
                    ]
                    hits = self.score([block.only(part)], np.array(pairs, np.int64))
                    found.append(self.request.pruned(hits))
        return lambda: Found(Hits.join(found), scored, compared)
