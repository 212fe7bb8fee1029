"""Every pair, exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuiris.backends.blocks import Block
from gpuiris.methods.base import Method, ProbeBatch, QueuedHits


@dataclass(frozen=True)
class Exhaustive(Method):
    name = "exhaustive"
    indexed = False

    @property
    def exact(self) -> bool:
        return True

    def queue(self, batch: ProbeBatch, blocks: Sequence[Block]) -> QueuedHits:
        return batch.scan(blocks)
