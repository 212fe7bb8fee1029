"""A registry's life at random: no record is lost, and no table is wrong without a refusal."""

import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
from helpers import killed, part, people

import gpuiris
from gpuiris.core.errors import GalleryError
from gpuiris.search.checkpoint import Checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.usefixtures("small_calibration"),
]

POOL = people(400, captures=2, duplicates=0.5, rows=8)
# Shuffled within stretches, so that a subject's captures and its duplicate come at different times.
POOL = part(POOL, np.argsort(np.arange(400) + np.random.default_rng(0).normal(0, 15, 400)))
ROW_OF = {name: row for row, name in enumerate(POOL["ids"])}
SEARCH = {"threshold": 0.3, "backend": "cpu"}


def rows_of_table(table):
    return [repr(row) for row in table]


class Registry:
    """`ids` is what the gallery must hold. `marks` is what the latest run has been told."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.outcomes = folder, random.Random(seed), set()
        self.gallery, self.backup = self.folder / "g", self.folder / "backup"
        gpuiris.enroll(self.gallery, part(POOL, slice(40)))
        self.ids, self.offered = set(POOL["ids"][:40]), 40
        self.runs, self.marks = 0, {}
        gpuiris.dedup(self.gallery, self.run, **SEARCH)
        self.back_up()

    @property
    def run(self):
        return self.folder / f"run-{self.runs}"

    def stored_ids(self):
        return {name.decode() for name in gpuiris.Gallery(self.gallery).labels().ids if name}

    def perhaps_killed(self, action, moments):
        """Half the time, start `action` and kill it at one of its first `moments`."""
        if self.random.random() < 0.5:
            action()
        elif killed(action, self.random.randrange(moments)):
            self.outcomes.add("killed")

    def change(self, action, after):
        self.perhaps_killed(action, 70)
        assert self.stored_ids() in (self.ids, after)
        self.ids = self.stored_ids()

    def enrol(self):
        count = self.random.randint(1, 12)
        batch = part(POOL, slice(self.offered, self.offered + count))
        self.offered += count
        self.change(lambda: gpuiris.enroll(self.gallery, batch), self.ids | set(batch["ids"]))

    def remove(self):
        gone = set(self.random.sample(sorted(self.ids), self.random.randint(1, 4)))
        self.change(lambda: gpuiris.remove(self.gallery, gone), self.ids - gone)

    def back_up(self):
        shutil.rmtree(self.backup, ignore_errors=True)
        shutil.copytree(self.gallery, self.backup)
        self.backed_up_ids = self.ids

    def restore_whole(self):
        shutil.rmtree(self.gallery)
        shutil.copytree(self.backup, self.gallery)
        self.ids = self.backed_up_ids

    def restore_in_part(self):
        kinds = ["manifest.json", "segment-*", "journal-*"]
        for pattern in self.random.sample(kinds, self.random.randint(1, 3)):
            for path in self.backup.glob(pattern):
                shutil.copy(path, self.gallery)
        with suppress(gpuiris.GpuirisError):
            gpuiris.remove(self.gallery, "nobody")  # a writer, which must delete nothing
        killed(lambda: gpuiris.repair(self.gallery), self.random.randrange(70))
        gpuiris.repair(self.gallery)
        if gpuiris.log(self.gallery)[-1]["command"] == "repair":
            self.outcomes.add("repaired")

    def next_run(self, make):
        """`make(earlier, output)` builds on the latest run. If refused, a full run is made."""
        earlier, self.runs = self.run, self.runs + 1
        try:
            return make(earlier, self.run)
        except GalleryError as error:
            assert "older than the run" in str(error)  # noqa: PT017
            self.outcomes.add("refused")
            self.marks = {}
            shutil.rmtree(self.run, ignore_errors=True)
            return gpuiris.dedup(self.gallery, self.run, **SEARCH)

    def sheet(self, marks):
        path = self.folder / "marks.csv"
        lines = (f"{a},{b},{mark}\n" for (a, b), mark in marks.items())
        path.write_text("subject_a,subject_b,mark\n" + "".join(lines))
        return path

    def subjects(self):
        return {POOL["subjects"][ROW_OF[name]] for name in self.ids}

    def mark(self):
        mark = self.random.choice(["same", "different"])
        found = gpuiris.dedup(self.gallery, **SEARCH).duplicates
        pairs = [*zip(found.subject_a, found.subject_b, strict=True), sorted(self.subjects())[:2]]
        pair = tuple(sorted(self.random.choice(pairs)))
        self.marks[pair], sheet = mark, self.sheet({pair: mark})
        self.next_run(lambda run, output: gpuiris.recluster(self.gallery, run, output, marks=sheet))

    def nightly_run(self):
        def since(earlier, output):
            stamp = Checkpoint.load(earlier / "checkpoint").record["stamp"]
            if tuple(stamp) not in gpuiris.Gallery(self.gallery).manifest.history:
                return gpuiris.dedup(self.gallery, output, since=earlier)  # must be refused
            self.perhaps_killed(lambda: gpuiris.dedup(self.gallery, output, since=earlier), 100)
            return gpuiris.dedup(self.gallery, output, since=earlier, resume=True)

        nightly = self.next_run(since)
        gpuiris.dedup(self.gallery, self.folder / "fresh", overwrite=True, **SEARCH)
        subjects = self.subjects()
        marks = {pair: mark for pair, mark in self.marks.items() if subjects.issuperset(pair)}
        fresh = gpuiris.recluster(self.gallery, self.folder / "fresh", marks=self.sheet(marks))
        for name in ("pairs", "duplicates", "clusters", "conflicts", "status"):
            assert rows_of_table(getattr(nightly, name)) == rows_of_table(getattr(fresh, name))
        self.outcomes.add("compared with marks" if marks else "compared")

    def holds_exactly_its_records(self):
        assert self.stored_ids() == self.ids
        gallery = gpuiris.Gallery(self.gallery)
        numbers = np.flatnonzero(gallery.labels().ids != b"")
        rows = [ROW_OF[name.decode()] for name in gallery.ids(numbers)]
        assert (gallery.templates(numbers).unpack()[0] == POOL["codes"][rows]).all()


@pytest.mark.parametrize("seed", range(2))
def test_a_registrys_life(seed, here, monkeypatch):
    monkeypatch.setattr("gpuiris.gallery.manifest.MAX_SEGMENT_ROWS", 32)
    monkeypatch.setattr("gpuiris.search.checkpoint.SAVE_SECONDS", 0)
    registry = Registry(here, seed)
    steps = [registry.enrol, registry.remove, registry.nightly_run] * 2
    steps += [registry.back_up, registry.restore_whole, registry.restore_in_part, registry.mark]
    for _ in range(4):
        for step in registry.random.sample(steps, len(steps)):
            step()
            registry.holds_exactly_its_records()
    assert {"killed", "repaired", "compared with marks"} <= registry.outcomes
