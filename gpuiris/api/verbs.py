"""What every public function has in common."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import ParamSpec, TypeVar

from gpuiris.core.errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def verb(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a misspelled keyword an `InputError` that suggests the right one."""
    keywords = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.VAR_POSITIONAL
    ]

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
        return function(*args, **kwargs)

    return checked
