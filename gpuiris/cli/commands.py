"""The commands. Each one's parameters are named as those of the library's verb."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import gpuiris
from gpuiris.api.jobfile import run_steps
from gpuiris.cli import options as o
from gpuiris.cli import reports
from gpuiris.methods import METHODS
from gpuiris.search.settings import assignments, parse_number

# A traceback with local variables would print templates.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _version(asked: bool) -> None:
    if asked:
        print(f"gpuiris {gpuiris.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """ProbeRange iris identification and de-duplication on GPUs and CPUs."""


@app.command()
def demo(
    folder: Annotated[Path, Argument(help="A new folder for the data and the results.")],
    count: Annotated[int, Option(help="Templates to generate.")] = 20_000,
    backend: o.Backend = None,
) -> None:
    """Generate templates, enrol them, de-duplicate them with each method, and evaluate those."""
    reports.table(gpuiris.demo(**o.given(locals())))
    print(f"See {folder / 'exhaustive/duplicates.csv'} and {folder / 'evaluation/report.html'}.")


@app.command()
def synth(
    output: o.Archive,
    count: Annotated[int, Option(help="Templates in all.")] = 1000,
    captures: Annotated[int, Option(help="Templates of each of a subject's two eyes.")] = 1,
    duplicates: Annotated[
        float, Option(help="Share of subjects that are an earlier one again.")
    ] = 0.01,
    hard: Annotated[bool, Option("--hard", help="Noisy captures and heavier masks.")] = False,
    noise: Annotated[float, Option(help="Multiplies the captures' noise.")] = 1.0,
    rows: int = 20,
    columns: int = 512,
    rotation: Annotated[int, Option(help="Columns that a capture may turn each way.")] = 8,
    seed: Annotated[int, Option(help="Another seed gives other people.")] = 0,
    visit: Annotated[int, Option(help="Another visit gives new captures of the same people.")] = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Write labelled synthetic templates."""
    gpuiris.synth(**o.given(locals()))
    print(f"Wrote {count:,} templates to {output}.")


@app.command()
def enroll(
    gallery: o.GalleryPath,
    inputs: o.Inputs,
    format: o.Format = None,
    id_from: o.IdFrom = None,
    labels: o.Labels = None,
    encoder: o.Encoder = None,
    skip_bad: o.SkipBad = False,
    allow_mismatch: o.AllowMismatch = False,
    min_valid: Annotated[
        float, Option(help="List and leave out records with no larger share of valid bits.")
    ] = 0.0,
) -> None:
    """Create a gallery or append to it, all or nothing."""
    keywords = o.given(locals())
    reports.enrolment(gpuiris.enroll(keywords.pop("gallery"), *keywords.pop("inputs"), **keywords))


@app.command()
def remove(
    gallery: o.GalleryPath, ids: Annotated[list[str], Argument(help="The records' ids.")]
) -> None:
    """Erase records from a gallery and its indexes, all or nothing."""
    print(f"Removed {gpuiris.remove(gallery, ids):,} records.")


@app.command()
def export(gallery: o.GalleryPath, output: o.Archive, overwrite: o.Overwrite = False) -> None:
    """Write a gallery's templates and labels to a plain .npz file."""
    print(f"Wrote {gpuiris.export(gallery, output, overwrite):,} templates to {output}.")


