"""What `evaluate` and `plan` print."""

import math
from typing import Any

from gpuiris.cli.reports import table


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
