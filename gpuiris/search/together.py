"""When two eyes match together, though neither does alone.

An eye's *surprise* is -ln of the rate at which impostors reach its score. Two independent impostor
eyes reach a sum of x with the chance exp(-x)(1 + x), and a pair of subjects matches together if
that chance is no greater than one eye's at the threshold. To find such pairs, a search also returns
its *leads*: the pairs that reach a looser threshold.
"""

import math
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Array
from gpuiris.gallery import Gallery
from gpuiris.search.calibration import Calibration
from gpuiris.search.threshold import Threshold

LEAD_FACTOR = 1000  # impostors that are leads, for each that is a match
MOST_LEADS = 1  # false ones for each probe, where a given threshold is so loose
MOST_LEAD_RATE = 1e-4  # the calibration's tail starts here


@dataclass(frozen=True)
class TwoEyeRule:
    """`lead` is the threshold for leads. Two impostors' eyes, paired in one way, reach the
    `needed` surprise with this `chance`."""

    calibration: Calibration
    lead: float
    needed: float
    chance: float

    @classmethod
    def of(cls, threshold: Threshold, templates: int, stricter: float = 1.0) -> Self | None:
        """For a gallery of so many `templates`, with a chance that is so many times `stricter`.
        None where there is no calibration, or the threshold is too loose to leave room for leads.
        """
        calibration = threshold.calibration
        rate = calibration.false_rate(threshold.value)
        if not rate:
            return None
        lead_rate = min(LEAD_FACTOR * rate, MOST_LEADS / max(templates, 1), MOST_LEAD_RATE)
        lead = min(tail.score_at(lead_rate / tail.share**2) for tail in calibration.tails)
        needed = alone = math.log(stricter / rate)
        for _ in range(8):  # each step gains a digit or more
            needed = alone + math.log1p(needed)
        lead = math.floor(1e4 * lead) / 1e4
        return cls(calibration, lead, needed, rate / stricter) if lead > threshold.value else None

    def surprise(self, scores: Array) -> Array:
        """Among the impostors of whichever group of records reaches each score most easily."""
        by_tail = [
            np.maximum(0, (tail.score - scores) / tail.slope - math.log10(tail.rate))
            - 2 * math.log10(tail.share)
            for tail in self.calibration.tails
        ]
        surprise: Array = math.log(10) * np.min(by_tail, axis=0)
        return surprise

    def matches(self, scores: Array, other_scores: Array) -> Array:
        """For pairs of subjects with these scores of their two eyes. NaN matches nothing."""
        has_lead = np.minimum(scores, other_scores) <= self.lead
        together: Array = self.surprise(scores) + self.surprise(other_scores) >= self.needed
        return has_lead & together


def kept_strictness(gallery: Gallery, scoring: Scoring) -> float:
    """How many times stricter the rule must be on this gallery, as its decoys have shown."""
    return float(gallery.retained("together", asdict(scoring)) or 1)


def keep_strictness(gallery: Gallery, scoring: Scoring, stricter: float) -> None:
    gallery.retain("together", asdict(scoring), stricter)
