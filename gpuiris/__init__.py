"""Batch iris identification and de-duplication on GPUs and CPUs."""

from gpuiris.api.admit import admit
from gpuiris.api.cases import Cases, cases
from gpuiris.api.compare import compare
from gpuiris.api.decide import Decided, decide
from gpuiris.api.dedup import dedup
from gpuiris.api.demo import demo
from gpuiris.api.doctor import doctor
from gpuiris.api.encode import encode
from gpuiris.api.enroll import Enrolment, enroll
from gpuiris.api.evaluate import evaluate
from gpuiris.api.export import export
from gpuiris.api.identify import Identification, identify
from gpuiris.api.index import index
from gpuiris.api.info import info
from gpuiris.api.jobfile import run
from gpuiris.api.log import log
from gpuiris.api.plan import plan
from gpuiris.api.recluster import recluster
from gpuiris.api.relabel import relabel
from gpuiris.api.remove import remove
from gpuiris.api.repair import repair
from gpuiris.api.show import show
from gpuiris.api.synth import synth
from gpuiris.api.verify import Verification, verify
from gpuiris.core.errors import GpuirisError
from gpuiris.core.progress import show_progress
from gpuiris.core.version import VERSION as __version__
from gpuiris.evaluation.custom import CustomMethod
from gpuiris.evaluation.forest import Forest
from gpuiris.formats.tables import Table
from gpuiris.gallery import Gallery
from gpuiris.linkage.admission.admitting import Admission
from gpuiris.linkage.dedup.deduplication import Deduplication
from gpuiris.search.settings import Settings

__all__ = [
    "Admission",
    "Cases",
    "CustomMethod",
    "Decided",
    "Deduplication",
    "Enrolment",
    "Forest",
    "Gallery",
    "GpuirisError",
    "Identification",
    "Settings",
    "Table",
    "Verification",
    "__version__",
    "admit",
    "cases",
    "compare",
    "decide",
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
    "log",
    "plan",
    "recluster",
    "relabel",
    "remove",
    "repair",
    "run",
    "show",
    "show_progress",
    "synth",
    "verify",
]
