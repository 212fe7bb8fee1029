"""Reads text a line at a time, without ever holding a very long line in memory."""

from collections.abc import Iterator
from typing import TextIO

from gpuiris.core.errors import InputError

MAX_LINE = 1 << 20  # characters


def numbered_lines(stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise InputError(
                f"line {number} is over the limit of {MAX_LINE:,} characters. Check that this is "
                "the right file, with one record on each line."
            )
        yield number, line
