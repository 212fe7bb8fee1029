"""Arguments and options that several commands share. None means that one was not given."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gpuiris.backends import BACKENDS
from gpuiris.formats.inputs import FORMAT_NAMES
from gpuiris.methods import METHODS
from gpuiris.search.settings import parse_options


def _search(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, show_default=False, rich_help_panel="Search")


GalleryPath = Annotated[Path, Argument(help="The gallery's folder.")]
Inputs = Annotated[list[Path], Argument(help="Template files, or folders of them.")]
Archive = Annotated[Path, Argument(help="The .npz file to write.")]
RunPath = Annotated[Path, Option("--output", "-o", help="The folder for the results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace this command's earlier results.")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint, if there is one.")]

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Parquet = Annotated[bool, Option("--parquet", help="Write the tables as Parquet too.")]

Format = Annotated[str | None, Option(help=f"{', '.join(FORMAT_NAMES)}. Default: by name.")]
IdFrom = Annotated[str, Option(help="A file's id is its 'stem' or its 'path'.")]
Labels = Annotated[Path | None, Option(help="A CSV table of id, subject and eye.")]
Encoder = Annotated[str | None, Option(help="The encoder's name, in place of the input's.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="List blank codes and empty masks, and go on.")]
AllowErased = Annotated[
    bool, Option("--allow-erased", help="Take the captures of a person who has been erased.")
]
AllowMismatch = Annotated[
    bool, Option("--allow-mismatch", help="Accept templates that look like another encoder's.")
]

Eyes = Annotated[
    str | None,
    Option(help="Judge the eyes 'together' (the default), or need 'either' or 'both' to match."),
]
SameSide = Annotated[
    bool | None,
    Option(
        "--same-side/--any-side",
        help="Do not count a left eye that matches a right one.",
        show_default=False,
    ),
]

Method = Annotated[
    str | None, _search(f"{', '.join(METHODS)}. Default: exhaustive, which is exact.")
]
Backend = Annotated[str | None, _search(f"auto (the default), {', '.join(BACKENDS)}.")]
MaxShift = Annotated[int | None, _search("Columns of rotation to try each way. Default: 16.")]
Score = Annotated[str | None, _search("normalised (the default) or raw.")]
Threshold = Annotated[
    float | None, _search("The highest score that matches. Default: from --fpir.")
]
Fpir = Annotated[
    float | None, _search("The accepted chance that a new eye matches an impostor. Default: 1e-4.")
]
Recall = Annotated[
    float | None, _search("The share of the hardest matches to keep. Default: 0.999; sieve, 0.96.")
]
Set = Annotated[
    list[str] | None,
    _search("A setting of the method; may be repeated.", "--set", metavar="NAME=VALUE"),
]
Audit = Annotated[
    int | None, _search("Repeat this many probes exhaustively, and report the recall.")
]
Workers = Annotated[int | None, _search("Start a private dask cluster of this many workers.")]
Scheduler = Annotated[str | None, _search("Use the dask cluster at this address.")]


def method_options(texts: list[str] | None) -> dict[str, float] | None:
    """The values of `--set`, or None if there are none."""
    return parse_options(texts) if texts else None
