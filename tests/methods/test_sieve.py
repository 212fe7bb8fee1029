"""The sieve as a user runs it. Options make it sift galleries that are too small to repay that."""

import logging
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import emulated
from fitted import CPU, STANDARD, eyes, setup_on
from helpers import as_dict, pair_set, part, people, tables

import gpuiris
from bench.recall import SPOILERS, kept
from bench.sieve import SIEVE_THRESHOLDS
from gpuiris.backends import choose
from gpuiris.core.scores import Scoring
from gpuiris.core.templates import Geometry, Templates
from gpuiris.gallery.stored_file import BUDGET
from gpuiris.methods.base import Goal, Workload
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.methods.planted import plant
from gpuiris.methods.sieve import Sieve
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.runners import find_hits, find_pairs
from gpuiris.search.setup import Setup

pytestmark = pytest.mark.usefixtures("small_calibration")

MILLION = {"records": 1_000_000}
# Two rounds miss many matches, so equal tables show that the same pairs met.
BRIEF = {"method": "sieve", "threshold": 0.33, "max_shift": 4, "options": {"rounds": 2, "size": 64}}


@pytest.fixture(scope="module")
def standard(tmp_path_factory):
    templates = eyes(800, hard=True, **STANDARD)
    return setup_on(Sieve, tmp_path_factory.mktemp("sieve") / "g", templates, 0.355)


def planted_share(setup):
    originals = setup.gallery.templates(np.resize(np.arange(setup.gallery.end), 2000))
    mates, hits = plant(originals, CPU, setup.goal, 9)
    found = find_hits(setup, mates[hits.gallery])
    return (found.gallery == hits.probe[found.probe] % setup.gallery.end).sum() / len(hits)


def with_options(setup, **options):
    return replace(setup, method=Sieve.fit(setup.gallery, CPU, setup.goal, options))


def test_the_sizes_of_a_million_keep_the_recall_and_nearly_all_real_mates(standard):
    setup = with_options(standard, **MILLION)
    assert 0.945 < planted_share(setup) < 0.98
    found, matches = kept(setup, eyes(800, hard=True, visit=1, **STANDARD))
    assert matches > 600 and found >= 0.995 * matches


def test_heavy_masks_are_sifted_too(standard):
    mates = eyes(800, hard=True, visit=1, **STANDARD)
    sectors = (np.arange(64) + np.arange(800)[:, None, None]) % 64 < 20
    heavy = Templates(mates.codes, mates.masks * sectors, 512)
    found, matches = kept(with_options(standard, **MILLION), heavy)
    assert standard.method.unindexed(heavy.valid_bits).mean() > 0.5
    assert found >= 0.95 * matches > 150  # they are all near the threshold, as planted mates are


def test_recall_sets_the_share_of_planted_mates(standard):
    assert 0.76 < planted_share(with_options(standard, recall=0.8, **MILLION)) < 0.85


def test_it_tunes_for_raw_scores_and_codes_that_do_not_rotate(here):
    templates = eyes(500, rows=24, columns=200, rotation=0)
    setup = setup_on(Sieve, here / "g", templates, 0.33, 0, normalised=False, **MILLION)
    sized = setup.for_search(Workload(1, 1)).method
    assert sized.sifts and sized.probe_versions == sized.row_versions == 1
    assert planted_share(setup) > 0.94
    masked = Templates(templates.codes, templates.masks * (np.arange(25) < 3), 200)[:50]
    found, matches = kept(setup, masked)
    assert found == matches >= 50


def test_it_sifts_only_where_that_pays(standard, monkeypatch):
    def sized(*workload, **changes):
        setup = replace(standard, goal=replace(standard.goal, **changes))
        return setup.for_search(Workload(*workload)).method

    million = 1_000_000
    dedup, identify = sized(million, million, True), sized(50_000, 10 * million)
    assert dedup.row_versions > 1 and identify.sifts and identify.row_versions == 1
    assert sized(30 * million, 30 * million, True).copies < dedup.copies
    monkeypatch.delattr(Sieve, "_tuner")  # the other searches must not wait for tuning
    assert "not pay" in sized(70_000, 70_000, True).reason
    assert "not pay" in sized(100, 10 * million).reason
    assert "rank" in sized(million, million, top=5).reason
    tiny = Goal(Scoring(Geometry(4, 64)), 0.3)
    assert "no spectrum" in standard.method.for_search(None, CPU, tiny, Workload(1, 1)).reason


def test_real_matches_are_kept_with_the_sizes_of_a_million(iitd, here):
    with np.load(iitd) as real:
        templates = Templates.pack(real["codes"][:700], real["masks"][:700])
    threshold = SIEVE_THRESHOLDS[iitd.stem.removeprefix("iitd-")]
    setup = setup_on(Sieve, here / "g", templates, threshold, **MILLION)
    found, truth = find_pairs(setup), find_pairs(replace(setup, method=Exhaustive()))
    assert as_dict(found).items() <= as_dict(truth).items() and len(found) >= 0.999 * len(truth)
    warped = SPOILERS["warped"](*templates.unpack(), np.random.default_rng(0))
    found, matches = kept(setup, Templates.pack(*warped))
    assert found >= 0.995 * matches > 1000


