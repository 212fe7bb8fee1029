"""What every public function has in common."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

from gpuiris.core.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
VAR_POSITIONAL = inspect.Parameter.VAR_POSITIONAL


def _spread(inputs: Iterable[object]) -> Iterator[object]:
    """With each list of paths replaced by those paths."""
    for item in inputs:
        if isinstance(item, list | tuple) and all(
            isinstance(each, str | os.PathLike) for each in item
        ):
            yield from item
        else:
            yield item


def verb(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a misspelled keyword an `InputError` that suggests the right one, and take a list of
    paths wherever several inputs may be given."""
    keywords = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not VAR_POSITIONAL
    ]

    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    first_input = kinds.index(VAR_POSITIONAL) if VAR_POSITIONAL in kinds else None

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name in kwargs:
            if name not in keywords:
                similar = get_close_matches(name, keywords, n=1)
                hint = f" Did you mean {similar[0]!r}?" if similar else ""
                raise InputError(
                    f"{function.__name__}() has no keyword {name!r}.{hint} "
                    f"It takes: {', '.join(keywords)}."
                )
        if first_input is not None:
            given = [*args[:first_input], *_spread(args[first_input:])]
            return function(*given, **kwargs)  # type: ignore[arg-type]
        return function(*args, **kwargs)

    return checked
