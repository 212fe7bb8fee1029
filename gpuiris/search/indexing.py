"""Builds a method's index for each segment."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import track
from gpuiris.gallery import Gallery
from gpuiris.methods import METHODS
from gpuiris.methods.base import Goal, Method
from gpuiris.search.calibration import calibrate
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Threshold, local_backend, options_path


def _paths(gallery: Gallery, method: Method) -> list[Path]:
    entries = gallery.manifest.segments if method.index_settings is not None else ()
    return [gallery.index_files.path(method.name, e.digest, method.index_settings) for e in entries]


def build_indexes(gallery: Gallery, method: Method, backend: Backend, again: bool = False) -> None:
    """Build what is missing, privately if need be; or, `again`, build and store everything."""
    paths = {
        at: path for at, path in enumerate(_paths(gallery, method)) if again or not path.exists()
    }
    total = sum(gallery.manifest.segments[position].rows for position in paths)
    with track("Indexing", total, "records") as advance:
        for position, path in paths.items():
            segment = gallery.segment(position)
            if again:
                gallery.index_files.publish(path, method.build(segment.templates(), backend))
            else:
                method.index(segment, backend)
            advance(len(segment))


def index(gallery: PathLike, method: str = "cascade", **settings: Any) -> dict[str, Any]:
    """Build or rebuild a method's index, in place of its others, and return the method's settings.

    The `options` and `recall` given here become the method's defaults on this gallery.
    """
    chosen, target = Settings(method=method, **settings), Gallery(gallery)
    chosen.check_method_options()
    if not METHODS[method].indexed:
        raise InputError(f"The method {method} needs no index.")
    backend, scoring = local_backend(chosen)[0], chosen.scoring(target.geometry)
    # A gallery too small for a default threshold can still be indexed.
    known = chosen.threshold is not None or calibrate(target, backend, scoring).tails
    threshold = Threshold.choose(target, backend, scoring, chosen).value if known else 0.0
    fitted = METHODS[method].fit(target, backend, Goal(scoring, threshold), chosen.method_options)
    build_indexes(target, fitted, backend, again=True)
    target.index_files.publish(options_path(target, method), {}, chosen.method_options)
    for path in set(target.index_files.files()) - set(_paths(target, fitted)):
        if path.name.startswith(f"{method}-"):
            path.unlink(missing_ok=True)
    return asdict(fitted)
