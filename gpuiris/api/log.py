"""`log`: the gallery's journal."""

from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.gallery import Gallery


@verb
def log(gallery: PathLike) -> list[dict[str, Any]]:
    """Each change, oldest first: its `generation`, `time`, `user`, `command`, `inputs`, `counts`.

    A gallery of format 1 has entries from its next change on.
    """
    return [entry.described() for entry in Gallery(gallery).journal().entries]
