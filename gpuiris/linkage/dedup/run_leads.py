"""Two eyes together in a de-duplication.

The `leads` of a run's record is None if the run has not followed leads. Otherwise it has how many
times `stricter` the rule is, the gallery's `generation` whose subjects the leads were followed for,
and what the `decoys` of both eyes showed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuiris.core.errors import InputError
from gpuiris.core.progress import log
from gpuiris.core.records import as_labels
from gpuiris.core.scores import Hits
from gpuiris.core.templates import Array
from gpuiris.linkage.evidence.leads import Leads
from gpuiris.linkage.evidence.subjects import Subjects
from gpuiris.linkage.rule import Rule
from gpuiris.search.base_runner import Runner
from gpuiris.search.checkpoint import Checkpoint
from gpuiris.search.coverage import pairs_of, replace_pairs, touching
from gpuiris.search.decoys import too_many_matched
from gpuiris.search.presentations import Presenter
from gpuiris.search.setup import Setup
from gpuiris.search.together import keep_strictness, kept_strictness


def first_record(
    setup: Setup, rule: Rule, earlier: Mapping[str, Any] | None, searching: bool
) -> dict[str, Any] | None:
    """The `leads` of a run that starts now, perhaps on the run with the `earlier` record."""
    inherited = earlier and earlier.get("leads")
    if rule.eyes == "together" and earlier and not inherited:
        raise InputError(
            "The earlier run judged each eye alone, and did not keep the pairs that match only "
            "together. --eyes together needs a full run."
        )
    if not searching:
        return {name: inherited[name] for name in ("stricter", "generation")} if inherited else None
    if rule.eyes != "together":
        return None
    stricter = kept_strictness(setup.gallery, setup.goal.scoring)
    if inherited:
        return {
            "stricter": max(stricter, inherited["stricter"]),
            "generation": inherited["generation"],
        }
    return {"stricter": stricter, "generation": setup.gallery.manifest.generation}


def leads_of_run(setup: Setup, record: Mapping[str, Any]) -> Leads:
    subjects = Subjects.in_gallery(setup.gallery, Presenter(record.get("mirror")))
    return Leads.of(setup, subjects, record["leads"]["stricter"] if record.get("leads") else None)


def checked_leads(setup: Setup, runner: Runner, checkpoint: Checkpoint) -> Leads:
    """With a stricter rule, if too many decoys of both eyes match before the search begins."""
    leads, record = leads_of_run(setup, checkpoint.record), checkpoint.record
    if not leads.rule or "decoys" in record["leads"]:
        return leads
    new = record["since"] + np.flatnonzero(leads.subjects.other_eye[record["since"] :] >= 0)
    count, matched = leads.search_decoys(runner, np.setdiff1d(new, checkpoint.set_aside))
    predicted, stricter = (
        count * len(setup.gallery) * leads.rule.chance,
        record["leads"]["stricter"],
    )
    if too_many_matched(matched, predicted):
        stricter *= matched / predicted
        keep_strictness(setup.gallery, setup.goal.scoring, stricter)
        log.info(f"{matched:,} decoys matched with both eyes together, so that rule tightens.")
    decoys = {"count": count, "predicted_matches": predicted, "matches": matched}
    noted = record["leads"] | {"stricter": stricter, "decoys": decoys}
    checkpoint.set_record({**record, "leads": noted})
    return Leads.of(setup, leads.subjects, stricter)


def follow_changed_subjects(leads: Leads, runner: Runner, checkpoint: Checkpoint) -> None:
    """Leads are not stored. So the older records of a subject who has gained, lost or been given a
    record must search again, for a lead that the other eye may now bear out."""
    record, subjects, gallery = checkpoint.record, leads.subjects, leads.setup.gallery
    if not record.get("leads"):
        return
    since = record["since"]
    if leads.rule and since:
        entries = [
            e for e in gallery.journal().entries if e.generation > record["leads"]["generation"]
        ]
        relabelled = [number for entry in entries for number, _, _ in entry.relabelled]
        left = as_labels(subject for entry in entries for _, subject, _ in entry.relabelled)
        relabelled += gallery.find("subjects", left).tolist()
        heirs = [heir for entry in entries for heir in entry.heirs]
        changed = np.array([*relabelled, *heirs, *checkpoint.uncovered], np.int64)
        changed = np.append(
            changed[(changed >= 0) & (changed < since)], np.arange(since, gallery.end)
        )
        numbers = subjects.records_of(np.unique(subjects.of(changed)))
        numbers = numbers[(numbers < since) & (subjects.other_eye[numbers] >= 0)]
        if len(numbers := np.setdiff1d(numbers, checkpoint.set_aside)):

            def is_their_lead(hits: Hits) -> Array:
                theirs: Array = touching(hits, numbers) & ~leads.setup.goal.matches(hits)
                return theirs

            found = leads.kept(pairs_of(leads.searching, runner, numbers))
            replace_pairs(checkpoint, is_their_lead, found[is_their_lead(found)])
    noted = record["leads"] | {"generation": gallery.manifest.generation}
    checkpoint.set_record({**checkpoint.record, "leads": noted})


def described(leads: Leads, record: Mapping[str, Any], pairs: int) -> dict[str, Any] | None:
    """For the summary of a run that covers so many `pairs` of records."""
    if not leads.rule:
        return None
    return {
        "lead_threshold": leads.rule.lead,
        # Two subjects have four pairs of eyes, which can be paired in two ways.
        "expected_false_pairs": leads.rule.chance * pairs / 2,
        "decoys": record["leads"].get("decoys"),
    }
