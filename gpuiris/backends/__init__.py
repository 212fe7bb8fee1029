"""Chooses a backend. Numba and CuPy are imported only here, and only on request."""

from collections.abc import Callable
from functools import cache

from gpuiris.backends.installation import NOT_INSTALLED, driver_facts, import_cupy, one_line
from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import BackendError, FaultyKernelError
from gpuiris.core.progress import log


def _cuda() -> Backend:
    import_cupy()  # without CuPy, the rest need not be loaded
    from gpuiris.backends.cuda.start import start

    return start()


def _cpu() -> Backend:
    from gpuiris.backends.cpu import CpuBackend

    return CpuBackend()


def _numpy() -> Backend:
    from gpuiris.backends.reference import NumpyBackend

    return NumpyBackend()


BACKENDS: dict[str, Callable[[], Backend]] = {"cuda": _cuda, "cpu": _cpu, "numpy": _numpy}


@cache
def attempt(name: str) -> Backend | str:
    """The backend, or why it cannot be used here. A faulty kernel raises `FaultyKernelError`."""
    try:
        return BACKENDS[name]()
    except FaultyKernelError:
        raise
    except Exception as error:  # drivers and compilers fail in many ways
        return one_line(error)


@cache
def _warn_if_unexpected(name: str, reason: str) -> None:
    """Once. It is no surprise to do without CUDA where there is no CuPy or no GPU."""
    if name != "cuda" or (reason != NOT_INSTALLED and driver_facts()):
        log.warning(f"A far slower backend is used, as {name} does not work here: {reason}.")


def choose(name: str) -> tuple[Backend, str]:
    """The named backend, or for "auto" the fastest that works; and a line that says why."""
    passed_over: list[str] = []
    for candidate in BACKENDS if name == "auto" else [name]:
        backend = attempt(candidate)
        if not isinstance(backend, str):
            return backend, "; ".join([f"{candidate} ({backend.description})", *passed_over])
        if name == "auto":
            _warn_if_unexpected(candidate, backend)
        passed_over.append(f"not {candidate}: {backend}")
    raise BackendError(f"The {name} backend does not work here: {backend}. See `gpuiris doctor`.")
