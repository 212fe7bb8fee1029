"""Every pair, exactly."""

from dataclasses import dataclass
from typing import Any

from gpuiris.core.scores import Hits
from gpuiris.gallery import Segment
from gpuiris.methods.base import Method, ProbeBatch


@dataclass(frozen=True)
class Exhaustive(Method):
    name = "exhaustive"
    indexed = False

    @property
    def exact(self) -> bool:
        return True

    def search(self, batch: ProbeBatch, prepared: Any, segment: Segment, rows: int) -> Hits:
        return batch.scan(segment.templates(slice(rows)), rows)
