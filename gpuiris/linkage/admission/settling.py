"""Enrols the applicants whom nothing holds, and enters the decisions in the register."""

from collections.abc import Callable

import numpy as np

from gpuiris.core.templates import Array
from gpuiris.gallery.marks import DIFFERENT, SAME
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import Rulings, State
from gpuiris.linkage.admission.casefile import MATCHED_ERASED, Casefile
from gpuiris.linkage.decisions import DECISIONS
from gpuiris.linkage.marks.people import with_evidence
from gpuiris.search.calibration import NOT_FITTED
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup
from gpuiris.search.threshold import Threshold

FEW_MATCHES = 1000  # NumPy judges so many in less time than it takes to load Numba


def judging_setup(register: Register) -> Setup:
    """How the latest applicants' matches were scored. It is not for searching."""
    scoring, threshold = {}, Threshold(0.0, NOT_FITTED)  # while nobody has applied
    if register.search:
        scoring = {name: register.search["settings"][name] for name in ("max_shift", "score")}
        threshold = Threshold.restore(register.search["threshold"])
    backend = "numpy" if len(register.matches) <= FEW_MATCHES else "cpu"
    return Setup.make(register.gallery, Settings(backend=backend, **scoring), None, threshold, {})


def casefile_of(register: Register, setup: Setup, applications: Array) -> Casefile:
    return Casefile(register, setup, register.records_of(np.unique(applications))[0])


def settle(
    register: Register,
    setup: Setup,
    applications: Array,
    searched: Array,
    search: Callable[[Array], None],
) -> Casefile:
    """Settle these applications, and return the findings on them afterwards.

    One that has not just been `searched` is given to `search` before it is enrolled, since others
    have been enrolled meanwhile.
    """
    register.marks = with_evidence(register.marks, register)
    while True:
        casefile = casefile_of(register, setup, applications)
        clear = np.intersect1d(casefile.applications(casefile.clear()), applications)
        if not len(clear):
            break
        if len(unsearched := np.setdiff1d(clear, searched)):
            search(unsearched)
            searched = np.union1d(searched, unsearched)
        else:
            register.enrol(clear)
    _note_marks(casefile)
    _note_rulings(casefile, applications)
    return casefile


def _note_marks(casefile: Casefile) -> None:
    """An erasure takes the marks away. So note which matches they clear, and whom they close."""
    register, pairs = casefile.register, casefile.every_pair
    rows = np.flatnonzero((casefile.ends >= 0).all(axis=0))
    a, b = np.sort(casefile.subjects.of(casefile.ends[:, rows]), axis=0)
    register.matches.cleared[rows] = casefile.verdicts.column("mark", a, b) == DIFFERENT
    applications, state = casefile.applications(casefile.applicants), register.applications.state
    closed = np.isin(casefile.applicants, pairs.evidence.b[pairs.marks == SAME])
    bereft = casefile.standing(casefile.applicants).reason == MATCHED_ERASED
    closed |= bereft & (state[applications] == State.CLOSED)
    state[applications] = np.where(closed, State.CLOSED, State.OPEN)


def latest_rulings(register: Register, applications: Array) -> Array:
    """The row of each one's latest ruling, or -1."""
    latest = np.full(len(register.applications), -1)
    latest[register.rulings.application] = np.arange(len(register.rulings))
    return latest[applications]


def _note_rulings(casefile: Casefile, settled: Array) -> None:
    """Each decision that is new, but for the `new` of someone who has never been held."""
    register, earlier = casefile.register, casefile.register.rulings
    once_held = settled[latest_rulings(register, settled) >= 0]
    applications = np.union1d(casefile.applications(casefile.applicants), once_held)
    found = casefile.standing(casefile.subjects_of(applications))
    candidates = casefile.stored_numbers(found.candidate.clip(0))
    rulings = Rulings(
        applications,
        np.full(len(applications), register.gallery.manifest.generation + 1),
        np.array([*DECISIONS, "new"], "S")[found.decision],
        np.where(found.candidate >= 0, candidates, -1),
        found.score,
        found.reason,
    )
    rows = latest_rulings(register, applications)
    last, now = earlier[rows[rows >= 0]], rulings[rows >= 0]
    changed = rows < 0
    changed[rows >= 0] = (last.decision != now.decision) | (last.reason != now.reason)
    changed[rows >= 0] |= register.living(last.candidate) != now.candidate
    if changed.any():
        register.rulings = Rulings.join([earlier, rulings[changed]])
