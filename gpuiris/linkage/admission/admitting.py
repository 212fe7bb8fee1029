"""One pass of `admit`: read the batch, search, decide, enrol, and write the results."""

import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.progress import log
from gpuiris.core.provenance import Provenance
from gpuiris.core.records import as_text
from gpuiris.core.templates import Array
from gpuiris.formats.inputs import Input
from gpuiris.formats.intake import InputOptions, Intake
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.gallery.register import Register
from gpuiris.gallery.writer import Writer, writing
from gpuiris.linkage.admission.applicants import (
    ERASED,
    FRESH,
    Applicants,
)
from gpuiris.linkage.admission.casefile import Casefile
from gpuiris.linkage.admission.matching import ApplicantSearch
from gpuiris.linkage.admission.results import StoredLabels, write_admission
from gpuiris.linkage.admission.settling import settle
from gpuiris.linkage.admission.superseding import supersede_namesakes, supersede_relabelled
from gpuiris.linkage.decisions import DECISIONS
from gpuiris.linkage.evidence.probes import faults_of, status_table, unsearched_flags
from gpuiris.linkage.evidence.status import OUTCOMES, Seen, statuses
from gpuiris.linkage.results.folder import RunFolder
from gpuiris.linkage.rule import require_sides
from gpuiris.search.presentations import Presenter
from gpuiris.search.probes import Probes
from gpuiris.search.quality import Quality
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
class _ReadBatch:
    """A batch as it was read. `numbering` is the journal's note of it. A record in memory that has
    no id is named by its index, counted from the note's `first_number`."""

    probes: Probes
    intake: Intake
    numbering: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Admitting:
    gallery: Path | Gallery
    inputs: Sequence[Input]
    reading: InputOptions
    settings: Settings
    provenance: Provenance
    output: RunFolder | None
    dry_run: bool
    overwrite: bool
    allow_erased: bool
    eyes: str

    def execute(self) -> Admission:
        started = time.perf_counter()
        with ExitStack() as stack:
            # The lock is held through the search, so that two batches cannot both enrol one person.
            writer = None if self.dry_run else stack.enter_context(writing(self.gallery))
            register = writer.register if writer else Register.latest(self.gallery)
            batch = self._read(register)
            if self.output:
                claim = self.output.claimed_for_admission(
                    register.gallery, batch.probes.digest, self.overwrite
                )
                record = stack.enter_context(claim)
            elif not writer:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuiris-")))
            scratch = writer.scratch if writer else self.output.scratch if self.output else folder
            night = _Night(self, register, batch, scratch)
            casefile = night.decide()
            tables = night.tables(casefile)
            summary = night.commit(writer, tables["decisions"])
            summary["seconds"] = time.perf_counter() - started
            if self.output:
                applications = night.applications
                first_records = casefile.stored_numbers(casefile.subjects_of(applications))
                numbers = first_records[night.applicants.applicant]
                given = StoredLabels.of(register, numbers, night.applicants.records.labels)
                write_admission(
                    self.output, casefile, applications, tables, summary, record, [given]
                )
        return Admission(**tables, summary=summary)

    def _read(self, register: Register) -> _ReadBatch:
        """A batch that has been admitted before is numbered as it was then."""
        notes = [entry.admission for entry in register.journal.entries if entry.admission]

        def read(first_number: int) -> _ReadBatch:
            intake = Intake(self.inputs, register.gallery, self.reading)
            probes = Probes.read(intake, first_number, distinct_ids=False)
            numbers = {"first_number": first_number, "next_number": first_number + len(probes)}
            return _ReadBatch(probes, intake, {"digest": probes.digest} | numbers)

        batch = read(max([register.gallery.end, *(note["next_number"] for note in notes)]))
        earlier = next((note for note in notes if note["digest"] == batch.probes.digest), None)
        if earlier is None:
            return batch
        numbered = np.arange(batch.numbering["first_number"], batch.numbering["next_number"])
        if (batch.probes.labels.ids == numbered.astype("S")).any():
            batch = read(earlier["first_number"])
        return _ReadBatch(batch.probes, batch.intake, earlier)


