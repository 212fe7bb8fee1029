"""The CUDA sources through NVIDIA's compiler, and the backend's own logic."""

import re
import sys
from collections import Counter

import numpy as np
import pytest
from conftest import emulated, need, real_gpu
from emulator import SHARED_BYTES, DeviceArray, kernel_names, nvidia
from helpers import as_dict, people

import gpuiris
from gpuiris import backends
from gpuiris.backends.cuda import FULL, launch, selfcheck, tiles
from gpuiris.backends.reference import NumpyBackend
from gpuiris.core.errors import BackendError, FaultyKernelError
from gpuiris.core.scores import NO_MIN_KEY, Scoring
from gpuiris.core.templates import Templates

FILES = sorted(path.stem for path in launch.kernel_folder().glob("*.cu"))
KERNELS = {name for file in FILES for name in kernel_names(launch.kernel_source(file))}
BUILDS = [
    (architecture, tile)
    for architecture in (75, 80, 90, 120)
    for tile in tiles.candidates(architecture, SHARED_BYTES[architecture])[
        : None if architecture == 90 else 1
    ]
]


def instructions(file, architecture, *options):
    """Each kernel's instructions, with their modifiers."""
    need(nvidia.available(), "the nvidia-cuda-nvrtc and nvidia-cuda-nvdisasm packages")
    source = launch.kernel_source(file)
    text = nvidia.disassemble(source, (launch.STANDARD, *options), architecture)
    sections = {part.split(",")[0]: part for part in re.split(r"\.section\s+\.text\.", text)[1:]}
    assert set(sections) == set(kernel_names(source))
    for name, code in sections.items():
        full = re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9_.]+)", code)
        used = Counter(instruction.split(".")[0] for instruction in full)
        assert used["LDL"] == used["STL"] == 0, f"{name} spills"
        yield name, full, used


@pytest.mark.parametrize(("architecture", "tile"), BUILDS, ids=str)
def test_the_filters_machine_code(architecture, tile):
    for name, full, used in instructions("filter", architecture, *tile.options):
        # For each 256 bits, a warp has 4 x n tiles of two or three products and their loads, or a
        # thread has 16n pairs of one or two counts for each word.
        valid, masked = name == "filter_full", name != "filter_screen"
        n, unrolled = 4 if valid else tile.rows // 32, tile.tensor * tile.step // 8
        assert full.count("BMMA.168256.AND.POPC") == used["BMMA"] == 4 * n * (2 + valid) * unrolled
        assert used["LDSM"] == (8 + (n if masked else n // 2)) * unrolled
        assert used["POPC"] == 16 * n * (1 + valid) * (not tile.tensor)
        assert bool(used["LDGSTS"]) == (architecture >= 80)


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("file", sorted(set(FILES) - {"filter"}))
def test_the_other_machine_code(file, architecture):
    for name, _, used in instructions(file, architecture):
        assert used["POPC"] or name in ("turn", "bloom_transform")


def test_the_self_check_runs_every_kernel():
    backend = emulated(86)
    assert selfcheck.first_fault(backend) is None
    assert set(backend.device.cupy.launched) == KERNELS


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("    __syncthreads();\n", ""),
        ("wait_for_copies<STAGES - 2>", "wait_for_copies<STAGES - 1>"),
        ("lane / 16 * 4", "lane / 8 % 2 * 4"),
        ("d <= own", "d < own"),
        ("right > similarity", "right < similarity"),
    ],
)
def test_a_broken_kernel_stops_the_run(right, wrong, monkeypatch):
    assert any(right in launch.kernel_source(file) for file in FILES)
    broken = emulated(90, edit=lambda code: code.replace(right, wrong))
    monkeypatch.setitem(sys.modules, "cupy", broken.device.cupy)
    monkeypatch.setattr(backends, "attempt", backends.attempt.__wrapped__)
    with pytest.raises(FaultyKernelError, match="gives wrong results"):
        backends.choose("auto")


def test_without_a_gpu_auto_says_why_and_cuda_does_not_fall_back(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backends, "attempt", backends.attempt.__wrapped__)
    backend, note = backends.choose("auto")
    assert backend.name == "cpu" and "not cuda: CuPy is not installed" in note
    with pytest.raises(BackendError, match="CuPy is not installed"):
        backends.choose("cuda")


def _templates(count, **options):
    arrays = people(count, **options)
    return Templates.pack(arrays["codes"], arrays["masks"])


