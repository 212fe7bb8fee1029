"""What a system returned for each probe, reduced to what the error rates need."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from gpuiris.core.templates import Array, index_in_run

RANKS = 20  # the length of a candidate list


@dataclass(frozen=True)
class Answers:
    """Arrays with one value for each probe. A score is infinite where there is none."""

    best_score: Array
    accepted: Array  # whether the best candidate passes the system's threshold
    candidates: Array  # how many records were candidates
    hit: Array  # whether the mate was one of them
    mate_rank: Array  # from 1; 0 if it was not listed
    mate_score: Array
    mate_accepted: Array

    @classmethod
    def join(cls, parts: Sequence["Answers"]) -> "Answers":
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    @classmethod
    def from_candidates(
        cls, count: int, probe: Array, score: Array, accepted: Array, is_mate: Array
    ) -> "Answers":
        """From the candidates of `count` probes, in order of probe and then from the best down."""
        rank = index_in_run(probe) + 1

        def by_probe(values: Array, chosen: Array, missing: float | bool) -> Array:
            spread = np.full(count, missing)
            spread[probe[chosen]] = values[chosen]
            return spread

        is_listed_mate = is_mate & (rank <= RANKS)
        return cls(
            best_score=by_probe(score, rank == 1, np.inf),
            accepted=by_probe(accepted, rank == 1, False),
            candidates=np.bincount(probe, minlength=count),
            hit=by_probe(is_mate, is_mate, False),
            mate_rank=by_probe(rank, is_listed_mate, 0),
            mate_score=by_probe(score, is_listed_mate, np.inf),
            mate_accepted=by_probe(accepted, is_listed_mate, False),
        )

    def either_eye(self, pairs: Array) -> "Answers":
        """Each of `pairs` (2, count) of probes as one search, where the better eye counts."""
        left, right = pairs
        better = np.where(self.mate_score[left] <= self.mate_score[right], left, right)
        return Answers(
            best_score=self.best_score[pairs].min(axis=0),
            accepted=self.accepted[left] | self.accepted[right],
            candidates=self.candidates[pairs].sum(axis=0),
            hit=self.hit[left] | self.hit[right],
            mate_rank=self.mate_rank[better],
            mate_score=self.mate_score[better],
            mate_accepted=self.mate_accepted[left] | self.mate_accepted[right],
        )
