"""The threshold in force. A derived one follows the gallery, and does not wander.

Each fit of a new sample differs a little by chance. So the gallery keeps its calibration, tests it
again whenever a few percent of the records have changed, and replaces it only for a reason.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.scores import Scoring
from gpuiris.gallery import Gallery
from gpuiris.search.calibration import COPY_SCORE, NOT_FITTED, Calibration, Tail, fit_calibration
from gpuiris.search.settings import DEFAULT_FPIR, Settings

RETEST_SHARE = 1 / 32  # of the records, enrolled or removed since the last fit
ONE_TO_ONE_RATE = 1e-3  # at which two impostors pass for captures of one eye
TIGHTER_BY, LOOSER_BY = 0.003, 0.01  # smaller differences between two fits are chance


@dataclass(frozen=True)
class _Kept:
    """The gallery's calibration. It was last tested at `stamp`, with so many records `removed`.
    It may loosen once the gallery has twice the size that it had when it was `adopted`."""

    calibration: Calibration
    stamp: tuple[int, str]
    removed: int
    adopted: int

    @classmethod
    def load(cls, gallery: Gallery, scoring: Scoring) -> "_Kept | None":
        stored = gallery.retained("threshold", asdict(scoring))
        if stored is None:
            return None
        calibration = Calibration.restore(stored["calibration"])
        return cls(calibration, tuple(stored["stamp"]), stored["removed"], stored["adopted"])

    def save(self, gallery: Gallery, scoring: Scoring) -> None:
        gallery.retain("threshold", asdict(scoring), asdict(self))

    def changes(self, gallery: Gallery) -> tuple[int, int]:
        """How many records have been enrolled since the test, and how many removed."""
        return gallery.end - self.stamp[0], abs(gallery.end - len(gallery) - self.removed)

    def holds_for(self, gallery: Gallery) -> bool:
        """Whether it needs no new test. An earlier snapshot of its gallery never does."""
        if self.stamp not in gallery.manifest.history:
            return self.stamp in gallery.latest().manifest.history
        return sum(self.changes(gallery)) <= RETEST_SHARE * len(gallery)


def calibrate(gallery: Gallery, backend: Backend, scoring: Scoring) -> Calibration:
    kept = _Kept.load(gallery, scoring)
    if kept and kept.holds_for(gallery):
        return kept.calibration
    if kept and kept.stamp not in gallery.manifest.history:
        kept = None
    fitted = Calibration.restore(
        gallery.remembered(
            "tails", asdict(scoring), lambda: asdict(fit_calibration(gallery, backend, scoring))
        )
    )
    chosen = _Kept(fitted, gallery.stamp, gallery.end - len(gallery), len(gallery))
    if kept and kept.calibration.tails and fitted.tails:
        rate = DEFAULT_FPIR / len(gallery)
        change = fitted.threshold(rate) - kept.calibration.threshold(rate)
        enrolled_since, removed_since = kept.changes(gallery)
        another_gallery = len(gallery) >= 2 * kept.adopted or removed_since > enrolled_since
        if change > -TIGHTER_BY and not (another_gallery and change > LOOSER_BY):
            chosen = replace(chosen, calibration=kept.calibration, adopted=kept.adopted)
    chosen.save(gallery, scoring)
    return chosen.calibration


@dataclass(frozen=True)
class Threshold:
    """`fpir` and `templates` are what a derived value was derived for; None for a given one."""

    value: float
    calibration: Calibration
    fpir: float | None = None
    templates: int | None = None

    @classmethod
    def choose(
        cls, gallery: Gallery, backend: Backend, scoring: Scoring, settings: Settings
    ) -> "Threshold":
        calibration = calibrate(gallery, backend, scoring)
        return cls.derive(calibration, gallery.population, settings, str(gallery.path))

    @classmethod
    def given(cls, gallery: Gallery, settings: Settings) -> "Threshold | None":
        """The one that `settings` give, if any, for a search that needs no calibration.

        It has the gallery's own if that is up to date, and none is fitted.
        """
        if settings.threshold is None:
            return None
        kept = _Kept.load(gallery, settings.scoring(gallery.geometry))
        calibration = kept.calibration if kept and kept.holds_for(gallery) else NOT_FITTED
        return cls(float(settings.threshold), calibration)

    @classmethod
    def derive(
        cls, calibration: Calibration, size: int, settings: Settings, source: str
    ) -> "Threshold":
        """For a probe that is compared with `size` templates. `source` names the sample."""
        if settings.threshold is not None:
            return cls(float(settings.threshold), calibration)
        fpir = settings.fpir or DEFAULT_FPIR
        value = calibration.threshold(fpir / max(size, 1))
        if value <= 0:
            raise InputError(
                f"No safe threshold can be derived from {source}: it has too few distinct eyes "
                f"(about {calibration.eyes}), or its codes say too little. Pass --threshold."
            )
        return cls(value, calibration, fpir, size)

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Threshold":
        return cls(**{**stored, "calibration": Calibration.restore(stored["calibration"])})

    def following(self, calibration: Calibration, size: int, fpir: float | None) -> "Threshold":
        """This threshold for a gallery that has changed. With an `fpir` it tightens as needed.

        It never loosens, because the pairs beyond it were not kept.
        """
        if not calibration.tails:
            return self
        if fpir is None:
            return replace(self, calibration=calibration)
        derived = Threshold.derive(calibration, size, Settings(fpir=fpir), "the gallery")
        return replace(derived, value=min(self.value, derived.value))

    def tightened(self, measured: Tail, gallery: Gallery, scoring: Scoring) -> "Threshold":
        """With a tail that has been measured, which the gallery keeps for later searches too."""
        assert self.templates is not None
        if kept := _Kept.load(gallery, scoring):
            tails = (*kept.calibration.tails, measured)
            calibration = replace(kept.calibration, tails=tails)
            replace(kept, calibration=calibration, adopted=len(gallery)).save(gallery, scoring)
        calibration = replace(self.calibration, tails=(*self.calibration.tails, measured))
        return self.following(calibration, self.templates, self.fpir)

    @property
    def one_to_one(self) -> float:
        """The far looser score that two captures must reach if they are given as one eye."""
        return max(self.value, self.calibration.threshold(ONE_TO_ONE_RATE) or COPY_SCORE)

    def for_chances(self, chances: int) -> float:
        """The value for a search that gives each impostor so many chances."""
        if not self.fpir or not self.templates:
            return self.value
        return min(self.value, self.calibration.threshold(self.fpir / (self.templates * chances)))

    def describe(self, pairs: int) -> dict[str, Any]:
        rate = self.calibration.false_rate(self.value)
        derived = f"derived for an FPIR of {self.fpir} among {self.templates} templates"
        return {
            "threshold": self.value,
            "threshold_source": derived if self.fpir else "given",
            "expected_false_pairs": None if rate is None else rate * pairs,
        }


def note_run_threshold(gallery: Gallery, scoring: Scoring, threshold: Threshold) -> None:
    """Keep a de-duplication's derived threshold, so that single pairs are judged as it did."""
    if threshold.fpir:
        gallery.retain("last_run", asdict(scoring), [gallery.stamp, threshold.value])


def last_run_threshold(gallery: Gallery, scoring: Scoring) -> float | None:
    stamp, value = gallery.retained("last_run", asdict(scoring)) or ((), None)
    return value if tuple(stamp) in gallery.manifest.history else None
