"""The unit of work, in this process."""

import tracemalloc

import numpy as np
import pytest
from helpers import as_dict, people

import gpuiris
from gpuiris import methods
from gpuiris.core.errors import InputError
from gpuiris.search.runners import LocalRunner, find_pairs
from gpuiris.search.setup import Setup
from gpuiris.search.tasks import Outcome, ProbeRange, ranges_of_records, search_segments

pytestmark = pytest.mark.usefixtures("small_calibration")


@pytest.mark.parametrize("method", methods.METHODS)
def test_the_parts_of_a_batch_find_what_the_whole_does(method, here):
    gpuiris.enroll("g", people(900, hard=True, duplicates=0.4, rows=20, columns=256))
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(method, threshold=0.4))
    for batch in (ProbeRange(500, 900), ProbeRange(7, 407, setup.gallery.sample(400))):
        whole, parts = (
            Outcome.merge(
                [
                    search_segments(
                        setup.gallery, setup.backend, setup.goal, setup.method, share, range(1)
                    )
                    for share in batches
                ],
                batch,
                setup.goal,
            )
            for batches in ([batch], batch.parts(130))
        )
        assert len(whole.hits) > 20 and as_dict(parts.hits) == as_dict(whole.hits)
        assert parts.work == whole.work


@pytest.mark.parametrize("method", ["exhaustive", "cascade", "bloom"])
def test_records_that_are_set_aside_do_not_search_but_are_found(method, here, small_segments):
    gpuiris.enroll("g", people(400, captures=4))
    setup = Setup.make(gpuiris.Gallery("g"), gpuiris.Settings(method, threshold=0.3))
    aside, everything = np.arange(1, 400, 4), find_pairs(setup)
    outcomes = LocalRunner("").run(
        setup, ranges_of_records(setup.gallery, 0, aside), lambda _: None
    )
    found = {pair for _, outcome in outcomes for pair in as_dict(outcome.hits)}
    assert found == set(as_dict(everything[~np.isin(everything.gallery, aside)]))
    assert any(earlier in aside for earlier, _ in found)


def test_too_many_matches_are_refused_before_they_are_all_in_memory(here, monkeypatch):
    codes = np.random.default_rng(0).integers(0, 2, (1, 4, 128)).repeat(3000, axis=0)
    gpuiris.enroll("g", codes, allow_mismatch=True)
    options = {"threshold": 0.3, "max_shift": 1, "allow_mismatch": True}
    gpuiris.identify("g", codes[:20], **options)  # so that compilation is not counted
    monkeypatch.setattr("gpuiris.core.limits.MAX_BATCH_HITS", 100_000)
    tracemalloc.start()
    with pytest.raises(InputError, match="over 100,000 matches"):
        gpuiris.identify("g", codes[:2000], **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # the six million hits take 168 MB
