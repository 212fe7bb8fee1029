"""`index`: builds a method's index ahead of the first search."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.gallery import Gallery
from gpuiris.methods import METHODS
from gpuiris.methods.base import Goal, Workload
from gpuiris.search.indexing import build_indexes, index_paths
from gpuiris.search.settings import Settings
from gpuiris.search.setup import local_backend
from gpuiris.search.threshold import Threshold, calibrate


@verb
def index(
    gallery: PathLike,
    method: str = "cascade",
    *,
    backend: str | None = None,
    max_shift: int | None = None,
    score: str | None = None,
    threshold: float | None = None,
    fpir: float | None = None,
    recall: float | None = None,
    options: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Build or rebuild a method's index, in place of its others, and return the method's settings.

    The `options` and `recall` given here become the method's defaults on this gallery.
    """
    settings = Settings.from_keywords(
        method=method,
        backend=backend,
        max_shift=max_shift,
        score=score,
        threshold=threshold,
        fpir=fpir,
        recall=recall,
        options=options,
    )
    if not METHODS[method].indexed:
        raise InputError(f"The method {method} needs no index.")
    return _rebuild(Gallery(gallery), settings)


def _rebuild(gallery: Gallery, settings: Settings) -> dict[str, Any]:
    backend, _ = local_backend(settings)
    scoring = settings.scoring(gallery.geometry)
    if settings.threshold is not None or calibrate(gallery, backend, scoring).tails:
        threshold = Threshold.choose(gallery, backend, scoring, settings).value
    else:
        threshold = 0.0  # a gallery too small for a default threshold can still be indexed
    goal = Goal(scoring, threshold)
    method = METHODS[settings.method].fit(gallery, backend, goal, settings.method_options)
    method = method.for_search(gallery, backend, goal, Workload(gallery.end, gallery.end, True))
    gallery.index_files.sweep(gallery.latest().manifest)  # a killed build leaves a draft
    build_indexes(gallery, method, backend, rebuild=True)
    gallery.state.write("options", method.name, settings.method_options)
    for path in set(gallery.index_files.files()) - set(index_paths(gallery, method)):
        if path.name.startswith(f"{method.name}-"):
            path.unlink(missing_ok=True)
    return asdict(method)
