"""Job files: a TOML list of steps, all validated before the first one runs."""

import datetime
import inspect
import re
import string
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_type_hints

from gpuiris.api.admit import admit
from gpuiris.api.cases import cases
from gpuiris.api.decide import decide
from gpuiris.api.dedup import dedup
from gpuiris.api.enroll import enroll
from gpuiris.api.export import export
from gpuiris.api.identify import identify
from gpuiris.api.index import index
from gpuiris.api.info import info
from gpuiris.api.job_progress import JobProgress, JobStep
from gpuiris.api.log import log
from gpuiris.api.recluster import recluster
from gpuiris.api.relabel import relabel
from gpuiris.api.remove import finish_remove, parse_date, remove
from gpuiris.api.repair import repair
from gpuiris.api.show import show
from gpuiris.api.verify import verify
from gpuiris.core.checks import require_choice
from gpuiris.core.errors import InputError
from gpuiris.core.files import PathLike
from gpuiris.core.progress import log as notices
from gpuiris.linkage.rule import EYE_RULES
from gpuiris.search.settings import Settings, SettingsKeywords

VERBS: dict[str, Callable[..., Any]] = {
    verb.__name__: verb
    for verb in (
        *(admit, cases, decide, dedup, enroll, export, identify, index, info, log, recluster),
        *(relabel, remove, repair, show, verify),
    )
}
PATHS = ("gallery", "output", "since", "run", "labels", "table")
PATH_LISTS = ("inputs", "probes", "marks", "scrub")  # each takes one path or several
WHOM_TO_REMOVE = ("ids", "subject", "application", "held_before")
MAX_BYTES = 1 << 20
# A key of very many dotted parts. The time that `tomllib` takes grows with their square.
DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


def _expected(verb: Callable[..., Any]) -> dict[str, Any]:
    """A step's keys are its verb's parameters: for each, its type and `...` if it is required."""
    hints = get_type_hints(verb)
    hints |= dict.fromkeys(PATHS, str) | dict.fromkeys(PATH_LISTS, list[str] | str)
    if verb is remove:
        hints |= dict.fromkeys(("ids", "subject"), list[str] | str)
        hints["application"] = list[int] | int
        hints["held_before"] = datetime.date | datetime.datetime | str
    expected: dict[str, Any] = {}
    for name, parameter in inspect.signature(verb).parameters.items():
        # A job's results are of no use unless they are written.
        required = parameter.default is parameter.empty or name == "output"
        expected[name] = (hints[name], ... if required else None)
    return expected


def _substituted(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_substituted(item, variables) for item in value]
    try:
        return string.Template(value).substitute(variables) if isinstance(value, str) else value
    except KeyError as error:
        raise InputError(f"{value!r} needs a value; pass --var {error.args[0]}=VALUE.") from None
    except ValueError:
        raise InputError(f"{value!r} has a stray $; write $$ for the sign itself.") from None


def _call(step: dict[str, Any], folder: Path) -> JobStep:
    from pydantic import ConfigDict, ValidationError, create_model

    command = step.pop("command", None)
    require_choice("command", command, list(VERBS))
    expected = _expected(VERBS[command])
    model = create_model(command, __config__=ConfigDict(extra="forbid", strict=True), **expected)
    try:
        model(**step)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"'{problem['loc'][0]}': {problem['msg']}. {command} takes: {', '.join(expected)}."
        ) from None
    Settings.from_keywords(**{name: step.get(name) for name in SettingsKeywords.__annotations__})
    if command != "index" and not step.keys() & {"method", "since", "resume"}:
        # Otherwise the method may be another than the default, and its options are checked then.
        Settings(recall=step.get("recall"), options=step.get("options", {})).check_method_options()
    if "eyes" in step:
        require_choice("eyes", step["eyes"], EYE_RULES)
    if command == "remove" and not step.keys() & {*WHOM_TO_REMOVE, "scrub", "scrub_all"}:
        raise InputError(f"remove needs one of: {', '.join(WHOM_TO_REMOVE)}.")
    if "held_before" in step:
        parse_date(step["held_before"])
    _resolve_paths(step, folder)
    arguments = []
    for name, parameter in inspect.signature(VERBS[command]).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            arguments += step.pop(name)
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name in ("gallery", "subject"):
            arguments.append(step.pop(name))
    return JobStep(command, arguments, step)


def _path(text: str, folder: Path) -> Path:
    if "\0" in text:
        raise InputError(f"{text!r} is not a path.")
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text!r} starts with ~ and names no user's home.") from None


def _resolve_paths(step: dict[str, Any], folder: Path) -> None:
    """A step's paths are relative to the job file's `folder`."""
    for name in step.keys() & PATHS:
        step[name] = _path(step[name], folder)
    for name in step.keys() & PATH_LISTS:
        paths = [step[name]] if isinstance(step[name], str) else step[name]
        step[name] = [_path(path, folder) for path in paths]


def _parsed(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        content = stream.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, too large for a job file.")
    try:
        text = content.decode("utf-8-sig")
        if DEEP_KEY.search(text):
            raise RecursionError
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None


def _steps(path: Path, variables: Mapping[str, str]) -> list[JobStep]:
    content = _parsed(path)
    steps = content.pop("step", [{}])
    if not (steps and isinstance(steps, list) and all(isinstance(step, dict) for step in steps)):
        raise InputError(f"{path}: a job needs steps. Start each with a line [[step]].")
    calls = []
    for number, step in enumerate(steps, 1):
        try:
            merged = {
                name: _substituted(value, variables) for name, value in (content | step).items()
            }
            calls.append(_call(merged, path.parent))
        except InputError as error:
            raise InputError(f"{path}, step {number}: {error}") from None
    return calls


def run_steps(job: PathLike, variables: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    """Each step's command and result, as it finishes. The result of a skipped step is None."""
    path, variables = Path(job), {name: str(value) for name, value in variables.items()}
    try:
        steps = _steps(path, variables)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a job file.") from None
    progress = JobProgress(path, variables, steps)
    for number, step in enumerate(steps):
        result = None
        if progress.is_finished(number):
            notices.info(f"Step {number + 1}, {step.command}, was finished before.")
        else:
            # Whoever has taken an erased person's name since must not be erased in their turn.
            only_scrubs = step.command == "remove" and progress.is_committed(number)
            verb = finish_remove if only_scrubs else VERBS[step.command]
            with progress.running(number) as keywords:
                result = verb(*step.arguments, **keywords)
        yield step.command, result
    progress.close()


def run(job: PathLike, **variables: str) -> list[Any]:
    """Run a job file, and return each step's result. `variables` fill its `${names}`.

    After a failure, running it again skips the steps that were finished; their result is None.
    """
    return [result for _, result in run_steps(job, variables)]