def test_lists_that_overflow_are_redone_and_large_jobs_are_split(cuda):
    cuda.list_pairs, cuda.pass_pairs = 70, 1500
    gallery = _templates(90, rows=2)
    scoring, min_keys = Scoring(gallery.geometry, 1), np.full(40, NO_MIN_KEY)
    arguments = (gallery[:40], gallery, slice(0, 90), scoring, min_keys)
    found = as_dict(cuda.scan(*arguments))
    assert len(found) == 3600 and found == as_dict(NumpyBackend().scan(*arguments))
    cuda.pass_bytes, cuda.pass_pairs = 20_000, 3000
    assert selfcheck.first_fault(cuda) is None


def test_the_bound_is_used_only_where_it_prunes(cuda):
    gallery = _templates(130, rows=20, columns=256)
    gallery.masks[:] = 255
    scoring, cuda.sampled_from = Scoring(gallery.geometry, 4), 0
    strict, loose = (
        cuda._best_group(
            gallery[:4].rotated(99), gallery, slice(0, 130), scoring, np.full(4, min_key)
        )
        for min_key in (scoring.min_key(0.2), scoring.min_key(0.52))
    )
    assert strict > 1 and loose == FULL


def test_segments_that_fit_stay_resident_and_the_rest_stream():
    backend, segments = emulated(75), [_templates(50, seed=seed) for seed in range(8)]
    probes, cupy, size = segments[0][:1], backend.device.cupy, 2 * segments[0].codes.nbytes
    backend.device.room = room = 3 * size + 1000
    scoring, uploads = Scoring(probes.geometry, 0), []
    for _ in range(2):
        before = cupy.uploaded_bytes
        for segment in segments:
            arguments = (probes, segment, slice(0, 50), scoring, np.array([scoring.min_key(0.47)]))
            assert as_dict(backend.scan(*arguments)) == as_dict(NumpyBackend().scan(*arguments))
        uploads.append((cupy.uploaded_bytes - before) // size)
    assert uploads == [8, 5]
    del segments, segment, probes, arguments
    assert backend.device.room == room


def test_copies_make_way_when_another_process_takes_the_memory():
    backend, segments = emulated(75), [_templates(500, seed=seed) for seed in range(6)]
    probes, scoring = segments[0][:1], Scoring(segments[0].geometry, 0)
    backend.device.cupy.free_bytes = 3 * 2 * segments[0].codes.nbytes
    for segment in 2 * segments:
        arguments = (probes, segment, slice(0, 500), scoring, np.array([scoring.min_key(0.47)]))
        assert as_dict(backend.scan(*arguments)) == as_dict(NumpyBackend().scan(*arguments))
    backend.device.cupy.free_bytes = -1 << 30
    with pytest.raises(MemoryError):
        backend.scan(*arguments)


def test_a_further_segment_costs_one_wait_and_no_turning():
    backend, probes = emulated(75), _templates(20, seed=9)
    scoring, backend.sampled_from = Scoring(probes.geometry, 2), 0
    for seed in range(2):
        backend.device.cupy.launched, before = [], DeviceArray.waits
        min_keys = np.full(20, scoring.min_key(0.2))
        assert not backend.scan(
            probes, _templates(300, seed=seed), slice(0, 300), scoring, min_keys
        )
    assert backend.device.cupy.launched == ["filter_bound", "list_marks", "score_pairs"]
    assert DeviceArray.waits - before == 1


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_whole_searches_agree_on_all_backends(method, cuda, here, monkeypatch):
    arrays = people(900, captures=2, rows=20, columns=256)
    gpuiris.enroll("gallery", arrays)
    probes = {
        name: array[:10]
        for name, array in people(900, captures=2, rows=20, columns=256, visit=1).items()
    }
    settings = {"method": method, "threshold": 0.3, "max_shift": 4}

    def results(backend):
        found = [
            gpuiris.identify("gallery", probes, top=top, backend=backend, **settings)
            for top in (None, 3)
        ]
        return [(list(r.hits), r.summary["workload"]) for r in found]

    expected = results("cpu")
    assert len(expected[0][0]) > 10 and len(expected[1][0]) == 30
    assert ("screened_pairs" in expected[1][1]) == (method == "cascade")
    assert results("numpy") == expected
    monkeypatch.setattr(backends, "attempt", lambda name: cuda)
    assert results("cuda") == expected


@pytest.mark.gpu
def test_a_gallery_past_four_gigabytes():
    backend, base = real_gpu(), _templates(1000, rows=20, columns=512)
    if backend.device.room < 10 << 30:
        pytest.skip("needs 10 GiB of device memory")
    gallery = base[np.arange(3_500_000) % 999]
    gallery.codes[-1], gallery.masks[-1] = base.codes[999], base.masks[999]
    scoring = Scoring(base.geometry)
    hits = backend.scan(
        base[999:], gallery, slice(0, len(gallery)), scoring, np.array([scoring.min_key(0.2)])
    )
    assert len(gallery) - 1 in hits.gallery
