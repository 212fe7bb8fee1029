"""`info`: describes a gallery."""

from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.gallery import Gallery
from gpuiris.gallery.checks import check_everything
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State


@verb
def info(gallery: PathLike | Gallery, verify: bool = False) -> dict[str, Any]:
    """Describe a gallery; with `verify`, first check every checksum, and that its files agree."""
    register = Register.latest(gallery)
    opened = register.gallery
    manifest, index_files = opened.manifest, opened.index_files.files()
    if verify:
        check_everything(opened)
    kinds = [path.name.split("-")[0] for path in index_files]
    return {
        "templates": len(opened),
        "removed": opened.end - len(opened),
        "unmasked": sum(
            int((segment.valid_bits == opened.geometry.bits).sum()) for segment in opened.segments()
        ),
        "marks": len(register.marks),
        "rows": manifest.rows,
        "columns": manifest.columns,
        "encoder": manifest.encoder,
        "segments": len(manifest.segments),
        "side_files": {kind: kinds.count(kind) for kind in dict.fromkeys(kinds)},
        "format": manifest.format,
        "generation": manifest.generation,
        "verified": verify,
        "held": len(register.in_state(State.OPEN, State.CLOSED)),
    }
