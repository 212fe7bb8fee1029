"""A gallery: a folder of immutable HDF5 segments, side files and a manifest."""

from gpuiris.gallery.reader import Gallery, Segment

__all__ = ["Gallery", "Segment"]
