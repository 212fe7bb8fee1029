"""Fixes everything that a search's result depends on, before it starts."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpuiris.backends import choose
from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.gallery import Gallery
from gpuiris.methods import METHODS
from gpuiris.methods.base import Goal, Method, Workload
from gpuiris.search.settings import DEFAULT_FPIR, Settings
from gpuiris.search.threshold import Threshold, calibrate
from gpuiris.search.together import TwoEyeRule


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


def _next_threshold(
    gallery: Gallery, earlier: Threshold, settings: Settings, searching: bool
) -> Threshold:
    """The threshold of a run that builds on one with the `earlier` threshold."""
    if not searching:
        given = settings.threshold
        return earlier if given is None else Threshold(float(given), earlier.calibration)
    backend, _ = local_backend(settings)
    calibration = calibrate(gallery, backend, settings.scoring(gallery.geometry))
    looser_fpir = settings.fpir and settings.fpir > (earlier.fpir or DEFAULT_FPIR)
    if settings.threshold is not None or looser_fpir:
        return Threshold.derive(calibration, gallery.population, settings, str(gallery.path))
    return earlier.following(calibration, gallery.population, settings.fpir or earlier.fpir)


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
                stored = gallery.retained("options", settings.method) or {}
                options = stored | settings.method_options
                method = METHODS[settings.method].fit(gallery, backend, goal, options)
        return cls(gallery, settings, backend, note, threshold, goal, method)

    def for_search(self, workload: Workload) -> "Setup":
        """With the method sized for a search of this `workload`."""
        method = self.method.for_search(self.gallery, self.backend, self.goal, workload)
        return self if method is self.method else replace(self, method=method)

    def with_leads(self, wanted: bool) -> "Setup":
        """One whose searches also return the leads for two eyes together, if those are `wanted`."""
        rule = TwoEyeRule.of(self.threshold, self.gallery.population) if wanted else None
        return replace(self, goal=replace(self.goal, lead=rule.lead)) if rule else self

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

        It keeps the earlier way of scoring. Its threshold can only be the same or stricter.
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
        covered = gallery if searching else same_records
        threshold = _next_threshold(covered, earlier, settings, searching)
        if threshold.value > earlier.value:
            raise InputError(
                f"The earlier run kept only pairs up to {earlier.value}. A looser threshold, such "
                f"as {threshold.value}, needs a full run."
            )
        return cls.make(covered, settings, None, threshold, None if searching else record["method"])

    def latest(self) -> "Setup":
        """Less the records that have been removed since the search began."""
        return replace(self, gallery=self.gallery.as_of(self.gallery.stamp))
