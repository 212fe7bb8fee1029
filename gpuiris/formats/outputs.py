"""Checks the paths that results are to be written to."""

import glob
from collections.abc import Iterable
from pathlib import Path

from gpuiris.core.errors import OutputError
from gpuiris.core.files import drafts_pattern
from gpuiris.gallery.index_files import FOLDER
from gpuiris.gallery.manifest import MANIFEST


def refuse_inside_gallery(path: Path) -> None:
    for folder in (path.resolve(), *path.resolve().parents):
        if (folder / MANIFEST).is_file() and (
            any(folder.glob("segment-*.h5")) or (folder / FOLDER).is_dir()
        ):
            raise OutputError(f"{path} is inside the gallery {folder}. Write it somewhere else.")


def claim(paths: Iterable[Path], suffix: str, overwrite: bool) -> None:
    """Check that these files may be written. Only one with the command's `suffix` is replaced.

    The drafts that a killed command has left of them are deleted.
    """
    for path in paths:
        refuse_inside_gallery(path)
        if path.is_symlink() or path.exists():
            if not path.is_file() or path.suffix.lower() != suffix:
                raise OutputError(f"{path} exists and is not a {suffix} file. Choose another name.")
            if not overwrite:
                raise OutputError(f"{path} exists. Pass --overwrite to replace it.")
        for draft in filter(Path.is_file, path.parent.glob(drafts_pattern(glob.escape(path.name)))):
            draft.unlink(missing_ok=True)


def claim_archive(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".npz":
        raise OutputError(f"{path} must end in .npz.")
    claim([path], ".npz", overwrite)
