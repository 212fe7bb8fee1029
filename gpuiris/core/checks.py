"""Checks of the values that users pass."""

import math
from numbers import Integral, Real
from typing import Any

from gpuiris.core.errors import InputError


def require_number(name: str, value: Any, least: float, most: float, whole: bool = False) -> None:
    kind = Integral if whole else Real
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) <= most:
        limits = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise InputError(f"{name} must be a {'whole ' * whole}number {limits}, not {value!r}.")


def require_choice(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
