"""Every pair, exactly."""

from dataclasses import dataclass
from typing import Any

from gpuiris.gallery import Segment
from gpuiris.methods.base import Method, Query
from gpuiris.scores import Hits


@dataclass(frozen=True)
class Exhaustive(Method):
    name = "exhaustive"
    indexed = False

    @property
    def exact(self) -> bool:
        return True

    def search(self, query: Query, prepared: Any, segment: Segment, rows: int) -> Hits:
        return query.scan(segment.templates(slice(rows)), rows)
