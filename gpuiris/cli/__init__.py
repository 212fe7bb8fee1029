"""The command line: parses, calls the library, prints."""

import atexit
import gc
import logging
import os
import signal
import sys

from gpuiris.core.errors import GpuirisError
from gpuiris.core.progress import log, show_progress


def main() -> None:
    # Loading the libraries makes a great many objects that all stay alive. Looking for cycles
    # among them, as they load and again at exit, would take a third of a short command's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    from gpuiris.cli.app import app

    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    # Batch systems end a job with SIGTERM; save the checkpoint then, as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with show_progress():
            app(prog_name="gpuiris")
    except GpuirisError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        sys.exit(f"Error: {error.filename}: {cause}." if error.filename else f"Error: {cause}.")
    except MemoryError as error:
        sys.exit(f"Error: out of memory. {error}")
