"""What `evaluate` and `plan` print."""

import math
import sys
import textwrap
from importlib.util import find_spec
from shutil import get_terminal_size
from typing import Any

from gpuiris.cli.reports import table
from gpuiris.evaluation.finding import (
    break_even_text,
    build_text,
    index_size_text,
    lost_text,
    percent,
    times,
)

Results = dict[str, Any]

LISTED_LABEL_ERRORS = 10


def _paragraph(*sentences: str | None) -> None:
    """Wrapped for a terminal. A pipe gets whole lines."""
    text = " ".join(filter(None, sentences))
    width = min(100, get_terminal_size().columns)
    print(textwrap.fill(text, width, break_on_hyphens=False) if sys.stdout.isatty() else text)


def _label_errors(results: Results) -> None:
    errors = results["label_errors"]
    _paragraph("Probable label errors.", results["finding"]["labels"])
    for error in errors[:LISTED_LABEL_ERRORS]:
        one, other = (
            f"{subject!r} {eye}".strip()
            for subject, eye in zip(error["subjects"], error["eyes"], strict=True)
        )
        print(f"  {one} matches {other}, at {error['score']:.3f}")
    if len(errors) > LISTED_LABEL_ERRORS:
        print(f"  and {len(errors) - LISTED_LABEL_ERRORS:,} more, in results.json")
    print()


def _finding(results: Results) -> None:
    finding, rows = results["finding"], results["methods"]
    judges_speed = not finding["too_small_for_speed"]
    _paragraph(finding["misses"])
    print()
    _paragraph(finding["headline"], *finding["reasons"])
    if finding["size"]:
        _paragraph(finding["size"])
    print()
    table(
        {
            "method": row["label"],
            "matches lost (95%)": lost_text(row),
            "speed-up": f"{times(row['speed_up'])}x",
            "index": index_size_text(row),
            "build": build_text(row),
        }
        | ({"break-even": break_even_text(row)} if judges_speed else {})
        for row in rows
    )
    for method, description in dict.fromkeys((row["method"], row["description"]) for row in rows):
        _paragraph(f"{method}: {description}")
    _paragraph(
        "Matches lost are the share of exhaustive search's true matches that a method misses.",
        "It breaks even at the gallery size where it is as fast." if judges_speed else None,
    )
    if find_spec("faiss") and all(row["method"] != "faiss" for row in rows):
        print("FAISS is installed: --method faiss adds its row.")


def _error_rates(results: Results) -> None:
    def missed(errors: Results | None) -> str:
        return "" if errors is None else percent(errors["at_threshold"]["fnir"])

    def fnir(errors: Results | None) -> str:
        if errors is None:
            return ""
        return percent(errors["fnir"]["0.01"]) + ("" if errors["fpir_supported"]["0.01"] else "*")

    rows = [
        {
            "method": row["label"],
            "missed": missed(row["irex"]["one_eye"]),
            "2 eyes": missed(row["irex"]["two_eyes"]),
            "FNIR": fnir(row["irex"]["one_eye"]),
            "TP0.1": percent(row["tpir"]["0.001"])
            + ("" if row["fpir_supported"]["0.001"] else "*"),
            "hit": percent(row["hit_rate"]),
            "penetration": percent(row["penetration_rate"]),
            "F": row["workload_fraction"],
        }
        for row in results["methods"]
    ]
    table(rows)
    _paragraph(
        "Missed: enrolled eyes that are not matched at the threshold.",
        "2 eyes: people for whom neither is, as with --eyes either.",
        "FNIR: eyes missed at the looser threshold at which 1% of impostors' searches match (an",
        "FPIR of 1%), which is how NIST compares systems.",
        "TP0.1: mates ranked first and matched at an FPIR of 0.1%.",
        "Hit: mates among the candidates. Penetration: the candidates' share of the gallery.",
        "F: the share of exhaustive search's bit comparisons.",
        "*: too few impostor probes to support that FPIR.",
    )
    if results["finding"]["ranking"]:
        _paragraph(results["finding"]["ranking"])


def evaluation(results: Results) -> None:
    if results["label_errors"]:
        _label_errors(results)
    _finding(results)
    print()
    _error_rates(results)
    print()
    _paragraph(results["finding"]["failures"])
    _paragraph(results["finding"]["threshold"])
    counts, codes = results["split"], results["verification"]["codes"]
    _paragraph(
        f"Splits: {results['settings']['splits']}. The first has {counts['enrolled']:,} enrolled",
        f"({counts['distractors']:,} distractors), {counts['genuine']:,} genuine and",
        f"{counts['impostor']:,} impostor probes.",
        f"One to one, the equal error rate is {codes['eer']:.2%} and d' {codes['d_prime']:.2f}.",
    )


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
            "first dedup": _span(method["dedup_seconds"]),
            "a night": _span(method["night_seconds"]),
            "a probe": _span(method["seconds_per_probe"]),
            "hardest missed": percent(method["miss_rate"]),
        }
        for method in made["methods"]
    )
    _paragraph(
        f"A night is `admit` of {made['nightly']:,} people, and then `dedup --since`.",
        "The hardest matches lie within 0.04 of the threshold. Of all matches, fewer are missed.",
        "Rates were measured here on a small gallery. The times are calculated from them, and hold",
        "while the index fits in memory.",
        *(_sieve_note(method) for method in made["methods"] if method["method"] == "sieve"),
    )
    if (false := made["false_pairs"])["dedup"] is not None:
        _paragraph(
            f"To review, beside the true duplicates: about {_count(false['dedup'])} false pairs",
            f"after the first dedup, and {_count(false['night'])} a night (extrapolated).",
        )
    print(f"Recommended: --method {made['recommended']}")


def _count(expected: float) -> str:
    rounded = float(f"{expected:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _sieve_note(method: dict[str, Any]) -> str:
    if not method["pays_from"]:
        return "The sieve would be the cascade at any size, with these codes and this threshold."
    return (
        f"The sieve pays from about {method['pays_from']:,} templates. What it saves is calculated "
        "from a model of a processor's costs; it has not been timed on a GPU."
    )


def forests(made: dict[str, Any]) -> None:
    print("\nBloom forests by the thesis's model. `index` builds the first.")
    table(
        {
            "H": forest["height"],
            "W": forest["width"],
            "leaves": forest["leaves"],
            "epsilon": forest["epsilon"],
            "theta": forest["theta"],
            "measured": forest["measured_theta"],
            "Hellinger": forest["hellinger"],
            "F": forest["fraction"],
            "C 5.1": float(forest["comparisons"]["all_trees"]),
            "C 5.2": float(forest["comparisons"]["first_plausible"]),
            "C 5.3": float(forest["comparisons"]["selected"]),
        }
        for forest in made["forests"]
    )
