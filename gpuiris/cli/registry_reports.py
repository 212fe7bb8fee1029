"""What the commands of a registry's daily work print."""

from collections.abc import Callable
from typing import Any

import gpuiris
from gpuiris.cli import reports

LISTED = 20  # the most pairs or rows that are named


def _listed(title: str, items: list[str]) -> None:
    for item in items[:LISTED]:
        print(f"{title} {item}")
    if len(items) > LISTED:
        print(f"... and {len(items) - LISTED:,} more.")


def admission(result: gpuiris.Admission) -> None:
    summary, counts = result.summary, result.summary["counts"]
    reports.input_notes([], summary["ignored"], counts["unmasked"])
    reports.search(summary)
    if len(summary["searched"]) < 4:
        print("Mirrored eyes were not searched, because this encoder's mirror is not known.")
    decided = (f"{counts[name]:,} {name}" for name in ("new", "duplicate", "review", "recapture"))
    print(f"{counts['applicants']:,} applicants: {', '.join(decided)}.")
    dry_run = " This was a dry run." if summary["dry_run"] else ""
    print(f"Enrolled {counts['enrolled']:,} templates.{dry_run}")


def cases(result: gpuiris.Cases) -> None:
    counts = result.summary["counts"]
    decided = (f"{counts[name]:,} {name}" for name in ("duplicate", "review", "recapture"))
    print(f"{counts['applicants']:,} open applications: {', '.join(decided)}.")


def decided(result: gpuiris.Decided) -> None:
    _listed("Skipped", result.skipped)
    known = f"; {result.known:,} were stored already" if result.known else ""
    print(f"Took {result.taken:,} marks{known}.")
    _listed("Disputed, and still open:", [f"{a!r} and {b!r}" for a, b in result.disputed])
    _listed(
        "Marked different, but joined through others:",
        [f"{a!r} and {b!r}" for a, b in result.contradicted],
    )
    _listed("Cleared and enrolled:", [repr(name) for name in result.enrolled])
    if result.open:
        print(f"{result.open:,} applications are still open; `gpuiris cases` lists them.")


def verification(result: gpuiris.Verification) -> None:
    verdict = {"match": "A match", "no_match": "No match", "inconclusive": "Inconclusive"}
    reason = f": {result.reason}" if result.reason else ""
    print(f"{verdict[result.status]} at the threshold {result.threshold}{reason}.")
    _listed(
        " ",
        [
            f"{pair['probe_id']!r} against {pair['gallery_id']!r}: {pair['score']:.4f}"
            for pair in result.pairs
        ],
    )


def relabelled(count: int) -> None:
    print(f"Relabelled {count:,} records.")


def _change(entry: dict[str, Any]) -> str:
    return f"{entry['time']}  {entry['user']}  {entry['command']}"


def journal(entries: list[dict[str, Any]]) -> None:
    if not entries:
        print("The journal starts with the next change to this gallery.")
    for entry in entries:
        counts = ", ".join(f"{name} {count:,}" for name, count in entry["counts"].items())
        inputs = f"; from {', '.join(map(repr, entry['inputs']))}" if entry["inputs"] else ""
        print(f"{entry['generation']}  {_change(entry)}: {counts}{inputs}")


def _pair(row: dict[str, Any]) -> str:
    text = f"{row['subject_a']!r} and {row['subject_b']!r}: {row['id_a']!r} and {row['id_b']!r}"
    if row["score"] is not None:
        text += f" score {row['score']:.4f} at shift {row['shift']} over {row['valid_bits']:,} bits"
    if row["other_score"] is not None:
        text += f"; the other eyes score {row['other_score']:.4f}"
    if row.get("doubt"):
        text += f"; doubted: {row['doubt']}"
    if row.get("mark"):
        text += f"; marked {row['mark']}" + (f" by {row['reviewer']!r}" if row["reviewer"] else "")
    return text


def _decision(row: dict[str, Any]) -> str:
    score = "" if row["score"] is None else f", score {row['score']:.6f}"
    candidate = f" ({row['candidate']!r}{score})" if row["candidate"] else ""
    reason = f": {row['reason']}" if row["reason"] else ""
    return f"{row['decision']}{candidate}{reason}"


def _application(each: dict[str, Any]) -> str:
    text = f"{each['application']}, of {each['subject']!r} at {each['applied']}, is {each['state']}"
    if each["state"] != "superseded":
        text += f"; {_decision(each)}"
    earlier = (f"\n    {_change(ruling)}: {_decision(ruling)}" for ruling in each["history"])
    return text + "".join(earlier)


def _run(run: dict[str, Any]) -> None:
    made = f", made {run['time']} by {run['user']}" if run.get("time") else ""
    settings = run["settings"]
    source = f" ({run['threshold_source']})" if "threshold_source" in run else ""
    print(f"Run {run['path']}{made}, with gpuiris {run['version']}:")
    print(
        f"  Method {settings['method']}, {settings['score']} score, shifts of up to "
        f"{settings['max_shift']}, threshold {run['threshold']}{source}."
    )
    if "eyes" in run:
        sides = ", on the same side only" if run.get("same_side") else ""
        print(f"  Rule on eyes: {run['eyes']}{sides}.")
    if decision := run["decision"]:
        print(f"  Decision: {_decision(decision)}.")
    if run["cluster"]:
        print(f"  In cluster {run['cluster']}.")
    _listed("  Duplicate:", [_pair(row) for row in run["duplicates"]])
    _listed("  Doubtful:", [_pair(row) for row in run["doubtful"]])
    _listed("  Conflict:", [f"{row['id']!r}, group {row['group']}" for row in run["conflicts"]])
    unsure = [row for row in run["status"] if row["status"] == "inconclusive"]
    _listed("  Inconclusive:", [f"{row['id']!r}: {row['reason']}" for row in unsure])


def subject(shown: dict[str, Any]) -> None:
    print(f"Subject {shown['subject']!r} has {len(shown['records']):,} records.")
    for record in shown["records"]:
        eye = record["eye"] or "unknown"
        print(f"  {record['id']!r}: eye {eye}, {record['valid_bits']:,} valid bits")
    if shown["held"]:
        print(f"Held under this name: {', '.join(repr(each['id']) for each in shown['held'])}.")
    _listed("Application", [_application(each) for each in shown["applications"]])
    _listed("Matched by application", [_application(each) for each in shown["attempts"]])
    if shown["history"]:
        print("History:")
    for entry in shown["history"]:
        print(f"  {_change(entry)}: {'; '.join(entry['events'])}")
    if shown["marks"]:
        print("Marks:")
    for mark in shown["marks"]:
        reviewer = f" by {mark['reviewer']!r}" if mark["reviewer"] else ""
        note = f": {mark['note']!r}" if mark["note"] else ""
        print(f"  {mark['time']}  {mark['mark']}, with {mark['other']!r}{reviewer}{note}")
    if shown["run"]:
        _run(shown["run"])


# What each step of a job prints.
BY_COMMAND: dict[str, Callable[[Any], None]] = {
    "admit": admission,
    "cases": cases,
    "decide": decided,
    "dedup": reports.deduplication,
    "enroll": reports.enrolment,
    "export": lambda count: print(f"Wrote {count:,} templates."),
    "identify": reports.identification,
    "index": reports.fields,
    "info": reports.fields,
    "log": journal,
    "recluster": reports.deduplication,
    "relabel": relabelled,
    "remove": reports.removal,
    "repair": reports.repair,
    "show": subject,
    "verify": verification,
}
