"""Who ran a command, when, and on what."""

import getpass
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

MAX_INPUTS = 20  # that are named; the rest are counted


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"


@dataclass(frozen=True)
class Provenance:
    time: str
    user: str
    inputs: tuple[str, ...]

    @classmethod
    def of(cls, inputs: Iterable[object]) -> Self:
        """For a command that starts now. An input is a path, arrays, or None for one left out."""
        names = [
            str(Path(item).absolute()) if isinstance(item, str | os.PathLike) else "(in memory)"
            for item in inputs
            if item is not None
        ]
        if len(names) > MAX_INPUTS:
            names[MAX_INPUTS:] = [f"and {len(names) - MAX_INPUTS:,} more"]
        return cls(now(), user(), tuple(names))
