"""Builds a method's index for each segment."""

from pathlib import Path

from gpuiris.backends.protocol import Backend
from gpuiris.core.progress import track
from gpuiris.gallery import Gallery
from gpuiris.methods.base import Method


def index_paths(gallery: Gallery, method: Method) -> list[Path]:
    """Where each segment's index is stored; nothing for a method that has no index."""
    if method.index_settings is None:
        return []
    return [
        gallery.index_files.path(method.name, entry.digest, method.index_settings)
        for entry in gallery.manifest.segments
    ]


def build_indexes(
    gallery: Gallery, method: Method, backend: Backend, rebuild: bool = False
) -> None:
    """Build the missing indexes, in memory if the gallery is read-only.

    With `rebuild`, build all of them, and fail if they cannot be stored.
    """
    wanted = {
        position: path
        for position, path in enumerate(index_paths(gallery, method))
        if rebuild or not path.exists()
    }
    total = sum(gallery.manifest.segments[position].rows for position in wanted)
    with track("Indexing", total, "records") as advance:
        for position, path in wanted.items():
            segment = gallery.segment(position)
            if rebuild:
                gallery.index_files.publish(path, method.build(segment.templates(), backend))
            else:
                method.index(segment, backend)
            advance(len(segment))
