"""The errors that a user can act on. Each message names the cause and the fix."""


class GpuirisError(Exception):
    """Base class. The command line prints these without a traceback."""


class InputError(GpuirisError, ValueError):
    """Templates, labels or settings that cannot be used."""


class GalleryError(GpuirisError):
    """A gallery that is missing or of an unknown format."""


class DamagedFileError(GalleryError):
    """A stored file that fails its checksums."""


class BusyError(GpuirisError):
    """A gallery or a run that another process is writing to."""


class OutputError(GpuirisError):
    """A result that cannot be written where it was asked for."""


class NotScrubbedError(OutputError):
    """Results that may still hold someone, though the gallery no longer does."""


class BackendError(GpuirisError):
    """A backend that is unavailable."""


class FaultyKernelError(BackendError):
    """A kernel that disagrees with the reference. No other backend is tried in its place."""


class ClusterError(GpuirisError):
    """A dask cluster that cannot be reached or cannot do the work."""