class _Night:
    """The `applicants` of one batch, each with the number of one of the `applications`."""

    def __init__(
        self, asked: Admitting, register: Register, batch: _ReadBatch, scratch: Path
    ) -> None:
        self._asked, self._register, self._batch = asked, register, batch
        everyone = Applicants.of(batch.probes)
        found = everyone.applications(register, asked.allow_erased)
        self.applicants, self.applications = everyone.only(found != ERASED), found[found != ERASED]
        self._erased = int(np.count_nonzero(found == ERASED))

        gallery, settings = register.gallery, asked.settings
        if asked.eyes == "both":
            require_sides(gallery)
            if not everyone.records.labels.eyes.all():
                raise InputError("--eyes both needs every applicant's records with their `eyes`.")
        fresh_records = np.count_nonzero(self.applications[self.applicants.applicant] == FRESH)
        self._compared = gallery.population
        if fresh_records:
            compared = len(gallery) + len(register.held) + int(fresh_records)
            self._compared = max(self._compared, compared)
        backend, _ = local_backend(settings)
        calibration = calibrate(gallery, backend, settings.scoring(gallery.geometry))
        threshold = Threshold.derive(calibration, self._compared, settings, str(gallery.path))
        setup = Setup.make(gallery, settings, None, threshold)
        self._presenter = Presenter.for_gallery(gallery, batch.intake.encoder)
        self._search = ApplicantSearch(
            register, setup, self._presenter, asked.eyes, asked.provenance, scratch
        )

        records = self.applicants.records
        faults = faults_of(batch.intake, records.labels)
        quality = Quality.of(records.templates, gallery, setup.goal)
        flags = unsearched_flags(setup, records.templates, quality)
        self._faults = np.where(faults != b"", faults, statuses(flags)[1])
        self._summary: dict[str, Any] = {}
        self._superseded = np.zeros(len(self.applications), bool)

    def _open_applications(self) -> Array:
        """Enter those who are not repeats in the register, and return their numbers."""
        register, applicants, fresh = self._register, self.applicants, self.applications == FRESH
        rows = np.argsort(applicants.applicant, kind="stable")
        rows = rows[fresh[applicants.applicant[rows]]]
        applicant = (fresh.cumsum() - 1)[applicants.applicant[rows]]
        now = int(datetime.fromisoformat(self._asked.provenance.time).timestamp())
        added = register.add(applicants.records[rows], applicant, applicants.digests[fresh], now)
        register.set_faults(register.captures_of(added), self._faults[rows])
        self.applications[fresh] = added
        return added

    def decide(self) -> Casefile:
        register, search = self._register, self._search
        log.info(f"Searching each eye {'; '.join(self._presenter.ways)}.")
        if self._asked.allow_erased:
            register.forget_matches_with_erased(self.applications)
        fresh = self._open_applications()
        supersede_namesakes(register, search.setup, fresh, "stamp" in self._batch.numbering)
        hits, set_aside, self._summary = search.search(fresh, self._batch.intake.sign_is_unknown)
        register.set_faults(set_aside, np.full(len(set_aside), OUTCOMES[Seen.SET_ASIDE][1]))
        supersede_relabelled(register, search.setup, fresh, hits)
        search.store(hits)
        register.drop_unusable_bits()
        register.close_gaps()
        setup = search.setup
        if len(fresh) or (len(self.applications) and not register.search):
            settings, threshold = setup.settings.deciding(), asdict(setup.threshold)
            register.note_search(
                fresh, settings, self._asked.eyes, threshold, self._presenter.mirror
            )
        self.applications = register.standing(self.applications)
        self._superseded = (
            register.applications.digest[self.applications] != self.applicants.digests
        )
        return settle(register, setup, np.unique(self.applications), fresh, search.again)

    def _decisions(self, casefile: Casefile, subjects: Array) -> Table:
        """Under the names that the batch gives."""
        _, firsts = np.unique(self.applicants.applicant, return_index=True)
        names, table = self.applicants.records.labels.names[firsts], casefile.decisions_of(subjects)
        one_eye = self.applicants.one_eyed() & (table.decision == "new")
        table.reason[one_eye] = "only one eye was given"
        # A name that has been given up must not seem to have been enrolled.
        for row in np.flatnonzero(self._superseded & (table.subject != as_text(names))).tolist():
            standing = table.subject[row]
            if names[row].decode() not in self._register.journal.former_names({standing}):
                table.decision[row], table.candidate[row] = "duplicate", standing
                table.score[row], table.reason[row] = np.nan, "has applied again under that name"
        return Table(**{**table.columns, "subject": names})

    def tables(self, casefile: Casefile) -> dict[str, Table]:
        subjects = casefile.subjects_of(self.applications)
        pairs, label = casefile.every_pair, casefile.records.labels
        a, b = pairs.evidence.a, pairs.evidence.b
        pairs = pairs[np.isin(b, subjects) | (np.isin(a, subjects) & casefile.held[a])]
        return {
            "decisions": self._decisions(casefile, subjects),
            "duplicates": pairs.duplicates_table(casefile.scoring, label),
            "doubtful": pairs.doubtful_table(casefile.scoring, label),
            "status": self._status(casefile, subjects[self.applicants.applicant]),
        }

    def _status(self, casefile: Casefile, subjects: Array) -> Table:
        """`subjects` has that of each record as it was given."""
        labels, stored = self.applicants.records.labels, np.flatnonzero(casefile.seen)
        keys = zip(casefile.subjects.of(stored), casefile.records.labels(stored).ids, strict=True)
        number_of = dict(zip(keys, stored.tolist(), strict=True))
        numbers = np.array(
            [number_of.get(key, -1) for key in zip(subjects, labels.ids, strict=True)], int
        )
        seen = np.append(casefile.seen, 0)[numbers] & (Seen.OTHER_SUBJECT | Seen.DOUBTED).value
        faults = np.append(casefile.faults(np.arange(len(casefile.held))), b"")[numbers]
        return status_table(labels, seen, np.where(faults != b"", faults, self._faults))

    def commit(self, writer: Writer | None, decisions: Table) -> dict[str, Any]:
        """Returns the summary."""
        register, intake = self._register, self._batch.intake
        decided = Counter(decisions.decision.tolist())
        counts = {name: decided[name] for name in ("new", *DECISIONS)}
        counts["enrolled"] = len(register.enrolling) if writer else 0
        if writer:
            writer.compared = self._compared
            numbering = self._batch.numbering
            writer.commit("admit", self._asked.provenance, counts, intake.encoder, numbering)
        if self._erased:
            log.warning(
                f"{self._erased:,} applicants were left out, because these very captures have "
                "been erased. To admit them all the same, pass --allow-erased."
            )
        sizes = {
            "templates": len(register.gallery),
            "applicants": len(decisions),
            "records": len(self.applicants.records),
            "unmasked": intake.unmasked,
            "erased": self._erased,
        }
        return self._summary | {
            "searched": list(self._presenter.ways),
            "eyes": self._asked.eyes,
            "dry_run": self._asked.dry_run,
            "counts": sizes | counts,
            "ignored": intake.ignored,
        }