@app.command()
def encode(
    inputs: Annotated[list[Path], Argument(help="Normalised iris images, or folders of them.")],
    output: Annotated[Path, Option("--output", "-o", help="The .npz file to write.")],
    encoder: Annotated[
        str, Option(help="lg (log-Gabor) or qsw (quadratic spline wavelet).")
    ] = "lg",
    id_from: o.IdFrom = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Turn normalised iris strips and their masks into 20 x 512 templates."""
    keywords = o.given(locals())
    arrays = gpuiris.encode(*keywords.pop("inputs"), **keywords)
    print(f"Wrote {len(arrays['ids']):,} templates to {output}.")


@app.command()
def compare(
    items: Annotated[list[str], Argument(help="Two template files; or a gallery and two ids.")],
    format: o.Format = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Explain one pair: its score at each shift, and where the two agree."""
    keywords = o.given(locals())
    if len(keywords.pop("items")) not in (2, 3):
        raise typer.BadParameter("Give two template files, or a gallery and two ids.")
    show = reports.as_json if keywords.pop("as_json") else reports.comparison
    show(gpuiris.compare(items[-2], items[-1], items[0] if len(items) == 3 else None, **keywords))


@app.command()
def info(
    gallery: o.GalleryPath,
    verify: Annotated[bool, Option("--verify", help="Check every checksum.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a gallery."""
    (reports.as_json if as_json else reports.fields)(gpuiris.info(gallery, verify))


@app.command()
def index(
    gallery: o.GalleryPath,
    method: Annotated[
        str, Option(help=", ".join(name for name in METHODS if METHODS[name].indexed))
    ] = "cascade",
    backend: o.Backend = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
    recall: o.Recall = None,
    options: o.Set = None,
) -> None:
    """Build or rebuild a method's index. Its --set and --recall become the gallery's defaults."""
    reports.fields(gpuiris.index(**o.given(locals())))


@app.command()
def identify(
    gallery: o.GalleryPath,
    probes: o.Inputs,
    output: Annotated[
        Path, Option("--output", "-o", help="The .csv or .parquet file for the hits.")
    ],
    top: Annotated[
        int | None, Option(help="Each probe's K best, matching or not.", metavar="K")
    ] = None,
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    format: o.Format = None,
    id_from: o.IdFrom = None,
    encoder: o.Encoder = None,
    skip_bad: o.SkipBad = False,
    allow_mismatch: o.AllowMismatch = False,
    method: o.Method = None,
    backend: o.Backend = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
    recall: o.Recall = None,
    options: o.Set = None,
    audit: o.Audit = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Search a gallery for each probe."""
    keywords = o.given(locals())
    reports.identification(
        gpuiris.identify(keywords.pop("gallery"), *keywords.pop("probes"), **keywords)
    )


@app.command()
def dedup(
    gallery: o.GalleryPath,
    output: o.RunPath,
    since: Annotated[
        Path | None, Option(help="An earlier run: search only what was enrolled after it.")
    ] = None,
    eyes: o.Eyes = None,
    same_side: o.SameSide = None,
    parquet: o.Parquet = False,
    overwrite: o.Overwrite = False,
    resume: o.Resume = False,
    method: o.Method = None,
    backend: o.Backend = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
    recall: o.Recall = None,
    options: o.Set = None,
    audit: o.Audit = None,
    workers: o.Workers = None,
    scheduler: o.Scheduler = None,
) -> None:
    """Find the people who are enrolled more than once."""
    reports.deduplication(gpuiris.dedup(**o.given(locals())))


@app.command()
def recluster(
    gallery: o.GalleryPath,
    run: Annotated[Path, Argument(help="A finished run of dedup.")],
    output: o.RunPath,
    threshold: Annotated[float | None, Option(help="A stricter threshold than the run's.")] = None,
    marks: Annotated[Path | None, Option(help="The table that the review page saved.")] = None,
    eyes: o.Eyes = None,
    same_side: o.SameSide = None,
    parquet: o.Parquet = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Write a run's tables again, at a stricter threshold or by another rule, with no search."""
    reports.deduplication(gpuiris.recluster(**o.given(locals())))


@app.command()
def evaluate(
    inputs: o.Inputs,
    output: o.RunPath,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            help="NAME or NAME:SETTING=VALUE,...; may be repeated. Default: cascade, bloom.",
        ),
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(help="Try each value of a setting.", metavar="NAME=V1,V2")
    ] = None,
    distractors: Annotated[
        Path | None, Option(help="Templates of other people, to enrol too.")
    ] = None,
    enrolled: Annotated[
        int | None, Option(help="The gallery's size, filled up with distractors.")
    ] = None,
    merge_labels: Annotated[
        bool, Option("--merge-labels", help="Make one eye of those that match across labels.")
    ] = False,
    seed: Annotated[int, Option(help="Decides the split.")] = 0,
    format: o.Format = None,
    id_from: o.IdFrom = None,
    labels: o.Labels = None,
    skip_bad: o.SkipBad = False,
    overwrite: o.Overwrite = False,
    backend: o.Backend = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
) -> None:
    """Compare methods with exhaustive search on labelled templates."""
    keywords = o.given(locals())
    swept = assignments(sweep or ())
    keywords["sweep"] = {name: [parse_number(x) for x in swept[name].split(",")] for name in swept}
    reports.evaluation(gpuiris.evaluate(*keywords.pop("inputs"), **keywords))
    print(f"See {output / 'report.html'}.")


@app.command()
def plan(
    templates: Annotated[
        int, Argument(help="The size of the gallery: two for each person, as a rule.")
    ],
    sample: Annotated[
        Path | None, Option(help="A gallery or file from your encoder. Default: synthetic.")
    ] = None,
    methods: Annotated[
        list[str] | None, Option("--method", help="May be repeated. Default: cascade, bloom.")
    ] = None,
    rows: Annotated[int, Option(help="Of the synthetic sample.")] = 20,
    columns: Annotated[int, Option(help="Of the synthetic sample.")] = 512,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    backend: o.Backend = None,
    max_shift: o.MaxShift = None,
    score: o.Score = None,
    threshold: o.Threshold = None,
    fpir: o.Fpir = None,
    options: o.Set = None,
) -> None:
    """Recommend settings for a gallery size, and predict each method's memory and time."""
    keywords = o.given(locals())
    show = reports.as_json if keywords.pop("as_json") else reports.plan
    show(gpuiris.plan(**keywords))


@app.command()
def run(
    job: Annotated[Path, Argument(help="A TOML job file.")],
    var: Annotated[
        list[str] | None, Option(help="Fills ${NAME} in the file.", metavar="NAME=VALUE")
    ] = None,
) -> None:
    """Run the steps of a job file."""
    for command, result in run_steps(job, assignments(var or ())):
        reports.BY_COMMAND[command](result)


@app.command()
def doctor() -> None:
    """Say which backends work, and why one does not."""
    for name, (works, detail) in gpuiris.doctor().items():
        print(f"{name}: {'works' if works else 'does not work'}: {detail}")
