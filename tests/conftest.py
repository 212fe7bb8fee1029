import os
import shutil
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


def emulated(architecture, tile=None, **options):
    from emulator import EmulatedCupy

    from gpuiris.backends.cuda import CudaBackend
    from gpuiris.backends.cuda.launch import Device

    need(shutil.which("g++"), "g++ to build the CUDA emulator")
    return CudaBackend(Device(EmulatedCupy(architecture, **options), tile))


def real_gpu(tile=None):
    from gpuiris.backends import attempt
    from gpuiris.backends.cuda import CudaBackend
    from gpuiris.backends.cuda.launch import Device

    backend = attempt("cuda")
    if isinstance(backend, str):
        (pytest.fail if os.environ.get("GPUIRIS_NEED_GPU") else pytest.skip)(f"no GPU: {backend}")
    return backend if tile is None else CudaBackend(Device(backend.device.cupy, tile))


def _make(name):
    from gpuiris.backends import choose
    from gpuiris.backends.cuda.tiles import Tile

    return {
        "emulated-tensor": lambda: emulated(90, backwards=True),
        "emulated-popc": lambda: emulated(75),
        "gpu": real_gpu,
        "gpu-popc": lambda: real_gpu(Tile(tensor=False)),
    }.get(name, lambda: choose(name)[0])()


CUDA = ["emulated-tensor", "emulated-popc"]
CUDA += [pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu-popc")]


@pytest.fixture(scope="session", params=["numpy", "cpu", *CUDA])
def backend(request):
    return _make(request.param)


@pytest.fixture(params=CUDA)
def cuda(request):
    made = _make(request.param)
    return type(made)(made.device)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_segments(monkeypatch):
    """Galleries created from now on have 256 records a segment, and batches have 64."""
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 256)
    monkeypatch.setattr("gpuiris.search.tasks.BATCH_PROBES", 64)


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
