"""Fixes everything that a search's result depends on, before it starts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gpuiris.backends import choose
from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log, track
from gpuiris.core.scores import Scoring
from gpuiris.gallery import Gallery
from gpuiris.gallery.index_files import ANY_CONTENT
from gpuiris.methods import METHODS
from gpuiris.methods.base import Goal, Method
from gpuiris.search.calibration import Calibration, calibrate
from gpuiris.search.settings import DEFAULT_FPIR, Settings

OUTGROWN = 1.5  # times the size that a threshold was derived for


def opened(gallery: PathLike | Gallery) -> Gallery:
    """The snapshot that a search of `gallery` covers."""
    return gallery.for_search() if isinstance(gallery, Gallery) else Gallery(gallery).pinned()


def local_backend(settings: Settings) -> tuple[Backend, str]:
    """With a cluster, this process only prepares the work, and leaves the GPUs to the workers."""
    if settings.clustered and settings.backend != "numpy":
        return choose("cpu")
    return choose(settings.backend)


def changed_on_resume(name: str, recorded: object, given: object) -> InputError:
    return InputError(
        f"The run was started with {name} = {recorded!r}, not {given!r}. Leave the setting out "
        "to go on, or start afresh with --overwrite and no --resume."
    )


def options_path(gallery: Gallery, method: str) -> Path:
    """Where `index` keeps the options that it was given."""
    return gallery.index_files.path("options", ANY_CONTENT, method)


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
        return cls.derive(calibration, len(gallery), settings, str(gallery.path))

    @classmethod
    def derive(
        cls, calibration: Calibration, size: int, settings: Settings, source: str
    ) -> "Threshold":
        if settings.threshold is not None:
            return cls(float(settings.threshold), calibration)
        fpir = settings.fpir or DEFAULT_FPIR
        value = calibration.threshold(fpir / size) if calibration.tails else 0
        if value <= 0:
            raise InputError(
                f"No safe threshold can be derived from {source}: it has too few distinct eyes "
                f"(about {calibration.eyes}), or its codes say too little. Pass --threshold."
            )
        return cls(value, calibration, fpir, size)

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> "Threshold":
        return cls(**{**stored, "calibration": Calibration.restore(stored["calibration"])})

    def warn_if_outgrown(self, templates: int) -> bool:
        if not self.fpir or not self.templates or templates < OUTGROWN * self.templates:
            return False
        log.warning(
            f"The gallery has outgrown the threshold {self.value}, which was derived for "
            f"{self.templates:,} templates. At {templates:,}, the same --fpir needs "
            f"{self.calibration.threshold(self.fpir / templates)}: pass that as --threshold."
        )
        return True

    def describe(self, pairs: int) -> dict[str, Any]:
        rate = self.calibration.false_rate(self.value)
        derived = f"derived for an FPIR of {self.fpir} among {self.templates} templates"
        return {
            "threshold": self.value,
            "threshold_source": derived if self.fpir else "given",
            "expected_false_pairs": None if rate is None else rate * pairs,
        }


@dataclass(frozen=True)
class Setup:
    """`backend_note` says which backend was chosen and why."""

    gallery: Gallery
    settings: Settings
    backend: Backend
    backend_note: str
    threshold: Threshold
    goal: Goal
    method: Method

    @classmethod
    def make(
        cls,
        gallery: Gallery,
        settings: Settings,
        top: int | None = None,
        threshold: Threshold | None = None,
        recorded_method: Mapping[str, Any] | None = None,
    ) -> "Setup":
        """Derive the threshold and the method from the gallery unless they are given."""
        settings.check_method_options()
        backend, note = local_backend(settings)
        scoring = settings.scoring(gallery.geometry)
        with track("Calibrating", 2, "steps") as advance:
            threshold = threshold or Threshold.choose(gallery, backend, scoring, settings)
            goal = Goal(scoring, threshold.value, top)
            advance(1)
            if recorded_method is not None:
                method = METHODS[settings.method].restore(recorded_method, gallery, backend, goal)
            else:
                stored = gallery.index_files.load(options_path(gallery, settings.method))
                options = (stored.note["value"] if stored else {}) | settings.method_options
                method = METHODS[settings.method].fit(gallery, backend, goal, options)
        return cls(gallery, settings, backend, note, threshold, goal, method)

    def record(self) -> dict[str, Any]:
        """What `restore` needs to go on with the same results."""
        return {
            "stamp": self.gallery.stamp,
            "settings": self.settings.deciding(),
            "threshold": asdict(self.threshold),
            "method": asdict(self.method),
        }

    @classmethod
    def restore(
        cls,
        gallery: Gallery,
        record: Mapping[str, Any],
        settings: Settings,
        top: int | None = None,
    ) -> "Setup":
        """Settings that were not given stay as recorded, and those that were must agree."""
        if name := settings.first_conflict(record["settings"]):
            raise changed_on_resume(name, record["settings"][name], getattr(settings, name))
        settings = settings.inheriting(record["settings"])
        threshold = Threshold.restore(record["threshold"])
        return cls.make(
            gallery.as_of(tuple(record["stamp"])), settings, top, threshold, record["method"]
        )

    @classmethod
    def continuing(
        cls, gallery: Gallery, record: Mapping[str, Any], settings: Settings, searching: bool
    ) -> "Setup":
        """For a run that builds on the recorded one, and covers the newer records if `searching`.

        It keeps the earlier way of scoring, and the threshold unless a stricter one is given.
        """
        recorded, earlier = record["settings"], Threshold.restore(record["threshold"])
        kept = {name: recorded[name] for name in ("max_shift", "score")}
        if settings.first_conflict(kept):
            raise InputError(
                f"The earlier run's pairs were scored with {kept}, which cannot change."
            )
        if not settings.first_conflict({"method": recorded["method"]}):
            kept |= {name: recorded[name] for name in ("method", "recall", "options")}
        settings = settings.inheriting(kept)
        same_records = gallery.as_of(tuple(record["stamp"]))
        threshold = None if settings.given & {"threshold", "fpir"} else earlier
        if searching:
            setup = cls.make(gallery, settings, None, threshold)
        else:
            setup = cls.make(same_records, settings, None, threshold, record["method"])
        if setup.threshold.value > earlier.value:
            raise InputError(
                f"The earlier run kept only pairs up to {earlier.value}. A looser threshold, such "
                f"as {setup.threshold.value}, needs a full run."
            )
        return setup

    def latest(self) -> "Setup":
        """Less the records that have been removed since the search began."""
        return replace(self, gallery=self.gallery.as_of(self.gallery.stamp))
