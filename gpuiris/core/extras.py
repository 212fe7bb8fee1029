"""Libraries that only some features need."""

from importlib import import_module
from typing import Any

from gpuiris.core.errors import GpuirisError


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError:
        raise GpuirisError(
            f"This needs {module}. Install gpuiris with its `{extra}` extra."
        ) from None
