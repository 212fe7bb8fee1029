"""The search methods. Adding one takes a module and a line in this table."""

from gpuiris.methods.base import Method
from gpuiris.methods.bloom import Bloom
from gpuiris.methods.cascade import Cascade
from gpuiris.methods.exhaustive import Exhaustive

METHODS: dict[str, type[Method]] = {
    method.name: method
    for method in (
        Exhaustive,
        Cascade,
        Bloom,
    )
}
