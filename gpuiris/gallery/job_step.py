"""The step of a job that is being run. A writer commits its identity with the change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class RunningStep:
    """A job keeps its progress in the gallery. So a writer that is creating one calls
    `save_progress` just before it commits."""

    identity: str
    save_progress: Callable[[], None]


RUNNING_STEP: ContextVar[RunningStep | None] = ContextVar("running_step", default=None)


@contextmanager
def running_step(step: RunningStep) -> Iterator[None]:
    previous = RUNNING_STEP.set(step)
    try:
        yield
    finally:
        RUNNING_STEP.reset(previous)
