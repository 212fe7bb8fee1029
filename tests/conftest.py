import os
import shutil
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).parents[1]

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# Idle threads that spin would take the cores from the tests beside them.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_THREAD_TIMEOUT": "4"}

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def need(present, what):
    """Skip a test that lacks a tool, except in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def _on_route(device, route):
    """A CUDA backend that takes `route` wherever that is possible."""
    from gpuiris.backends.cuda import CudaBackend
    from gpuiris.backends.cuda.routes import KINDS, possible_routes

    served = [kind for kind in KINDS if route in possible_routes(device.architecture, kind)]
    return CudaBackend(device, {kind: {route: 5e15} for kind in served})


def emulated(route="wgmma", **options):
    from emulator import EmulatedCupy

    from gpuiris.backends.cuda.device import Device

    need(shutil.which("g++"), "g++ to build the CUDA emulator")
    architecture = {"wgmma": 90, "mma.sync": 86, "__popc": 75}[route]
    return _on_route(Device(EmulatedCupy(architecture, **options)), route)


def real_gpu(route=None):
    from gpuiris.backends import attempt
    from gpuiris.backends.cuda.device import Device

    backend = attempt("cuda")
    if isinstance(backend, str):
        (pytest.fail if os.environ.get("GPUIRIS_NEED_GPU") else pytest.skip)(f"no GPU: {backend}")
    return _on_route(Device(backend.device.cupy), route)


@cache
def make_backend(name):
    from gpuiris.backends import choose

    kind, _, route = name.partition("-")
    if kind == "emulated":
        return emulated(route, backwards=route == "mma.sync")
    return real_gpu(route) if kind == "gpu" else choose(name)[0]


def _cuda_backends(*routes):
    real = [pytest.param(f"gpu-{route}", marks=pytest.mark.gpu) for route in routes]
    return [f"emulated-{route}" for route in routes] + real


@pytest.fixture(scope="session", params=["numpy", "cpu", *_cuda_backends("wgmma")])
def backend(request):
    return make_backend(request.param)


@pytest.fixture(scope="session", params=_cuda_backends("wgmma", "mma.sync", "__popc"))
def cuda(request):
    """The CUDA backend on each of its routes."""
    return make_backend(request.param)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_segments(monkeypatch):
    """Galleries created from now on have 256 records a segment, and batches have 64."""
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 256)
    monkeypatch.setattr("gpuiris.search.tasks.BATCH_PROBES", 64)


def shrink_calibration(patch):
    patch.setattr("gpuiris.search.calibration.EYES", 96)
    patch.setattr("gpuiris.search.calibration.COMPARISONS", 10_000)


@pytest.fixture
def small_calibration(monkeypatch):
    """For tests that make many galleries, and are not about the default threshold."""
    shrink_calibration(monkeypatch)


@pytest.fixture
def short_timings(monkeypatch):
    """`evaluate` times a few probes, once, on small galleries."""
    monkeypatch.setattr("gpuiris.evaluation.workload.MAX_RUNS", 1)
    monkeypatch.setattr("gpuiris.evaluation.workload.TIMED_PROBES", 16)
    monkeypatch.setattr("gpuiris.evaluation.workload.ENLARGED_SIZE", 256)


@pytest.fixture(scope="session", params=["lg", "qsw", "open-iris"])
def iitd(request):
    folder = Path(os.environ.get("GPUIRIS_DATA", ROOT.parent / "shared" / "data"))
    path = folder / f"iitd-{request.param}.npz"
    if not path.exists():
        pytest.skip("the IITD templates are not distributed; set GPUIRIS_DATA to their folder")
    return path
