"""The CUDA backend's own logic: routes, overflowing lists, memory and waits."""

from dataclasses import replace

import numpy as np
import pytest
import test_searches as searches
from conftest import emulated, real_gpu
from emulator.pool import PooledStandIn
from helpers import as_dict, people

import gpuiris
from bench import host
from gpuiris.backends.blocks import Block, MemoryPart
from gpuiris.backends.cuda import CudaBackend, scan, selfcheck
from gpuiris.backends.cuda.card import cards_vacated
from gpuiris.backends.cuda.device import Device, kernel_source
from gpuiris.backends.cuda.memory import Claim
from gpuiris.backends.cuda.routes import Survivors
from gpuiris.backends.protocol import Descent, Request
from gpuiris.backends.reference import NumpyBackend
from gpuiris.core.errors import InputError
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


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A cascade on one segment, which has a sixteenth of the usual size."""
    segment = host._segment(tmp_path_factory.mktemp("host") / "gallery", 4096)
    setup = host.Setup.make(segment, gpuiris.Settings("cascade", threshold=0.3547, backend="cpu"))
    host.build_indexes(segment, setup.method, setup.backend)
    return setup


def test_the_pool_leaves_the_reserve_free_and_is_emptied_for_workers(tuned):
    cupy = PooledStandIn(300 << 20)
    backend = CudaBackend(Device(cupy), {})
    setup = replace(tuned, gallery=host._repeated(tuned.gallery, 100_000), backend=backend)
    resident_bytes = backend.capacity.resident_bytes
    with host._on_stand_in(setup) as runner:
        host.find_pairs(setup, runner)
    assert 0.8 < cupy.pool.peak_total / cupy.pool.card_bytes <= 0.9
    assert backend.capacity.resident_bytes > 0.8 * resident_bytes  # little had to make way
    resident_bytes = backend.capacity.resident_bytes
    with cards_vacated():
        assert cupy.pool.total == backend.capacity.resident_bytes == 0
    assert backend.capacity.resident_bytes == resident_bytes


def test_the_host_keeps_to_its_budget_of_waits_and_uploads(tuned):
    """With such small segments, waits are counted for each batch."""
    figures, count = host.measure(tuned, 12 * 4096), 12 * 4096
    assert figures["uploaded_over_needed"] < 1.5
    assert figures["waits_per_1e12_pairs"] * count * count / 2e12 < 2.1 * 12
    assert host.one_probe(tuned, count)["waits"] <= 2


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
