"""The limit on one batch's matches, checked while they are found and before memory runs out."""

import threading
from collections.abc import Iterable

from gpuiris.core.errors import InputError
from gpuiris.core.scores import Hits

MAX_BATCH_HITS = 30_000_000


class TooManyHitsError(InputError):
    """A batch has more matches than the limit."""


def check_hit_count(count: int) -> None:
    if count > MAX_BATCH_HITS:
        raise TooManyHitsError(
            f"One batch of probes has over {MAX_BATCH_HITS:,} matches. The threshold is far too "
            "loose, or tens of thousands of records are copies: lower --threshold, or remove them."
        )


class HitTally:
    """Counts the hits of one call of a backend, piece by piece and from any thread."""

    def __init__(self) -> None:
        self._count, self._lock = 0, threading.Lock()

    def counted(self, hits: Hits) -> Hits:
        with self._lock:
            self._count += len(hits)
            check_hit_count(self._count)
        return hits

    def joined(self, parts: Iterable[Hits]) -> Hits:
        """All the hits, counted as each part is made."""
        return Hits.join([self.counted(part) for part in parts])
