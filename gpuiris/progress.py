"""Progress bars and notices. Both are silent unless asked for, except warnings."""

import logging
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
def track(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work finished. Bars do not nest."""
    if not _shown.get():
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), "{task.fields[state]}")
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(title, total=total, completed=done, state="")
    started = printed = time.monotonic()
    before = done

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        rate = max(done - before, 1) / max(now - started, 1e-6)
        left = duration(max(total - done, 0) / rate)
        state = f"{done / max(total, 1):.0%}, {_rate(rate)} {unit}/s, {left} left"
        bar.update(task, completed=done, state=state)
        if not console.is_terminal and now - printed > PLAIN_SECONDS:
            console.print(f"{title}: {state}")
            printed = now

    token = _shown.set(False)
    if console.is_terminal:
        bar.start()
    try:
        yield advance
    finally:
        _shown.reset(token)
        if console.is_terminal:
            bar.stop()
