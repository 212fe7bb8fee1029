"""`doctor`: which backends work on this machine."""

import gpuiris.backends as backends
from gpuiris.api.verbs import verb
from gpuiris.backends.installation import NOT_INSTALLED, installation_advice
from gpuiris.core.errors import FaultyKernelError


@verb
def doctor() -> dict[str, tuple[bool, str]]:
    """For each backend, whether it works here, and what it runs on or why it does not."""
    report = {}
    for name in backends.BACKENDS:
        try:
            backend = backends.attempt(name)
        except FaultyKernelError as error:
            report[name] = (False, str(error))
            continue
        if not isinstance(backend, str):
            report[name] = (True, backend.details)
        elif backend == NOT_INSTALLED:
            report[name] = (False, f"{backend}; {installation_advice()}")
        else:
            report[name] = (False, backend)
    return report
