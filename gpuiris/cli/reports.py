"""What each command prints when it has finished."""

import json
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

from gpuiris import Deduplication, Enrolment, Identification


def _skipped(skipped: Iterable[tuple[str, str]]) -> None:
    for name, cause in skipped:
        print(f"Skipped {name!r}: {cause}")


def _search(summary: dict[str, Any]) -> None:
    work, misses, counts = summary["workload"], summary["estimated_misses"], summary["counts"]
    if work["fraction"] is not None:
        share = f", with {100 * work['fraction']:.3g}% of an exhaustive search's bit comparisons"
        share *= summary["method"] != "exhaustive"
        print(f"Searched {work['pairs']:,} pairs in {summary['search_seconds']:.3g} s{share}.")
    if misses["mates"]:
        low, high = misses["interval"]
        print(
            f"Estimated miss rate within {misses['band']} of the threshold: {misses['rate']:.2%} "
            f"(95% interval {low:.2%} to {high:.2%}), from {misses['mates']:,} planted mates."
        )
    elif summary["method"] != "exhaustive":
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
    print(", ".join(f"{counts[name]:,} {name}" for name in ("match", "no_match", "inconclusive")))
    if counts["inconclusive"]:
        print("Inconclusive records are too masked to count as new; the status table lists them.")


def enrolment(result: Enrolment) -> None:
    _skipped(result.skipped)
    print(f"Enrolled {result.enrolled:,} templates; the gallery holds {result.templates:,}.")


def identification(result: Identification) -> None:
    _skipped(result.summary["skipped"])
    _search(result.summary)
    counts = result.summary["counts"]
    print(f"Wrote {counts['hits']:,} hits for {counts['probes']:,} probes.")


def deduplication(result: Deduplication) -> None:
    _search(result.summary)
    counts = result.summary["counts"]
    print(
        f"{counts['pairs']:,} matching pairs of templates; {counts['duplicates']:,} pairs of "
        f"duplicate subjects ({counts['swapped']:,} with sides swapped) in {counts['clusters']:,} "
        f"clusters; {counts['conflicts']:,} conflicts."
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


def as_json(values: dict[str, Any]) -> None:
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


def evaluation(results: dict[str, Any]) -> None:
    for error in results["label_errors"][:20]:
        eyes = (
            f"{subject!r} {eye}".strip()
            for subject, eye in zip(error["subjects"], error["eyes"], strict=True)
        )
        print(f"Probable label error: {' matches '.join(eyes)}, at {error['score']:.3f}")
    codes = results["verification"]["codes"]
    print(", ".join(f"{count:,} {name}" for name, count in results["split"].items()))
    print(f"Verification: EER {codes['eer']:.2%}, d' {codes['d_prime']:.2f}")

    def row(method: dict[str, Any]) -> dict[str, Any]:
        marks = {fpir: "" if enough else "*" for fpir, enough in method["fpir_supported"].items()}
        return {
            "method": method["label"],
            **{
                f"TP{100 * float(fpir):g}": f"{method['tpir'][fpir]:.2%}{marks[fpir]}"
                for fpir in ("0", "0.001")
            },
            "hit": f"{method['hit_rate']:.2%}",
            "penetration": method["penetration_rate"],
            "F": method["workload_fraction"],
            "probes/s": f"{method['probes_per_second']:,.0f}",
        }

    table(map(row, results["methods"]))
    print("TPx is the TPIR at an FPIR of x%. *: too few impostor probes to support that rate.")


def _size(count: float) -> str:
    power = min(5, int(math.log10(max(count, 1)) // 3))
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}B"


def _span(seconds: float) -> str:
    units = (("years", 31_557_600), ("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), ("ms", 0.001))
    return f"{seconds / size:,.1f} {name}"


def plan(made: dict[str, Any]) -> None:
    source = (
        f"a sample of {made['sample']:,}"
        if made["sample"]
        else "synthetic templates; pass --sample for yours"
    )
    print(f"{made['templates']:,} templates of {made['geometry']}, planned from {source}.")
    print(f"Backend: {made['backend']}\nThreshold: {made['threshold']}\n")
    table(
        {
            "method": method["method"],
            "disk": _size(method["disk_bytes"]),
            "memory": _size(method["memory_bytes"]),
            "pairs/s": f"{method['pairs_per_second']:,.0f}",
            "a probe": _span(method["seconds_per_probe"]),
            "dedup": _span(method["dedup_seconds"]),
        }
        for method in made["methods"]
    )
    print("Rates were measured on a small gallery; the times are calculated from them, and hold")
    print(f"while the index fits in memory. Recommended: --method {made['recommended']}\n")
    print("Bloom forests by the thesis's model. `index` builds the first.")
    names = {
        "H": "height",
        "W": "width",
        "leaves": "leaves",
        "epsilon": "epsilon",
        "theta": "theta",
    }
    names |= {"measured": "measured_theta", "Hellinger": "hellinger", "F": "fraction"}
    table(
        {short: forest[name] for short, name in names.items()}
        | {
            f"C {equation}": float(x)
            for equation, x in zip(
                ("5.1", "5.2", "5.3"), forest["comparisons"].values(), strict=True
            )
        }
        for forest in made["forests"]
    )


BY_COMMAND: dict[str, Callable[[Any], None]] = {
    "enroll": enrolment,
    "identify": identification,
    "dedup": deduplication,
    "recluster": deduplication,
    "index": fields,
    "info": fields,
}
