"""What each command prints when it has finished."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from gpuiris import Deduplication, Enrolment, Identification
from gpuiris.gallery.repair import Repair


def input_notes(
    skipped: Iterable[tuple[str, str]], ignored: Iterable[tuple[str, str]], unmasked: int
) -> None:
    for name, cause in skipped:
        print(f"Skipped {name!r}: {cause}")
    for file, cause in ignored:
        print(f"Did not read {file!r}: {cause}")
    if unmasked:
        print(f"{unmasked:,} records have no mask, so all their bits count as valid.")


def search(summary: dict[str, Any]) -> None:
    work, misses = summary["workload"], summary["estimated_misses"]
    if work["fraction"] is not None:
        share = f", with {100 * work['fraction']:.3g}% of an exhaustive search's bit comparisons"
        share *= summary["method"] != "exhaustive"
        print(f"Searched {work['pairs']:,} pairs in {summary['search_seconds']:.3g} s{share}.")
    if (canaries := summary["canaries"])["planted"]:
        print(
            f"Canaries: missed {canaries['missed']:,} of {canaries['planted']:,} planted matches."
        )
    if method := misses.get("inherited_from"):
        print(f"The older pairs are from a run by {method}, and what it missed is still missing.")
    if misses["mates"]:
        low, high = misses["interval"]
        print(
            f"Estimated miss rate within {misses['band']} of the threshold: {misses['rate']:.2%} "
            f"(95% interval {low:.2%} to {high:.2%}), from {misses['mates']:,} planted mates."
        )
    elif summary["method"] != "exhaustive" or "inherited_from" in misses:
        exact = misses["rate"] == 0
        print(
            "Estimated miss rate:",
            "0, as every pair was scored." if exact else "unknown. Use --audit.",
        )
    if audit := summary.get("audit"):
        low, high = audit["interval"]
        recall = f"{audit['recall']:.2%}" if audit["matches"] else "unknown"
        print(
            f"Audit of {audit['probes']:,} probes: found {audit['found']:,} of "
            f"{audit['matches']:,} matches; recall {recall} (95% interval {low:.2%} to {high:.2%})."
        )
    if decoys := summary["decoys"]:
        predicted = decoys["predicted_matches"]
        beside = "" if predicted is None else f", against {predicted:.2g} predicted"
        print(
            f"Decoys: {decoys['matches']:,} false matches measured in {decoys['pairs']:,} pairs "
            f"at {decoys['threshold']}{beside}."
        )


def _statuses(counts: dict[str, int]) -> None:
    print(", ".join(f"{counts[name]:,} {name}" for name in ("match", "no_match", "inconclusive")))
    if counts["inconclusive"]:
        print("Inconclusive records do not count as new; the status table says why.")


def enrolment(result: Enrolment) -> None:
    input_notes(result.skipped, result.ignored, result.unmasked)
    replaced = f", {result.replaced:,} in place of older ones" if result.replaced else ""
    print(
        f"Enrolled {result.enrolled:,} templates{replaced}; the gallery holds {result.templates:,}."
    )


def removal(count: int) -> None:
    print(f"Removed {count:,} records.")


def repair(result: Repair) -> None:
    outcome = "Deleted damaged side files" if result.changed else "Nothing needed repair"
    outcome = "Rebuilt the manifest" if result.rebuilt else outcome
    lost = f" {result.lost:,} records are lost." if result.lost else ""
    print(f"{outcome}; the gallery holds {result.templates:,} templates.{lost}")
    for cause in result.causes:
        print(cause)
    for what, names in {
        "Lost; enrol it again": result.lost_ids,
        "Kept without its subject or eye; relabel it": result.unlabelled,
        "Lost; admit this applicant again": result.lost_applicants,
    }.items():
        for name in names:
            print(f"{what}: {name!r}")


def identification(result: Identification) -> None:
    summary, counts = result.summary, result.summary["counts"]
    input_notes(summary["skipped"], summary["ignored"], counts["unmasked"])
    search(summary)
    _statuses(counts)
    doubted = f"; {counts['doubted_hits']:,} are doubted" if counts["doubted_hits"] else ""
    print(f"Wrote {counts['hits']:,} hits for {counts['probes']:,} probes{doubted}.")


def deduplication(result: Deduplication) -> None:
    counts = result.summary["counts"]
    search(result.summary)
    _statuses(counts)
    print(
        f"{counts['pairs']:,} matching pairs of templates; {counts['duplicates']:,} pairs of "
        f"duplicate subjects ({counts['swapped']:,} with sides swapped) in {counts['clusters']:,} "
        f"clusters; {counts['doubtful']:,} doubtful pairs; {counts['conflicts']:,} conflicts."
    )
    if counts["set_aside"]:
        print(
            f"{counts['set_aside']:,} records share an artefact, and were set aside to recapture."
        )
    if result.summary["eyes"] == "both" and counts["one_eye_only"]:
        print(f"Left out {counts['one_eye_only']:,} pairs of subjects that match on one eye only.")


def comparison(pair: dict[str, Any]) -> None:
    if pair["score"] is None:
        print("The two masks do not overlap at any shift.")
        return
    print(
        f"Score {pair['score']:.6f}, distance {pair['distance']:.6f} over {pair['valid_bits']:,} "
        f"valid bits, at shift {pair['shift']}."
    )
    verdict = "A match" if pair["match"] else "No match"
    if pair["doubt"]:
        verdict = f"A doubtful match ({pair['doubt']})"
    known = pair["threshold"] is not None
    print(
        f"{verdict} at the threshold {pair['threshold']}."
        if known
        else "Pass --threshold for a verdict."
    )
    print("By shift:", "  ".join(f"{s}: {x:.3f}" for s, x in pair["by_shift"].items()))
    print("Where they agree (#), partly agree (+), differ (.) or are masked (blank):")
    for row in pair["picture"]:
        print("|" + row.translate(str.maketrans("0123456789-", "......++## ")) + "|")


def fields(values: dict[str, Any]) -> None:
    for name, value in values.items():
        print(f"{name}: {value}")


def as_json(values: Any) -> None:
    print(json.dumps(values, indent=1))


def table(rows: Iterable[dict[str, Any]]) -> None:
    """The first column wraps where the terminal is narrow. A pipe gets whole lines."""
    from rich.console import Console
    from rich.table import Column, Table

    listed = list(rows)
    first, *others = listed[0]
    columns = (Column(name, justify="right", no_wrap=True) for name in others)
    shown = Table(Column(first, overflow="fold"), *columns, box=None)
    for row in listed:
        shown.add_row(
            *(
                "" if x is None else f"{x:.3g}" if isinstance(x, float) else str(x)
                for x in row.values()
            )
        )
    Console(markup=False, width=None if sys.stdout.isatty() else 250).print(shown)
