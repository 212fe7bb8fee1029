"""Builds a method's index for each segment."""

from pathlib import Path

from gpuiris.backends.protocol import Backend
from gpuiris.core.progress import track
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Method


def _paths(gallery: Gallery, method: Method) -> list[Path]:
    if method.index_settings is None:
        return []
    return [
        gallery.index_files.path(method.name, entry.digest, method.index_settings)
        for entry in gallery.manifest.segments
    ]


def index_paths(gallery: Gallery, method: Method) -> list[Path]:
    """Where each segment's indexes are stored; nothing for a method that has no index."""
    return [path for owner in method.indexes(gallery) for path in _paths(gallery, owner)]


def build_indexes(
    gallery: Gallery, method: Method, backend: Backend, rebuild: bool = False
) -> None:
    """Build the missing indexes, in memory if the gallery is read-only.

    With `rebuild`, build all of them, and fail if they cannot be stored.
    """
    wanted = [
        (owner, position, path)
        for owner in method.indexes(gallery)
        for position, path in enumerate(_paths(gallery, owner))
        if rebuild or not path.exists()
    ]
    total = sum(gallery.manifest.segments[position].rows for _, position, _ in wanted)
    with track("Indexing", total, "records") as advance:
        for owner, position, path in wanted:
            segment = gallery.segment(position)
            if rebuild:
                gallery.index_files.publish(path, owner.build(segment.templates(), backend))
            else:
                owner.index(segment, backend)
            advance(len(segment))
