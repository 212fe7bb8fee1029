"""`cases`: every application that is still open, of whatever night."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuiris.api.verbs import verb
from gpuiris.core.files import PathLike
from gpuiris.core.provenance import Provenance
from gpuiris.core.version import VERSION
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.gallery.register import Register
from gpuiris.gallery.register_tables import State
from gpuiris.linkage.admission.results import applied, write_admission
from gpuiris.linkage.admission.settling import casefile_of, judging_setup
from gpuiris.linkage.decisions import DECISIONS
from gpuiris.linkage.results.folder import CASES, RunFolder


@dataclass(frozen=True, repr=False)
class Cases:
    """`cases` has the columns of `cases.csv`."""

    cases: Table
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Cases({self.summary['counts']})"


@verb
def cases(
    gallery: PathLike | Gallery, output: PathLike | None = None, *, overwrite: bool = False
) -> Cases:
    """The standing decision on each open application, oldest first.

    With `output`, that folder gets `cases.csv` and the review pages, in place of any earlier ones.
    """
    register, provenance = Register.latest(gallery), Provenance.of([])
    applications, setup = register.in_state(State.OPEN), judging_setup(register)
    casefile = casefile_of(register, setup, applications)
    decisions = casefile.decisions_of(casefile.subjects_of(applications))
    table = Table(**decisions.columns, applied=applied(casefile, applications))
    decided = Counter(table.decision.tolist())
    summary = {
        "version": VERSION,
        "gallery": str(register.gallery.path),
        "time": provenance.time,
        "user": provenance.user,
        "settings": register.search["settings"] if register.search else setup.settings.deciding(),
        "threshold": setup.threshold.value,
        "counts": {"templates": len(register.gallery), "applicants": len(table)}
        | {name: decided[name] for name in DECISIONS},
    }
    if output is not None:
        folder = RunFolder(Path(output))
        with folder.claimed_for_admission(register.gallery, CASES, overwrite) as record:
            write_admission(folder, casefile, applications, {"cases": table}, summary, record)
    return Cases(table, summary)
