"""The share of a search on the CPU that more cores cannot speed up.

The work is cut up as for 16 threads, but runs on one, so any machine can measure it. Whatever is
not part of a parallel call with several jobs counts as serial.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import gpuiris
from bench.galleries import write_gallery
from bench.harness import real_data
from gpuiris.core import threads
from gpuiris.core.templates import Templates
from gpuiris.search.indexing import build_indexes
from gpuiris.search.runners import find_hits
from gpuiris.search.setup import Setup
from gpuiris.signals.distractors import splice

THREADS, TEMPLATES = 16, 1 << 18
PROBES = {"exhaustive": 256, "cascade": 8192, "bloom": 4096}


def serial_share(search: Callable[[], Any]) -> float:
    parallel_seconds = 0.0

    def one_after_another(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        nonlocal parallel_seconds
        started = time.thread_time()
        results = [work(item) for item in items]
        parallel_seconds += (time.thread_time() - started) * (len(items) > 1)
        return results

    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, NUMBA_NUM_THREADS=str(THREADS)))
        threads.usable_cores.cache_clear()
        stack.callback(threads.usable_cores.cache_clear)
        for name, module in list(sys.modules.items()):
            if name.startswith("gpuiris.") and hasattr(module, "parallel"):
                stack.enter_context(patch.object(module, "parallel", one_after_another))
        started = time.thread_time()
        search()
        return 1 - parallel_seconds / (time.thread_time() - started)


def main() -> None:
    record, paths = real_data(__doc__, "serial.json")
    for path in paths:
        with np.load(path) as real, tempfile.TemporaryDirectory() as folder:
            sources = Templates.pack(real["codes"], real["masks"])
            write_gallery(Path(folder, "g"), sources, TEMPLATES)
            for method, count in PROBES.items():
                settings = gpuiris.Settings(method=method, backend="cpu")
                setup = Setup.make(gpuiris.Gallery(Path(folder, "g")), settings)
                build_indexes(setup.gallery, setup.method, setup.backend)
                probes = splice(sources, count, 1)
                find_hits(setup, probes[: count // 8])  # compiles, and checks the files
                share = serial_share(partial(find_hits, setup, probes))
                record.add(set=path.stem, method=method, probes=count, serial_share=share)


if __name__ == "__main__":
    main()
