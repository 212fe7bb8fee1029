"""Times the review pages of a large run: writing them, and opening and searching them."""

import argparse
import shutil
import statistics
import tempfile
import time
from contextlib import chdir
from dataclasses import asdict
from pathlib import Path

import gpuiris
from bench.harness import RESULTS, Record, command
from gpuiris.linkage.review.writer import review_files

SEED, REPEATS = 77, 5
BROWSER_FLAGS = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def time_writing(record: Record, clusters: int) -> str:
    """Each record is enrolled twice. Returns the id of the last one."""
    arrays = gpuiris.synth(count=clusters, rotation=0, duplicates=0, seed=SEED)
    gpuiris.enroll("twice", *[{name: arrays[name] for name in ("codes", "columns")}] * 2)
    run = gpuiris.dedup("twice", "run", threshold=0.05, max_shift=0, method="cascade")
    timing = command("recluster", "twice", "run", "-o", "again")
    sizes = [path.stat().st_size for path in review_files(Path("again"))]
    record.add(
        task="tables and pages",
        clusters=len(set(run.clusters.cluster.tolist())),
        pages=len(sizes),
        first_page_bytes=sizes[0],
        all_bytes=sum(sizes),
        **asdict(timing),
    )
    return str(run.duplicates.id_b[-1])


def time_browser(record: Record, record_id: str) -> None:
    """Each time runs until the next frame has been drawn."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=BROWSER_FLAGS
        )
        for path in map(Path, ("again/review.html", "again/review/pairs-0001.html")):
            seconds: dict[str, list[float]] = {"open": [], "search": []}
            for _ in range(REPEATS):
                page = browser.new_page()
                started = time.perf_counter()
                page.goto(path.resolve().as_uri())
                page.evaluate(NEXT_FRAME)
                opened = time.perf_counter()
                page.fill("#search", record_id)
                page.evaluate(NEXT_FRAME)
                seconds["open"].append(opened - started)
                seconds["search"].append(time.perf_counter() - opened)
                page.close()
            for task, times in seconds.items():
                record.add(task=task, page=path.name, seconds=statistics.median(times))
        browser.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clusters", type=int, default=100_000)
    parser.add_argument("--output", type=Path, default=RESULTS / "review.json")
    arguments = parser.parse_args()
    if arguments.clusters < 1000:
        parser.error("--clusters must be at least 1000, to fill several pages")
    record = Record(arguments.output.absolute())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        time_browser(record, time_writing(record, arguments.clusters))


if __name__ == "__main__":
    main()
