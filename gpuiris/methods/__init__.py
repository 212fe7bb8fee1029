"""The search methods. Adding one takes a module and a line in this table."""

from gpuiris.methods.base import Method
from gpuiris.methods.beacon import Beacon
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.bwt import Bwt
from gpuiris.methods.cascade import Cascade
from gpuiris.methods.exhaustive import Exhaustive
from gpuiris.methods.kmeans import Kmeans
from gpuiris.methods.sieve import Sieve
from gpuiris.methods.wavelet import Wavelet

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Exhaustive,
        Cascade,
        Sieve,
        Bloom,
        Beacon,
        Wavelet,
        Kmeans,
        Bwt,
    )
}

# What `demo` and `evaluate` run unless told otherwise.
USUAL_METHODS = (Exhaustive.name, Cascade.name, Bloom.name)
