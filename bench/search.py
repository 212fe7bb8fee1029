"""Every method beside FAISS: speed through the API and the command line, and recall.

Each real file gives a gallery of one template of each eye, shuffled among 100,000 distractors
spliced from the same file. Its other templates are the probes. For the command line, impostors
lengthen the batch until start-up is a small part. Synthetic sets are run the same way.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import faiss
import numpy as np

import gpuiris
from bench.harness import Record, command, flags, real_data
from gpuiris.core.templates import Templates
from gpuiris.core.threads import usable_cores
from gpuiris.methods import METHODS, USUAL_METHODS
from gpuiris.methods.shortlist import Shortlist

Arrays = dict[str, Any]

DISTRACTORS = 100_000
FAISS_PROBES = 24
COMMAND_SECONDS = 12
FEW_TREES = {"options": {"share": 0.01}}
PARAMETERS: list[tuple[str, dict[str, Any]]] = [
    ("cascade", {}),
    ("cascade", {"recall": 0.99}),
    ("cascade", {"recall": 0.9}),
    ("bloom", {}),
    ("bloom", FEW_TREES),
    ("bloom", {"options": {"share": 0.15}}),
]
TOPS = [(method, {"top": 10}) for method in USUAL_METHODS]
OTHERS = [
    (method, dict[str, Any]()) for method, kind in METHODS.items() if issubclass(kind, Shortlist)
]
SYNTHETIC: dict[str, dict[str, Any]] = {
    "hard 20x512": {"hard": True, "seed": 901},
    "clean 20x512": {"seed": 902},
    "hard 27x410": {"hard": True, "rows": 27, "columns": 410, "seed": 903},
    "hard 48x720": {"hard": True, "rows": 48, "columns": 720, "seed": 904},
}


def _rows(arrays: Arrays, rows: Any) -> Arrays:
    return {name: arrays[name][rows] for name in ("codes", "masks", "ids")} | {
        "columns": arrays["columns"]
    }


def _joined(one: Arrays, other: Arrays) -> Arrays:
    names = ("codes", "masks", "ids")
    return one | {name: np.concatenate([one[name], other[name]]) for name in names}


def real_set(
    path: Path, splice: Callable[..., Arrays]
) -> tuple[Arrays, Arrays, Callable[[int], Arrays]]:
    """The gallery, the probes, and a maker of impostors."""
    real = dict(np.load(path))
    packed = Templates.pack(real["codes"], real["masks"])
    arrays = real | {"codes": packed.codes, "masks": packed.masks, "columns": packed.columns}
    firsts = np.unique(np.char.add(real["subjects"], real["eyes"]), return_index=True)[1]
    gallery = _joined(_rows(arrays, firsts), splice(real, DISTRACTORS, 71))
    order = np.random.default_rng(0).permutation(len(gallery["ids"]))
    probes = _rows(arrays, np.setdiff1d(np.arange(len(packed)), firsts))
    return _rows(gallery, order), probes, lambda count: splice(real, count, 72)


def faiss_rate(gallery: Arrays, probes: Arrays) -> float:
    """Pairs a second, with each shift as a query. FAISS ignores the masks."""
    faiss.omp_set_num_threads(usable_cores())
    codes = gallery["codes"].reshape(len(gallery["codes"]), -1)
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes)
    timed = Templates(probes["codes"], probes["masks"], int(probes["columns"]))[:FAISS_PROBES]
    queries = np.concatenate(
        [timed.rotated(s).codes.reshape(len(timed), -1) for s in range(-16, 17)]
    )
    started = time.perf_counter()
    index.search(queries, 10)
    return len(timed) * len(codes) / (time.perf_counter() - started)


def _matches(hits: gpuiris.Table) -> set[tuple[Any, ...]]:
    return {(hit["probe_id"], hit["gallery_id"], hit["score"]) for hit in hits if hit["match"]}


def _shortlisted(gallery: Path, probes: Arrays, method: str, true: set[Any]) -> dict[str, Any]:
    """One of the chapter's indexes at its default parameter, on a fifth of the probes."""
    chunk = _rows(probes, slice(None, None, 5))
    gpuiris.identify(gallery, _rows(chunk, slice(16)), method=method)
    result, asked = gpuiris.identify(gallery, chunk, method=method), set(chunk["ids"])
    wanted, found = {match for match in true if match[0] in asked}, _matches(result.hits)
    rate = result.summary["workload"]["pairs"] / result.summary["seconds"]
    counts = {"matches": len(wanted), "kept": len(found & wanted), "invented": len(found - wanted)}
    return {"method": method, "settings": {}, "api_pairs_per_second": rate, **counts}


