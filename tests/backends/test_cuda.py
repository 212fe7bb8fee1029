"""The CUDA backend's own logic: routes, overflowing lists, memory and waits."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import test_searches as searches
from conftest import emulated, real_gpu
from emulator import EmulatedCupy
from helpers import as_dict, people

import gpuiris
from bench import host
from gpuiris import backends
from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.cuda import route_checks, scan, selfcheck, trials
from gpuiris.backends.cuda.device import Device, kernel_source
from gpuiris.backends.cuda.memory import Claim
from gpuiris.backends.cuda.routes import Survivors
from gpuiris.backends.protocol import Descent, Request
from gpuiris.backends.reference import NumpyBackend
from gpuiris.core.errors import BackendError, FaultyKernelError, InputError
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Templates


def test_each_route_equals_the_reference(cuda, request):
    assert selfcheck.first_fault(cuda) is None
    searches.test_screens(cuda, searches.SCREENS[1])
    route = request.node.callspec.params["cuda"].partition("-")[2]
    assert {
        cuda.card.routes.route(kind, steps)
        for kind, steps in (("screen", 5), ("bound", 0), ("exact", 0))
    } == {route}


@pytest.mark.parametrize(
    ("route", "kind", "right", "wrong"),
    [
        ("wgmma", "screen", "      ring.wait_until_full();\n#pragma", "#pragma"),
        ("wgmma", "screen", "if (k == DEPTH - 1) ring.release();", ""),
        (
            "wgmma",
            "exact",
            "commit_counts(), await_counts(d);\n        ring.release();",
            "commit_counts(), ring.release(), await_counts(d), ring.release();",
        ),
        ("wgmma", "bound", "(u64)8 << 32", "(u64)16 << 32"),
        (
            "mma.sync",
            "bound",
            "wait_for_copies<STAGES - 2>",
            "wait_for_copies<STAGES - 2 + TENSOR>",
        ),
    ],
    ids=["early read", "no release", "double release", "descriptor", "copy not awaited"],
)
def test_a_broken_route_is_named_and_passed_over(route, kind, right, wrong, caplog):
    assert right in kernel_source("hopper" if route == "wgmma" else "portable")
    backend = emulated(route, edit=lambda code: code.replace(right, wrong))
    assert backend.card.routes.route(kind, 4 * (kind == "screen")) != route
    assert (
        f"The {route} kernel for `{kind}`" in caplog.text and f"for `{kind}`" in backend.description
    )


@pytest.fixture
def first_use(here, monkeypatch):
    """`choose` starts afresh, on a card whose trials have not been made."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(here))
    monkeypatch.setattr(backends, "attempt", backends.attempt.__wrapped__)


def test_routes_that_crash_or_hang_in_their_trial_are_passed_over(first_use, monkeypatch):
    program = """
import json, os, sys, time
for kind, route in json.loads(sys.argv[1]):
    if (kind, route) == ("screen", "wgmma"): os.abort()
    if (kind, route) == ("roots", "mma.sync"): time.sleep(60)
    rates = {"wgmma": 3e15, "mma.sync": 2e15, "__popc": 4e15 * (kind == "bound") + 1}
    print("outcome:", rates[route], flush=True)
"""
    started = []

    def command(wanted):
        started.append(wanted)
        return [sys.executable, "-Sc", program, json.dumps(wanted)]

    monkeypatch.setattr(trials, "_trial_command", command)
    monkeypatch.setattr(trials, "TRIAL_SECONDS", 0.5)
    monkeypatch.setitem(sys.modules, "cupy", EmulatedCupy(90))
    works, details = gpuiris.doctor()["cuda"]
    assert (
        works
        and "screen: mma.sync 2e+15 bit products/s, __popc 1 bit products/s, wgmma crashes"
        in details
    )
    assert "bound: __popc" in details and "exact: wgmma" in details and "mma.sync hangs" in details
    count = len(started)
    assert trials.remembered_outcomes(Device(EmulatedCupy(90)))["screen"]["wgmma"] == "crashes"
    assert len(started) == count


def test_a_trial_checks_and_then_times(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cupy", EmulatedCupy(90))
    monkeypatch.setattr(route_checks, "THOROUGH_TILES", (2, 3))
    monkeypatch.setattr(
        route_checks, "TIMED_TILES", {"screen": (1, 1), "exact": (1, 1), "roots": (8, 8)}
    )
    trials.try_routes([["screen", "wgmma"], ["exact", "wgmma"], ["roots", "mma.sync"]])
    rates = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert len(rates) == 3 and all(rate > 1e6 for rate in rates)
    assert "try_routes([['screen', 'wgmma']])" in trials._trial_command([["screen", "wgmma"]])[-1]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("right > similarity", "right < similarity", "`forest` give wrong results"),
        ("2 * __popc(", "__popc(", "No CUDA kernel for `exact` works"),
    ],
)
def test_a_broken_kernel_with_no_other_route_stops_the_run(
    right, wrong, message, first_use, monkeypatch
):
    cupy = EmulatedCupy(75, edit=lambda code: code.replace(right, wrong))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(trials, "remembered_outcomes", lambda device: {})
    with pytest.raises(FaultyKernelError, match=message):
        backends.choose("auto")


