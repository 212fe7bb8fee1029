"""The commands that make templates."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import gpuiris
from gpuiris.cli import options as shared


def synth(
    output: shared.Archive,
    count: Annotated[int, Option(help="Templates in all.")] = 1000,
    captures: Annotated[int, Option(help="Templates of each of a subject's two eyes.")] = 1,
    duplicates: Annotated[
        float, Option(help="Share of subjects that are an earlier one again.")
    ] = 0.01,
    hard: Annotated[bool, Option("--hard", help="Noisy captures and heavier masks.")] = False,
    noise: Annotated[float, Option(help="Multiplies the captures' noise.")] = 1.0,
    rows: int = 20,
    columns: int = 512,
    rotation: Annotated[int, Option(help="Columns that a capture may be rotated each way.")] = 8,
    seed: Annotated[int, Option(help="Another seed gives other people.")] = 0,
    visit: Annotated[int, Option(help="Another visit gives new captures of the same people.")] = 0,
    overwrite: shared.Overwrite = False,
) -> None:
    """Write labelled synthetic templates."""
    gpuiris.synth(
        output,
        count=count,
        captures=captures,
        duplicates=duplicates,
        hard=hard,
        noise=noise,
        rows=rows,
        columns=columns,
        rotation=rotation,
        seed=seed,
        visit=visit,
        overwrite=overwrite,
    )
    print(f"Wrote {count:,} templates to {output}.")


def encode(
    inputs: Annotated[list[Path], Argument(help="Normalised iris images, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The .npz file to write.")],
    encoder: Annotated[
        str, Option(help="lg (log-Gabor) or qsw (quadratic spline wavelet).")
    ] = "lg",
    id_from: shared.IdFrom = "stem",
    overwrite: shared.Overwrite = False,
) -> None:
    """Turn normalised iris strips and their masks into 20 x 512 templates."""
    arrays = gpuiris.encode(
        *inputs, output=output, encoder=encoder, id_from=id_from, overwrite=overwrite
    )
    print(f"Wrote {len(arrays['ids']):,} templates to {output}.")