def measure(
    record: Record,
    name: str,
    gallery: Arrays,
    probes: Arrays,
    impostors: Callable[[int], Arrays] | None,
    searches: list[tuple[str, dict[str, Any]]],
    seconds: float = COMMAND_SECONDS,
) -> None:
    """With `impostors`, the default searches are also timed as a command of about `seconds`."""
    size, rows = len(gallery["ids"]), []
    peer = [faiss_rate(gallery, probes)]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        gpuiris.enroll(folder / "g", gallery)
        true: set[tuple[Any, ...]] = set()
        for method, settings in [("exhaustive", {}), *searches]:
            if method not in USUAL_METHODS:
                rows.append({"set": name} | _shortlisted(folder / "g", probes, method, true))
                continue
            # Calibrating, indexing and compiling happen once, and are timed apart.
            started = time.perf_counter()
            gpuiris.identify(folder / "g", _rows(probes, slice(16)), method=method, **settings)
            first, started = time.perf_counter() - started, time.perf_counter()
            result = gpuiris.identify(folder / "g", probes, method=method, **settings)
            rate = len(probes["ids"]) * size / (time.perf_counter() - started)
            found = _matches(result.hits)
            true = true or found
            row = {"set": name, "method": method, "settings": settings, "first_use_seconds": first}
            row |= {"api_pairs_per_second": rate, "threshold": result.summary["threshold"]}
            row |= {"matches": len(true), "kept": len(found & true), "invented": len(found - true)}
            row |= {
                "identified": len({m[0] for m in true}),
                "identified_kept": len({m[0] for m in found}),
            }
            row["estimated_miss_rate"] = result.summary["estimated_misses"]["rate"]
            if impostors and (settings in ({}, FEW_TREES) or method == "exhaustive"):
                count = int(seconds * rate / size)
                batch = _rows(_joined(probes, impostors(count)), slice(count))
                np.savez(folder / "batch.npz", **batch)
                options = flags(method=method, output=folder / "h.csv", overwrite=True, **settings)
                runs = []
                for _ in range(3 if method == "cascade" else 1):
                    timing = command("identify", folder / "g", folder / "batch.npz", *options)
                    runs.append(round(count * size / timing.seconds))
                    peer.append(faiss_rate(gallery, probes))
                row |= {"command_probes": count, "command_runs": runs}
                row["command_pairs_per_second"] = statistics.median(runs)
            rows.append(row)
    peer.append(faiss_rate(gallery, probes))
    record.add(
        set=name,
        method="faiss",
        version=version("faiss-cpu"),
        pairs_per_second=statistics.median(peer),
        runs=[round(rate) for rate in peer],
    )
    for row in rows:
        record.add(**row)


def main() -> None:
    record, paths, splice = real_data(__doc__, "search.json")
    for path in paths:
        measure(record, path.stem, *real_set(path, splice), PARAMETERS + TOPS + OTHERS)
    for name, options in SYNTHETIC.items():
        count = DISTRACTORS if options.get("rows", 20) == 20 else DISTRACTORS // 4
        gallery = gpuiris.synth(count=count, duplicates=0, **options)
        probes = gpuiris.synth(count=4096, duplicates=0, visit=1, **options)
        measure(record, name, gallery, probes, None, PARAMETERS[::3])


if __name__ == "__main__":
    main()
