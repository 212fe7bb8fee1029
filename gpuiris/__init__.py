"""Batch iris identification and de-duplication on GPUs and CPUs."""

from gpuiris.backends import doctor
from gpuiris.demonstration import demo
from gpuiris.encoding import encode
from gpuiris.errors import GpuirisError
from gpuiris.evaluation.forest import Forest
from gpuiris.evaluation.run import evaluate
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.jobs.compare import compare
from gpuiris.jobs.dedup import Deduplication, dedup, recluster
from gpuiris.jobs.identify import Identification, identify
from gpuiris.jobs.indexing import index
from gpuiris.jobs.jobfile import run
from gpuiris.jobs.settings import Settings
from gpuiris.jobs.upkeep import Enrolment, enroll, export, info, remove
from gpuiris.planning import plan
from gpuiris.progress import show_progress
from gpuiris.synthetic import synth
from gpuiris.version import VERSION as __version__

__all__ = [
    "Deduplication",
    "Enrolment",
    "Forest",
    "Gallery",
    "GpuirisError",
    "Identification",
    "Settings",
    "Table",
    "__version__",
    "compare",
    "dedup",
    "demo",
    "doctor",
    "encode",
    "enroll",
    "evaluate",
    "export",
    "identify",
    "index",
    "info",
    "plan",
    "recluster",
    "remove",
    "run",
    "show_progress",
    "synth",
]
