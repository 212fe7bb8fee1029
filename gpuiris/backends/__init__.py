"""Chooses a backend. Numba and CuPy are imported only here, and only on request."""

from collections.abc import Callable
from functools import cache

from gpuiris.backends.installation import import_cupy
from gpuiris.backends.protocol import Backend
from gpuiris.core.errors import BackendError, FaultyKernelError


def _cuda() -> Backend:
    cupy = import_cupy()
    from gpuiris.backends.cuda import CudaBackend, selfcheck
    from gpuiris.backends.cuda.device import Device
    from gpuiris.backends.cuda.trials import remembered_outcomes

    device = Device(cupy)
    # A missing compiler, or a card that it cannot serve, shows only now.
    device.launch("forest.select_all_trees", 1, 1, 1, device.empty(3, "int32"))
    backend = CudaBackend(device, remembered_outcomes(device))
    if search := selfcheck.first_fault(backend):
        raise FaultyKernelError(
            f"The CUDA kernels of `{search}` give wrong results on {backend.description}. "
            "Use --backend cpu, and report this with the output of `gpuiris doctor`."
        )
    return backend


def _cpu() -> Backend:
    from gpuiris.backends.cpu import CpuBackend

    return CpuBackend()


def _numpy() -> Backend:
    from gpuiris.backends.reference import NumpyBackend

    return NumpyBackend()


BACKENDS: dict[str, Callable[[], Backend]] = {"cuda": _cuda, "cpu": _cpu, "numpy": _numpy}


@cache
def attempt(name: str) -> Backend | str:
    """The backend, or why it does not work here."""
    try:
        return BACKENDS[name]()
    except FaultyKernelError:
        raise
    except Exception as error:  # drivers and compilers fail in many ways
        return str(error).strip().split("\n")[0] or type(error).__name__


def choose(name: str) -> tuple[Backend, str]:
    """The named backend, or for "auto" the fastest that works; and a line that says why."""
    passed_over: list[str] = []
    for candidate in BACKENDS if name == "auto" else [name]:
        backend = attempt(candidate)
        if not isinstance(backend, str):
            return backend, "; ".join([f"{candidate} ({backend.description})", *passed_over])
        passed_over.append(f"not {candidate}: {backend}")
    raise BackendError(f"The {name} backend does not work here: {backend}. See `gpuiris doctor`.")
