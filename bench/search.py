"""The usual methods beside FAISS: speed through the API and the command line, and recall.

Each real file gives a gallery of one template of each eye, shuffled among 100,000 distractors
spliced from the same file. Its other templates are the probes. For the command line, impostors
lengthen the batch until start-up is a small part. Rates are pairs for each CPU second.
"""

import statistics
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import faiss
import numpy as np

import gpuiris
from bench.harness import Record, command, cpu_seconds, flags, real_data
from gpuiris.core.templates import Templates
from gpuiris.core.threads import usable_cores
from gpuiris.signals.distractors import splice

DISTRACTORS = 100_000
FAISS_PROBES = 16
COMMAND_CPU_SECONDS = 16
# Each search's method and settings, and how many times it is also timed as a command.
SEARCHES: list[tuple[str, dict[str, Any], int]] = [
    ("exhaustive", {}, 1),
    ("cascade", {}, 3),
    ("cascade", {"recall": 0.9}, 0),
    ("bloom", {}, 1),
    ("bloom", {"options": {"share": 0.01}}, 0),
    ("bloom", {"options": {"share": 0.15}}, 0),
]
HARD_SEED, HARD_PROBES = 901, 1024


@dataclass(frozen=True)
class SearchSet:
    """`donors` are spliced into more probes. Without them, no command is timed."""

    name: str
    gallery: Templates
    probes: Templates
    donors: Templates | None = None


def real_set(path: Path) -> SearchSet:
    with np.load(path) as arrays:
        real = Templates.pack(arrays["codes"], arrays["masks"])
        _, firsts = np.unique(np.char.add(arrays["subjects"], arrays["eyes"]), return_index=True)
    gallery = Templates.join([real[firsts], splice(real, DISTRACTORS, 71)])
    shuffled = gallery[np.random.default_rng(0).permutation(len(gallery))]
    return SearchSet(path.stem, shuffled, real[np.setdiff1d(np.arange(len(real)), firsts)], real)


def hard_set() -> SearchSet:
    def made(count: int, visit: int) -> Templates:
        arrays = gpuiris.synth(count=count, duplicates=0, hard=True, seed=HARD_SEED, visit=visit)
        return Templates(arrays["codes"], arrays["masks"], int(arrays["columns"]))

    return SearchSet("hard synthetic", made(DISTRACTORS, 0), made(HARD_PROBES, 1))


def _arrays(templates: Templates) -> dict[str, Any]:
    return {"codes": templates.codes, "masks": templates.masks, "columns": templates.columns}


def faiss_rate(data: SearchSet) -> float:
    """With each shift as a query. FAISS ignores the masks."""
    faiss.omp_set_num_threads(usable_cores())
    codes, probes = data.gallery.codes.reshape(len(data.gallery), -1), data.probes[:FAISS_PROBES]
    index = faiss.IndexBinaryFlat(8 * codes.shape[1])
    index.add(codes)
    queries = np.concatenate(
        [probes.rotated(shift).codes.reshape(len(probes), -1) for shift in range(-16, 17)]
    )
    return len(probes) * len(codes) / cpu_seconds(lambda: index.search(queries, 10))


def _matches(hits: gpuiris.Table) -> set[tuple[Any, ...]]:
    return {(hit["probe_id"], hit["gallery_id"], hit["score"]) for hit in hits if hit["match"]}


def _recall(found: set[tuple[Any, ...]], true: set[tuple[Any, ...]]) -> dict[str, int]:
    return {
        "matches": len(true),
        "kept": len(found & true),
        "invented": len(found - true),
        "identified": len({probe for probe, *_ in true}),
        "identified_kept": len({probe for probe, *_ in found}),
    }


def _save_batch(path: Path, data: SearchSet, count: int) -> None:
    assert data.donors is not None
    impostors = splice(data.donors, max(count - len(data.probes), 0), 72)
    np.savez(path, **_arrays(Templates.join([data.probes, impostors])[:count]))


def measure(record: Record, data: SearchSet, folder: Path) -> None:
    gallery, batch, size = folder / "gallery", folder / "batch.npz", len(data.gallery)
    gpuiris.enroll(gallery, _arrays(data.gallery))
    peer, rows, true = [faiss_rate(data)], [], set[tuple[Any, ...]]()
    for method, settings, commands in SEARCHES:
        # Calibrating, indexing and compiling happen once, and are left out.
        gpuiris.identify(gallery, _arrays(data.probes[:100]), method=method, **settings)
        started = time.process_time()
        result = gpuiris.identify(gallery, _arrays(data.probes), method=method, **settings)
        rate = len(data.probes) * size / (time.process_time() - started)
        found = _matches(result.hits)
        true = true or found
        row = {"method": method, "settings": settings, "threshold": result.summary["threshold"]}
        row |= {"api_rate": rate, **_recall(found, true)}
        if commands and data.donors is not None:
            count, runs = int(COMMAND_CPU_SECONDS * rate / size), []
            _save_batch(batch, data, count)
            options = flags(method=method, output=folder / "hits.csv", overwrite=True, **settings)
            for _ in range(commands):
                timing = command("identify", gallery, batch, *options)
                runs.append(round(count * size / timing.cpu_seconds))
            row |= {"command_probes": count, "runs": runs, "command_rate": statistics.median(runs)}
            peer.append(faiss_rate(data))
        rows.append(row)
    record.add(
        set=data.name,
        method="faiss",
        version=version("faiss-cpu"),
        api_rate=statistics.median(peer),
        runs=[round(rate) for rate in peer],
    )
    for row in rows:
        record.add(set=data.name, **row)


def main() -> None:
    record, paths = real_data(__doc__, "search.json")
    for path in [*paths, None]:
        with tempfile.TemporaryDirectory() as folder:
            measure(record, real_set(path) if path else hard_set(), Path(folder))


if __name__ == "__main__":
    main()
