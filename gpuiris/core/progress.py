"""Progress bars and notices. Both are silent unless asked for, except warnings."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

log = logging.getLogger("gpuiris")

PLAIN_SECONDS = 15  # between lines, where stderr is not a terminal

_shown: ContextVar[bool] = ContextVar("shown", default=False)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw progress on stderr for the calls made inside."""
    token = _shown.set(True)
    try:
        yield
    finally:
        _shown.reset(token)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e13))))


def _rate(per_second: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if per_second >= size:
            return f"{per_second / size:.3g}{suffix}"
    return f"{per_second:.3g}"


@contextmanager
def _bar(title: str, total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    columns = ("{task.description}", BarColumn(), "{task.fields[state]}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total, completed=done, state="")
        yield lambda done, state: bar.update(task, completed=done, state=state)


@contextmanager
def _lines(title: str) -> Iterator[Callable[[int, str], None]]:
    printed = time.monotonic()

    def show(done: int, state: str) -> None:
        nonlocal printed
        if time.monotonic() - printed > PLAIN_SECONDS:
            print(f"{title}: {state}", file=sys.stderr)
            printed = time.monotonic()

    yield show


@contextmanager
def track(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work finished. Bars do not nest."""
    if not _shown.get():
        yield lambda amount: None
        return
    started, before = time.monotonic(), done

    def advance(amount: int) -> None:
        nonlocal done
        done += amount
        rate = max(done - before, 1) / max(time.monotonic() - started, 1e-6)
        left = duration(max(total - done, 0) / rate)
        show(done, f"{done / max(total, 1):.0%}, {_rate(rate)} {unit}/s, {left} left")

    token = _shown.set(False)
    try:
        with _bar(title, total, done) if sys.stderr.isatty() else _lines(title) as show:
            yield advance
    finally:
        _shown.reset(token)
