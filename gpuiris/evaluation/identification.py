"""Open-set rates, from what a system returned for each probe."""

import math
from typing import Any

import numpy as np

from gpuiris.evaluation.answers import RANKS, Answers
from gpuiris.search.recall import wilson_interval

FPIRS = ("0", "0.001", "0.01")
SUPPORTING_ERRORS = 3  # with fewer expected, even none seen would not confirm a rate at 95%
CURVE_POINTS = 60


def gamma(hit: float, penetration: float) -> float:
    """Equation 16 of Proenca and Neves."""
    return math.sqrt(hit * (1 - penetration))


def tau(hit: float, penetration: float) -> float:
    """Their equation 17: the distance from the ideal point."""
    return math.hypot(1 - hit, penetration)


def rates(answers: Answers, genuine: int, enrolled: int) -> dict[str, Any]:
    """A probe is identified when its mate ranks first, with a better score than all but the
    allowed share of impostors' best."""
    impostors, rank = np.sort(answers.best_score[genuine:]), answers.mate_rank[:genuine]
    right = np.sort(answers.best_score[:genuine][rank == 1])

    def identified(allowed: int) -> int:
        return int(np.searchsorted(right, impostors[allowed]))

    counts = {fpir: identified(int(float(fpir) * len(impostors))) for fpir in FPIRS}
    allowed = np.unique(np.geomspace(1, len(impostors), CURVE_POINTS).astype(int) - 1).tolist()
    hits = int(answers.hit[:genuine].sum())
    penetration = float(answers.candidates.mean() / enrolled)
    hit, hit_interval = hits / genuine, wilson_interval(hits, genuine)
    error = 1.96 * float(answers.candidates.std()) / enrolled / math.sqrt(len(answers.best_score))
    passed = [max(0.0, penetration - error), min(1.0, penetration + error)]
    corners = list(zip(hit_interval, passed[::-1], strict=True))
    ranked = [int(((rank > 0) & (rank <= k)).sum()) for k in range(1, min(RANKS, enrolled) + 1)]
    return {
        "tpir": {fpir: count / genuine for fpir, count in counts.items()},
        "tpir_interval": {fpir: wilson_interval(count, genuine) for fpir, count in counts.items()},
        # No sample can confirm a rate of zero; it only means that none was seen.
        "fpir_supported": {
            fpir: float(fpir) * len(impostors) >= SUPPORTING_ERRORS for fpir in FPIRS
        },
        "roc": [[count / len(impostors), identified(count) / genuine] for count in allowed],
        "cmc": [count / genuine for count in ranked],
        "cmc_interval": [wilson_interval(count, genuine) for count in ranked],
        "hit_rate": hit,
        "hit_rate_interval": hit_interval,
        "penetration_rate": penetration,
        "penetration_rate_interval": passed,
        "gamma": gamma(hit, penetration),
        "gamma_interval": [gamma(*corner) for corner in corners],
        "tau": tau(hit, penetration),
        "tau_interval": [tau(*corner) for corner in corners[::-1]],
    }


def operating_point(threshold: float, answers: Answers, genuine: int) -> dict[str, Any]:
    """The rates at a threshold that was fixed without these probes."""
    accepted = answers.accepted
    right = int((accepted & (answers.mate_rank == 1))[:genuine].sum())
    wrong = int(accepted[genuine:].sum())
    return {
        "threshold": threshold,
        "tpir": right / genuine,
        "tpir_interval": wilson_interval(right, genuine),
        "fpir": wrong / (len(accepted) - genuine),
        "fpir_interval": wilson_interval(wrong, len(accepted) - genuine),
    }
