"""One offline page for the person who decides on suspected duplicates."""

from collections.abc import Iterator
from importlib.resources import files
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.files import replacing
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array, index_in_run
from gpuiris.formats.tables import Table
from gpuiris.linkage.evidence import Evidence
from gpuiris.linkage.findings import Findings
from gpuiris.linkage.pictures import picture
from gpuiris.search.setup import Setup

CLUSTERS, PAIRS, ROWS = 500, 10, 500  # the most that are shown: clusters, pairs of each, list rows
KEPT_PAIRS = 16  # the weakest of each subject's, from which those are chosen
LOW_OVERLAP = 0.6  # of a typical matching pair's valid bits
MAX_TRACED = 200  # subjects in a cluster that is searched for a single link
BINS = 50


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


class Review:
    """Keeps a bounded share of the duplicates."""

    def __init__(self, setup: Setup, findings: Findings) -> None:
        self._plan, self._findings, self._kept = setup, findings, list[Evidence]()
        self._links = np.zeros(len(findings.groups.members), np.int64)
        for evidence in findings.evidence():
            self._add(evidence)

    def _scores(self, hits: Hits) -> Array:
        return self._plan.goal.scoring.score(hits.differing, hits.valid)

    def _add(self, evidence: Evidence) -> None:
        np.add.at(
            self._links, np.searchsorted(self._findings.groups.members, [evidence.a, evidence.b]), 1
        )
        order = np.lexsort((-self._scores(evidence.best), evidence.both_eyes, evidence.a))
        self._kept.append(evidence[order[index_in_run(evidence.a[order]) < KEPT_PAIRS]])

    def _histogram(self) -> tuple[list[list[int]], float]:
        """Matching pairs within and across subjects; and the valid bits of a typical one."""
        counts, valid, subject = np.zeros(2 * BINS, np.int64), 0, self._findings.subjects.of
        for hits in self._findings.hits():
            bins = np.minimum((self._scores(hits) * 2 * BINS).astype(int), BINS - 1)
            counts += np.bincount(
                bins + BINS * (subject(hits.probe) != subject(hits.gallery)), minlength=2 * BINS
            )
            valid += int(hits.valid.sum(dtype=np.int64))
        return counts.reshape(2, BINS).tolist(), valid / max(1, int(counts.sum()))

    def _picture(self, hits: Hits, row: int) -> list[str] | None:
        if not hits.valid[row]:
            return None
        pair = self._plan.gallery.templates(np.array([hits.probe[row], hits.gallery[row]]))
        return picture(pair[:1], pair[1:], int(hits.shift[row]))

    def _clusters(self, typical_bits: float) -> Iterator[dict[str, Any]]:
        """The least convincing first: by the number of doubts, then by the worst score."""
        kept, members = Evidence.join(self._kept), self._findings.groups.members
        group = np.searchsorted(members, self._findings.groups.names)
        scores, sizes = self._scores(kept.best), np.bincount(group)
        order = np.lexsort((-scores, kept.both_eyes, group[np.searchsorted(members, kept.a)]))
        kept, scores = kept[order], scores[order]
        names, firsts, counts = np.unique(
            group[np.searchsorted(members, kept.a)], return_index=True, return_counts=True
        )
        if not len(names):
            return
        links = np.bincount(group, self._links)[names].astype(int) // 2
        single = np.isin(names, group[self._links == 1]) & (sizes[names] > 2)
        for row in np.flatnonzero(
            ~single & (sizes[names] > 5) & (sizes[names] <= MAX_TRACED) & (links == counts)
        ):
            own = slice(firsts[row], firsts[row] + counts[row])
            single[row] = has_bridge(np.array([kept.a[own], kept.b[own]]).T.tolist())
        doubts = {
            "one eye only": ~np.minimum.reduceat(kept.both_eyes, firsts),
            "low overlap": np.minimum.reduceat(kept.best.valid, firsts)
            < LOW_OVERLAP * typical_bits,
            "held by a single link": single,
        }
        worst, numbers = np.maximum.reduceat(scores, firsts), np.cumsum(sizes > 1)
        for row in np.lexsort((-worst, -np.sum(list(doubts.values()), axis=0)))[:CLUSTERS]:
            shown = kept[np.arange(firsts[row], firsts[row] + min(counts[row], PAIRS))]
            pairs = [
                pair
                | {"other_score": pair["other_score"] if shown.other.valid[place] else None}
                | {"other_shift": int(shown.other.shift[place])}
                | {"pictures": [self._picture(hits, place) for hits in (shown.best, shown.other)]}
                for place, pair in enumerate(shown.table(self._plan, self._findings.subjects))
            ]
            yield {
                "number": int(numbers[names[row]]),
                "subjects": int(sizes[names[row]]),
                "links": int(links[row]),
                "worst": float(worst[row]),
                "doubts": [doubt for doubt, found in doubts.items() if found[row]],
                "pairs": pairs,
            }

    def write(self, path: Path, summary: dict[str, Any], token: str) -> None:
        """After the tables, whose passes have filled this in. `token` names the run."""
        import jinja2

        histogram, typical_bits = self._histogram()
        unsure = (table.id[table.status == "inconclusive"] for table in self._findings.status())
        conflicts: Table = next(self._findings.conflicts())
        assets = {
            name: files(__package__).joinpath(name).read_text("utf-8")
            for name in ("page.html", "page.js")
        }
        page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
            assets["page.html"]
        )
        text = page.render(
            summary,
            script=assets["page.js"],
            data={"token": token, "clusters": list(self._clusters(typical_bits))},
            histogram=histogram,
            inconclusive=list(islice(chain.from_iterable(unsure), ROWS)),
            conflicts=list(islice(conflicts, ROWS)),
            conflict_rows=len(conflicts),
        )
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