@pytest.fixture
def enrolled(here, small_segments):
    """Three segments, with a few heavy masks, and 42 copies of one code: too many for the slots."""
    arrays = people(600, captures=2, hard=True, rows=20, columns=128)
    arrays["masks"][7::50] &= np.arange(128) < 16
    copies = np.r_[0, 300:340]
    arrays["codes"][copies], arrays["masks"][copies] = arrays["codes"][1], arrays["masks"][1]
    gpuiris.enroll("g", arrays)
    return arrays


def test_a_small_search_is_the_cascade_and_says_so(enrolled, caplog):
    caplog.set_level(logging.INFO)
    summary = gpuiris.dedup("g", "sieve", method="sieve", threshold=0.33).summary
    gpuiris.dedup("g", "cascade", method="cascade", threshold=0.33)
    assert tables("sieve") == tables("cascade") and not list(Path("g/index").glob("sieve-*"))
    assert "cascade in place of sieve" in caplog.text and summary["method_settings"]["rounds"] == 0


def test_tables_do_not_depend_on_memory_workers_or_a_stop(enrolled, monkeypatch):
    whole = gpuiris.dedup("g", "whole", **BRIEF)
    exact = gpuiris.dedup("g", threshold=0.33, max_shift=4)
    missed = pair_set(exact.pairs) - pair_set(whole.pairs)
    assert pair_set(whole.pairs) < pair_set(exact.pairs) and len(whole.pairs) > 900
    certain = set(enrolled["ids"][300:340])
    assert not any(set(pair) <= certain | set(pair[2:]) for pair in missed)
    assert whole.summary["workload"]["overfull_probes"] == 9  # they meet over 32 of the copies
    assert whole.summary["estimated_misses"]["rate"] > 0.2

    monkeypatch.setattr(BUDGET, "max_bytes", 500_000)  # a block is a segment; a range, two batches
    add = Checkpoint.add

    def add_and_stop(checkpoint, stop, *rest):
        add(checkpoint, stop, *rest)
        if 250 < stop < 400:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "add", add_and_stop)
    with pytest.raises(KeyboardInterrupt):
        gpuiris.dedup("g", "stopped", **BRIEF)
    monkeypatch.setattr(Checkpoint, "add", add)
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, processes=False, memory_limit=0, **options) as local:
        resumed = gpuiris.dedup("g", "stopped", resume=True, scheduler=local.scheduler_address)
    assert tables("stopped") == tables("whole")
    assert resumed.summary["workload"]["pairs"] == 600 * 599 // 2


def test_every_backend_finds_the_same(here):
    templates = deepcopy(eyes(260, captures=2, hard=True, rows=20, columns=128))
    templates.masks[7::50, :, 2:] = 0
    setup = setup_on(Sieve, here / "g", templates, 0.33, 4, **BRIEF["options"])
    probes = eyes(260, captures=2, hard=True, rows=20, columns=128, visit=1)[:60]
    found = [
        (as_dict(find_pairs(each)), as_dict(find_hits(each, probes)))
        for each in (replace(setup, backend=b) for b in (CPU, choose("numpy")[0], emulated()))
    ]
    assert found[0] == found[1] == found[2] and min(map(len, found[0])) > 40


def test_a_range_with_too_many_matches_is_halved(enrolled, monkeypatch):
    expected = list(gpuiris.dedup("g", **BRIEF).pairs)
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 700)
    assert list(gpuiris.dedup("g", **BRIEF).pairs) == expected


def test_nightly_runs_identification_and_erasure(enrolled):
    settings = BRIEF | {"options": {"size": 64}}
    gpuiris.dedup("g", "monday", **settings)
    later = part(people(600, captures=2, hard=True, rows=20, columns=128, visit=1), slice(120))
    later["ids"] = np.char.add("later-", later["ids"])
    hits = [
        pair_set(gpuiris.identify("g", later, **each).hits)
        for each in (settings, {"threshold": 0.33, "max_shift": 4})
    ]
    assert len(hits[0]) >= 0.98 * len(hits[1]) > 100
    gpuiris.enroll("g", later)
    nightly = gpuiris.dedup("g", "tuesday", since="monday")
    assert nightly.summary["method_settings"]["rounds"]
    assert len(nightly.pairs) >= 0.99 * len(gpuiris.dedup("g", threshold=0.33, max_shift=4).pairs)

    gallery = gpuiris.Gallery("g")
    index = Setup.make(gallery, gpuiris.Settings(**settings)).for_search(Workload(1, 1)).method
    spectrum = (
        index.indexes(gallery)[-1].index(gallery.segment(1), CPU).read("spectra")[4].tobytes()
    )

    def is_stored():
        return any(spectrum in path.read_bytes() for path in Path("g/index").iterdir())

    assert is_stored()
    gpuiris.remove("g", ids=[enrolled["ids"][260]])
    gpuiris.dedup("g", **settings)
    assert not is_stored()
