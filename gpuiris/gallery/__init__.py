"""A gallery: a folder of immutable HDF5 segments, a journal, index files and a manifest."""

from gpuiris.gallery.reader import Gallery
from gpuiris.gallery.segment import Segment

__all__ = ["Gallery", "Segment"]
