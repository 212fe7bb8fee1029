"""One pass of `admit`: read the batch, search, decide, enrol, and write the results."""

import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import OutputError
from gpuiris.core.files import make_folder
from gpuiris.core.progress import log
from gpuiris.core.provenance import Provenance
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.gallery.journal import Entry
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.admission.applicants import Applicants
from gpuiris.linkage.admission.deciding import Decider
from gpuiris.linkage.admission.matching import find_matches
from gpuiris.linkage.admission.results import AdmissionResults
from gpuiris.linkage.decisions import DECISIONS
from gpuiris.linkage.probe_matches import faults_of
from gpuiris.linkage.run_folder import ADMIT_TABLES, RunFolder
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.probes import Probes
from gpuiris.search.settings import Settings
from gpuiris.search.setup import Setup, local_backend
from gpuiris.search.threshold import Threshold, calibrate


@dataclass(frozen=True, repr=False)
class Admission:
    """The tables have the columns of the CSV files of the same names."""

    decisions: Table
    duplicates: Table
    doubtful: Table
    status: Table
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Admission({self.summary['counts']})"


@dataclass(frozen=True)
class _Batch:
    """`earlier` holds the journal's entries on this same batch, if it has been admitted before.

    A record with no id is named by its index, counted from `first_number`.
    """

    probes: Probes
    intake: Intake
    first_number: int
    earlier: list[Entry]

    @property
    def first_pass(self) -> dict[str, Any] | None:
        return self.earlier[0].admission if self.earlier else None


@dataclass(frozen=True, kw_only=True)
class Admitting:
    gallery: Path
    inputs: Sequence[Input]
    reading: InputOptions
    settings: Settings
    provenance: Provenance
    output: RunFolder | None
    dry_run: bool
    overwrite: bool

    def execute(self) -> Admission:
        started = time.perf_counter()
        # The lock is held through the search, so that two batches cannot both enrol one person.
        with nullcontext(None) if self.dry_run else writing(self.gallery) as writer:
            gallery = Gallery(self.gallery).pinned()
            batch = self._read(gallery)
            with self._workspace(batch.probes.digest) as scratch:
                results, summary = self._decide(gallery, batch, writer, scratch)
                summary["seconds"] = time.perf_counter() - started
                if self.output:
                    results.write(self.output, summary)
        tables = (results.decisions, results.duplicates, results.doubtful, results.status)
        return Admission(*tables, summary)

    def _read(self, gallery: Gallery) -> _Batch:
        """A batch that has been admitted before is read as it was then."""
        entries = gallery.journal().entries
        passes = [(entry, entry.admission) for entry in entries if entry.admission]
        first_number = max([gallery.end, *(known["next_number"] for _, known in passes)])
        intake = Intake(self.inputs, gallery, self.reading)
        probes = Probes.read(intake, first_number)
        earlier = [(entry, known) for entry, known in passes if known["digest"] == probes.digest]
        if earlier:
            known = earlier[0][1]
            first_number = known["first_number"]
            intake = Intake(self.inputs, gallery.as_of(tuple(known["stamp"])), self.reading)
            probes = Probes.read(intake, first_number)
        return _Batch(probes, intake, first_number, [entry for entry, _ in earlier])

    @contextmanager
    def _workspace(self, digest: str) -> Iterator[Path]:
        """Claim the output, which the same batch may always use again. Yields a scratch folder."""
        output = self.output
        if output is None:
            with tempfile.TemporaryDirectory(prefix="gpuiris-") as folder:
                yield Path(folder)
            return
        with output.claimed(ADMIT_TABLES, may_replace=True):
            held = Checkpoint.load(output.state)
            if held and held.record.get("admission") != digest and not self.overwrite:
                raise OutputError(
                    f"{output.path} holds the results of other input. Choose another folder, or "
                    "pass --overwrite."
                )
            output.withdraw_results()
            shutil.rmtree(output.scratch, ignore_errors=True)
            Checkpoint.clear(output.state)
            Checkpoint(output.state, {"admission": digest}).save()
            make_folder(output.scratch)
            try:
                yield output.scratch
            finally:
                shutil.rmtree(output.scratch)

    def _setup(self, gallery: Gallery, batch: _Batch, applicants: Applicants) -> Setup:
        """Each way of presenting an eye is another chance of a false match, with anyone."""
        settings, first_pass = self.settings, batch.first_pass
        if first_pass and not settings.given & {"threshold", "fpir", "max_shift", "score"}:
            threshold = Threshold.restore(first_pass["threshold"])
            return Setup.make(gallery, settings.inheriting(first_pass["scoring"]), None, threshold)
        basis = gallery.as_of(tuple(first_pass["stamp"])) if first_pass else gallery
        backend, _ = local_backend(settings)
        calibration = calibrate(basis, backend, settings.scoring(gallery.geometry))
        chances = len(applicants.ways) * (len(basis) + len(applicants))
        threshold = Threshold.derive(calibration, chances, settings, str(gallery.path))
        return Setup.make(gallery, settings, None, threshold)

    def _decide(
        self, gallery: Gallery, batch: _Batch, writer: Writer | None, scratch: Path
    ) -> tuple[AdmissionResults, dict[str, Any]]:
        intake, first_pass = batch.intake, batch.first_pass
        first_time = gallery.as_of(tuple(first_pass["stamp"])) if first_pass else None
        applicants = Applicants.of(batch.probes, gallery, intake.encoder)
        log.info(f"Searching each eye {'; '.join(applicants.ways)}.")
        setup = self._setup(gallery, batch, applicants)
        ranges = [np.arange(*entry.enrolled) for entry in batch.earlier]
        admitted = np.concatenate([np.empty(0, np.int64), *ranges])
        matches = find_matches(
            setup,
            applicants,
            first_time,
            admitted,
            self.provenance,
            scratch,
            intake.sign_is_unknown,
        )
        faults = faults_of(intake, batch.probes.labels)
        outcome = Decider(applicants, matches, faults, admitted, scratch).outcome()

        decided = Counter(outcome.results.decisions.decision.tolist())
        counts = {name: decided[name] for name in ("new", *DECISIONS)}
        counts["enrolled"] = len(outcome.to_enrol) if writer else 0
        if writer:
            writer.append(applicants.records[outcome.to_enrol], "the batch")
            if outcome.open_marks:
                writer.set_marks(gallery.marks() + outcome.open_marks)
            deciding = setup.settings.deciding()
            admission = first_pass or {
                "digest": batch.probes.digest,
                "stamp": gallery.stamp,
                "threshold": asdict(matches.setup.threshold),
                "scoring": {name: deciding[name] for name in ("max_shift", "score")},
                "first_number": batch.first_number,
                "next_number": batch.first_number + len(applicants),
            }
            writer.commit("admit", self.provenance, counts, intake.encoder, admission)
        sizes = {
            "templates": len(gallery),
            "applicants": len(outcome.results.decisions),
            "records": len(applicants),
            "unmasked": intake.unmasked,
        }
        return outcome.results, matches.summary | {
            "searched": list(applicants.ways),
            "dry_run": self.dry_run,
            "counts": sizes | counts,
            "ignored": intake.ignored,
        }
