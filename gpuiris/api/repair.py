"""`repair`: rebuilds a gallery whose files are damaged, missing or of different dates."""

from pathlib import Path

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.gallery.repair import Repair, repair_gallery


@verb
def repair(gallery: PathLike, *, drop_missing: bool = False) -> Repair:
    """Check all of a gallery, and rebuild what is wrong from the files in its folder.

    Every record, application and mark that any file holds is kept, unless it is known to have been
    removed. If something is lost or cannot be known, the error names it and nothing is changed.
    `drop_missing` then gives that up, and saves all the rest.
    """
    return repair_gallery(Path(gallery), drop_missing)
