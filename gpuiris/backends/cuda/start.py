"""Starts the `cuda` backend, and tells a card that cannot be used from kernels that are faulty."""

from gpuiris.backends.cuda import CudaBackend, selfcheck, trials
from gpuiris.backends.cuda.device import REPORT, Device, Kernel
from gpuiris.backends.installation import broken_installation, import_cupy, one_line
from gpuiris.core.errors import BackendError, FaultyKernelError


def _usable_device() -> Device:
    """No kernel runs here, so whatever fails is a fault of the machine or of the installation."""
    cupy = import_cupy()
    try:
        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        raise broken_installation("CuPy finds no GPU", error) from error
    device = Device(cupy)
    try:
        device.compile(Kernel("forest", "select_all_trees"))
    except MemoryError:
        raise
    except Exception as error:
        raise broken_installation(f"CuPy cannot compile for the {device.name}", error) from error
    return device


def _checked(device: Device) -> CudaBackend:
    backend = CudaBackend(device, trials.remembered_outcomes(device))
    try:
        search = selfcheck.first_fault(backend)
    except (FaultyKernelError, MemoryError):
        raise
    except Exception as error:  # compilers and drivers fail in many ways
        raise FaultyKernelError(
            f"The CUDA kernels fail on {backend.description}: {one_line(error)}. {REPORT}"
        ) from error
    if search:
        raise FaultyKernelError(
            f"The CUDA kernels of `{search}` give wrong results on {backend.description}. {REPORT}"
        )
    return backend


def start() -> CudaBackend:
    """Raises `FaultyKernelError` if a kernel faults, does not compile or gives wrong results. Any
    other error means that there is no card to use."""
    try:
        return _checked(_usable_device())
    except MemoryError as error:
        raise BackendError(f"the GPU has too little free memory ({one_line(error)})") from error
