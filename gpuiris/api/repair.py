"""`repair`: rebuilds a lost or stale manifest."""

from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.gallery.repair import Repair, repair_gallery


@verb
def repair(gallery: PathLike, *, drop_missing: bool = False) -> Repair:
    """Make the manifest agree with the files in the gallery's folder.

    Every record that any file holds is kept, unless it is known to have been removed. Where a
    file is missing, nothing is changed, unless `drop_missing` gives up what that file held.
    """
    return repair_gallery(Path(gallery), drop_missing)
