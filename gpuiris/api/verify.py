"""`verify`: checks that captures are of one enrolled person."""

from dataclasses import dataclass

import numpy as np

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.records import as_labels
from gpuiris.core.scores import NO_MIN_KEY
from gpuiris.core.templates import Array
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.linkage.evidence.doubts import DOUBTS
from gpuiris.linkage.evidence.probes import (
    doubts_of_hits,
    faults_of,
    status_table,
    unsearched_flags,
)
from gpuiris.linkage.evidence.status import FairChance
from gpuiris.search.probes import Probes
from gpuiris.search.quality import Quality
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, opened
from gpuiris.search.threshold import Threshold

MAX_CAPTURES = 100


@dataclass(frozen=True)
class Verification:
    """`status` is match, no_match or inconclusive. It is true only for a match.

    `pairs` has each capture against each of the subject's records, the best first.
    """

    status: str
    reason: str
    threshold: float
    pairs: Table

    def __bool__(self) -> bool:
        return self.status == "match"


@verb
def verify(
    gallery: PathLike | Gallery,
    subject: str | int,
    *inputs: Input,
    format: str | None = None,
    id_from: str = "stem",
    encoder: str | None = None,
    allow_mismatch: bool = False,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
) -> Verification:
    """Compare one person's captures with one subject's records, at the gallery's threshold.

    One undoubted match of either eye is a match.
    """
    settings = Settings.from_keywords(
        backend=backend, max_shift=max_shift, score=score, threshold=threshold, fpir=fpir
    )
    snapshot = opened(gallery)
    numbers = snapshot.records_of(as_labels([str(subject)]))
    if not len(numbers):
        raise InputError(f"{snapshot.path} has no subject {str(subject)!r}.")
    reading = InputOptions(
        format, id_from, None, encoder, skip_bad=True, allow_mismatch=allow_mismatch
    )
    intake = Intake(inputs, snapshot, reading)
    if not 0 < intake.count <= MAX_CAPTURES:
        raise InputError(f"Give from 1 to {MAX_CAPTURES} captures, not {intake.count:,}.")
    probes = Probes.read(intake)
    if len(set(probes.labels.subjects.tolist()) - {b""}) > 1:
        raise InputError("The input has several subjects. Give one person's, or use `identify`.")
    setup = Setup.make(snapshot, settings, threshold=Threshold.given(snapshot, settings))
    return _verified(setup, numbers, probes, intake)


def _verified(setup: Setup, numbers: Array, probes: Probes, intake: Intake) -> Verification:
    gallery, goal = setup.gallery, setup.goal
    enrolled, min_keys = gallery.templates(numbers), np.full(len(probes), NO_MIN_KEY)
    every_pair = np.indices((len(probes), len(numbers))).reshape(2, -1)
    hits = setup.backend.score_pairs(probes.templates, enrolled, every_pair, goal.scoring, min_keys)
    hits = hits.renumbered(gallery=numbers)
    hits = hits[np.argsort(-hits.rank_key(goal.scoring), kind="stable")]
    quality = Quality.of(probes.templates, gallery, goal)
    doubts, matching = doubts_of_hits(setup, None, probes, quality, hits), goal.matches(hits)
    pairs = Table(
        probe_id=probes.labels.ids[hits.probe],
        gallery_id=gallery.ids(hits.gallery),
        **hits.described(goal.scoring),
        match=matching,
        doubt=DOUBTS[doubts],
    )
    flags = unsearched_flags(setup, probes.templates, quality)
    faults = faults_of(intake, probes.labels)
    captures = status_table(probes.labels, flags, faults)
    if (matching & (doubts == 0)).any():
        status, reason = "match", ""
    elif matching.any():
        status, reason = "inconclusive", f"a doubtful match: {pairs.doubt[matching][0]}"
    elif (captures.status == "inconclusive").all():
        status, reason = "inconclusive", captures.reason[0]
    elif not FairChance(setup).of_templates(enrolled).any():
        status, reason = "inconclusive", "the enrolled records have too few usable bits"
    else:
        status, reason = "no_match", ""
    return Verification(status, reason, goal.threshold, pairs)
