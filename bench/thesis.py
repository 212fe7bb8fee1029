"""The thesis's table 7.11 on real files, and the same systems on the hard synthetic set.

Each is one `gpuiris evaluate` with merged labels, 512 enrolled, six splits and shifts of up to 8.
The forests are the thesis's own: no rescoring, and in all but one the probe unshifted.
"""

import argparse
from pathlib import Path
from typing import Any

import gpuiris
from bench.harness import RESULTS, Record

ENROLLED, SPLITS = 512, 6
SMALL, LARGE = "height=8,width=16,trees=16", "height=12,width=16,trees=16"
# These three were chosen on other splits of the same IITD files.
FUSED, FINE = "height=8,width=16,trees=32,selected=8", "height=7,width=16,trees=64,selected=16"
SHIFTED = "height=6,width=12,bands=4,trees=64,selected=4"
SYSTEMS = {
    "single tree": [
        "height=12,width=8,trees=1",
        "height=12,width=16,trees=1",
        "height=11,width=16,trees=1",
    ],
    "single tree, overfull": [
        "height=10,width=32,trees=1",
        "height=8,width=32,trees=1",
        "height=8,width=64,trees=1",
    ],
    "multiple trees": [SMALL, LARGE, "height=12,width=32,trees=16"],
    "selective": [f"{SMALL},selected={n}" for n in (8, 4, 2, 1)] + [f"{LARGE},selected=2"],
    "selective, finer": [FINE],
    "selective, shifted": [SHIFTED],
    "multi-iris": [f"{FUSED},both_eyes=1"],
    "quick direction": [f"{SMALL},selected=8,quick=1"],
    "quick acceptance": [f"{SMALL},selected=8,first=1,accept=1"],
    "drop acceptance": [f"{SMALL},selected=8,first=1,drop=1"],
    "ordering": [f"{SMALL},selected=8,ordered=1"],
    "transform": [f"{SMALL},{x}" for x in ("extremes=1,masks=0", "reorder=2", "reorder=2,vote=1")],
}


def measure(record: Record, name: str, labelled: Any, groups: list[str]) -> None:
    named = {
        f"bloom:rescore=0,turns={settings == SHIFTED:d},{settings}": group
        for group in groups
        for settings in SYSTEMS[group]
    }
    results = gpuiris.evaluate(
        labelled,
        methods=[*named, "bloom", "cascade"],
        enrolled=ENROLLED,
        merge_labels=True,
        max_shift=8,
        splits=SPLITS,
    )
    eers = {
        f"{row['height']},{row['width']}": round(row["eer"], 5)
        for row in results["verification"]["bloom"]
    }
    record.add(
        set=name,
        split=results["split"],
        both_eyes=results["both_eyes_split"],
        eer=results["verification"]["codes"]["eer"],
        bloom_eer=eers,
    )
    for method in results["methods"]:
        work, point = method["workload"], method["operating_point"]
        record.add(
            set=name,
            system=named.get(method["label"], "gpuiris"),
            label=method["label"].replace("rescore=0,turns=0,", ""),
            tp0=method["tpir"]["0"],
            tp01=method["tpir"]["0.001"],
            tp01_interval=[round(end, 5) for end in method["tpir_interval"]["0.001"]],
            tpir=point["tpir"],
            fpir=point["fpir"],
            theta=method.get("theta"),
            formula=(work["formula"] or {}).get("fraction"),
            **{f"counted_{key}": value for key, value in work["fraction"].items()},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", type=Path, nargs="*", default=[], help="labelled .npz files")
    parser.add_argument("--output", type=Path, default=RESULTS / "thesis.json")
    arguments = parser.parse_args()
    record = Record(arguments.output)
    for path in arguments.real:
        measure(record, path.stem, path, list(SYSTEMS))
    hard = gpuiris.synth(count=10_240, captures=5, duplicates=0, hard=True, rotation=4, seed=905)
    measure(record, "hard synthetic", hard, ["multiple trees", "selective"])


if __name__ == "__main__":
    main()