def test_without_a_gpu_auto_says_why_and_cuda_does_not_fall_back(first_use, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    backend, note = backends.choose("auto")
    assert backend.name == "cpu" and "not cuda: CuPy is not installed" in note
    with pytest.raises(BackendError, match="CuPy is not installed"):
        backends.choose("cuda")


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def fresh(request):
    return emulated() if request.param == "emulated" else real_gpu()


@pytest.mark.parametrize("short", ["survivors", "results", "passes"])
def test_lists_that_overflow_are_redone_and_large_jobs_are_split(short, fresh, monkeypatch):
    monkeypatch.setattr(scan, "UNLISTED_PAIRS", 0)
    if short == "survivors":
        fresh.card.survivors = Survivors.allocate(fresh.device, 2, 1500)
    elif short == "results":
        fresh.card.list_bytes = 3200
    else:
        fresh.card.pass_bytes = 60_000
    searches.test_scans_stop_at_each_probes_own_record(fresh)
    searches.test_the_top_k_and_all_that_reach_the_kept_key(fresh, 7)
    searches.test_forests(fresh, Descent(), 99)
    if short != "survivors":
        searches.test_screens(fresh, searches.SCREENS[0])


def test_too_many_matches_are_refused_as_they_come(monkeypatch):
    backend = emulated()
    backend.card.list_bytes = 10_000
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 500)
    with pytest.raises(InputError, match="over 500 matches"):
        backend.prepare(replace(searches.REQUEST, min_keys=0 * searches.STOPS)).scan(
            searches.blocks()
        )()


def _templates(count, **options):
    arrays = people(count, **options)
    return Templates.pack(arrays["codes"], arrays["masks"])


def _segments(count, rows, search="search"):
    parts = [
        MemoryPart(_templates(rows, seed=seed), seed * rows, f"digest {seed}")
        for seed in range(count)
    ]
    return [Block([part], search) for part in parts]


def test_the_bound_is_used_only_where_it_prunes(monkeypatch):
    monkeypatch.setattr(scan, "SAMPLED_FROM", 0)
    backend, blocks = emulated(), _segments(1, 128)
    probes, scoring = _templates(4, seed=9), Scoring(blocks[0].parts[0].held.geometry, 4)
    for threshold in (0.15, 0.52):
        backend.prepare(Request.of(probes, scoring, np.full(4, scoring.min_key(threshold)))).scan(
            blocks
        )()
    strict, loose = backend.card.bounds.values()
    assert strict > 1 and loose == scan.EVERY_SHIFT


def _search(backend, blocks):
    probes = blocks[0].parts[0].held[:1]
    request = Request.of(probes, Scoring(probes.geometry, 0), np.array([1 << 42]))
    found, expected = (
        as_dict(b.prepare(request).scan(blocks)().hits) for b in (backend, NumpyBackend())
    )
    assert found == expected != {}


def test_blocks_that_fit_stay_resident_and_the_rest_pass_through():
    backend, blocks, size = emulated(), _segments(9, 50), 50 * 512
    backend.card.memory.resident_bytes, cupy = 3 * size, backend.device.cupy

    def uploads(blocks):
        before = cupy.uploaded_bytes
        _search(backend, blocks)
        return (cupy.uploaded_bytes - before) // size

    assert [uploads(blocks), uploads(blocks), uploads(blocks[:3])] == [9, 6, 0]
    # Another search takes their memory, but keeps the blocks that it has in common.
    other = _segments(5, 50, "another search")[2:]
    assert [uploads(other), uploads(other), uploads(blocks[:1])] == [2, 0, 1]


def test_an_index_has_first_claim_on_the_memory():
    memory, blocks = emulated().card.memory, _segments(3, 2)
    memory.resident_bytes = 20
    for claim, block in [
        (Claim.PLANES, 0),
        (Claim.TEMPLATES, 0),
        (Claim.INDEX, 1),
        (Claim.INDEX, 2),
        (Claim.TEMPLATES, 1),
    ]:
        memory.obtain(claim, blocks[block], 10, object)
    assert [claim for claim in Claim for block in blocks if memory.holds(claim, block)] == [
        Claim.INDEX
    ] * 2


def test_blocks_make_way_when_another_process_takes_the_memory():
    backend, blocks = emulated(), _segments(5, 300)
    backend.device.cupy.free_bytes = 5 * 300 * 512 // 2
    _search(backend, blocks)
    backend.device.cupy.free_bytes = -1 << 30
    with pytest.raises(MemoryError):
        _search(backend, blocks)


def test_a_batch_waits_once_however_many_blocks_it_meets():
    backend, blocks = emulated(), _segments(5, 50)
    _search(backend, blocks)
    assert backend.device.cupy.waits == 1


def test_the_host_keeps_to_its_budget_of_waits_and_uploads(here):
    """With segments of a sixteenth of the usual size, waits are counted for each batch."""
    segment = host._segment(here / "gallery", 4096)
    setup = host.Setup.make(segment, gpuiris.Settings("cascade", threshold=0.3547, backend="cpu"))
    host.build_indexes(segment, setup.method, setup.backend)
    figures, count = host.measure(setup, 12 * 4096), 12 * 4096
    assert figures["uploaded_over_needed"] < 1.5
    assert figures["waits_per_1e12_pairs"] * count * count / 2e12 < 2.1 * 12
    assert host.one_probe(setup, count)["waits"] <= 2


@pytest.mark.gpu
def test_a_gallery_past_four_gigabytes():
    backend, base = real_gpu(), _templates(1000, rows=20, columns=512)
    if backend.capacity.resident_bytes < 10 << 30:
        pytest.skip("needs 10 GiB of device memory")
    gallery = base[np.arange(3_500_000) % 999]
    gallery.codes[-1], gallery.masks[-1] = base.codes[999], base.masks[999]
    scoring = Scoring(base.geometry)
    hits = backend.scan(
        base[999:], gallery, slice(0, len(gallery)), scoring, np.array([scoring.min_key(0.2)])
    )
    assert len(gallery) - 1 in hits.gallery
