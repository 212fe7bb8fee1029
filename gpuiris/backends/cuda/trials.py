"""Tries each route, remembers the outcome, and chooses among those that pass.

The first use of a card tries the routes in another process, since a kernel that faults or hangs
takes its process's CUDA context with it. The outcome is remembered beside CuPy's cache. Each
process then checks again, on a small input, every product that it uses.
"""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import xxhash

from gpuiris.backends.cuda import route_checks
from gpuiris.backends.cuda.device import Device, kernel_folder
from gpuiris.backends.cuda.routes import (
    KINDS,
    SCREEN,
    Product,
    possible_routes,
)
from gpuiris.backends.installation import cupy_cache_folder, import_cupy
from gpuiris.core.errors import FaultyKernelError
from gpuiris.core.files import write_json
from gpuiris.core.progress import log

# For each kind and route: bit products a second, or why it cannot be used.
Outcomes: TypeAlias = dict[str, dict[str, float | str]]

OUTCOME = "outcome: "  # starts each line that the other process reports
WRONG = "gives wrong results"
TRIAL_SECONDS = 90  # for the other process, compilation included


def _reason(error: BaseException) -> str:
    return str(error).strip().split("\n")[0] or type(error).__name__


def try_routes(wanted: list[list[str]]) -> None:
    """The other process: print a line of JSON for each (kind, route). Stop at the first error,
    after which the device may be unusable."""
    device = Device(import_cupy())
    for kind, route in wanted:
        try:
            lengths = route_checks.TRIAL_STEPS if kind == SCREEN else (0,)
            right = all(
                route_checks.is_right(device, route, kind, steps, thorough=True)
                for steps in lengths
            )
            outcome = route_checks.rate(device, route, kind) if right else WRONG
            print(OUTCOME + json.dumps(outcome), flush=True)
        except Exception as error:  # compilers and drivers fail in many ways
            print(OUTCOME + json.dumps(f"fails: {_reason(error)}"), flush=True)
            return


def _trial_command(wanted: list[list[str]]) -> list[str]:
    program = (
        f"import sys; sys.path[:] = {sys.path!r}; "
        f"from {__name__} import try_routes; try_routes({wanted!r})"
    )
    return [sys.executable, "-c", program]


def _tried_apart(architecture: int) -> Outcomes:
    wanted = [[kind, route] for kind in KINDS for route in possible_routes(architecture, kind)]
    outcomes: Outcomes = {kind: {} for kind in KINDS}
    while wanted:
        try:
            done = subprocess.run(
                _trial_command(wanted), capture_output=True, timeout=TRIAL_SECONDS
            )
            printed, ending = done.stdout, "crashes" if done.returncode else None
        except subprocess.TimeoutExpired as expired:
            printed, ending = expired.stdout or b"", "hangs"
        lines = printed.decode(errors="replace").splitlines()
        results = [json.loads(line[len(OUTCOME) :]) for line in lines if line.startswith(OUTCOME)]
        # The process may only have been slow. A route is blamed when it was the first to be tried.
        for result in results or [ending or "crashes"]:
            kind, route = wanted.pop(0)
            outcomes[kind][route] = result
    return outcomes


def remembered_outcomes(device: Device) -> Outcomes:
    """Of the trials on this model of card, with these kernels and this CuPy."""
    sources = b"".join(path.read_bytes() for path in sorted(kernel_folder().glob("*.cu*")))
    facts = f"{device.name} {device.cupy.__version__} {device.cupy.cuda.runtime.driverGetVersion()}"
    name = xxhash.xxh3_64_hexdigest(sources + facts.encode())
    path = Path(cupy_cache_folder(), f"gpuiris-routes-{name}.json")
    with suppress(OSError, ValueError):
        stored: Outcomes = json.loads(path.read_bytes())
        return stored
    log.info(f"Checking and timing the kernels on the {device.name}; this happens once.")
    outcomes = _tried_apart(device.architecture)
    if any(all(isinstance(rate, str) for rate in rates.values()) for rates in outcomes.values()):
        # The card may be full, or admit no second process. This process's own checks decide.
        return {}
    with suppress(OSError):
        write_json(path, outcomes)
    return outcomes


class Routes:
    """Chooses each product's route: the fastest that passes its check in this process.

    Routes without an outcome come last, in the order of their likely speed.
    """

    def __init__(self, device: Device, outcomes: Outcomes) -> None:
        self._device = device
        self.outcomes: Outcomes = {
            kind: dict.fromkeys(possible_routes(device.architecture, kind), 0.0)
            | outcomes.get(kind, {})
            for kind in KINDS
        }
        self._chosen: dict[tuple[str, int], str] = {}

    def _ranked(self, kind: str) -> list[str]:
        rates = {r: rate for r, rate in self.outcomes[kind].items() if not isinstance(rate, str)}
        return sorted(rates, key=lambda route: -rates[route])

    def route(self, kind: str, steps: int = 0) -> str:
        while (kind, steps) not in self._chosen:
            if not (ranked := self._ranked(kind)):
                raise FaultyKernelError(
                    f"No CUDA kernel for `{kind}` works on the {self._device.name} "
                    f"({self._describe(kind)}). Use --backend cpu, and report this."
                )
            try:
                fault = (
                    None if route_checks.is_right(self._device, ranked[0], kind, steps) else WRONG
                )
            except MemoryError:
                raise
            except Exception as error:  # compilers and drivers fail in many ways
                fault = f"fails: {_reason(error)}"
            if fault:
                log.warning(f"The {ranked[0]} kernel for `{kind}` {fault}; it is passed over.")
                self.outcomes[kind][ranked[0]] = fault
            else:
                self._chosen[kind, steps] = ranked[0]
        return self._chosen[kind, steps]

    def product(self, kind: str, steps: int = 0) -> Product:
        return Product.of(self.route(kind, steps), kind, steps)

    def _describe(self, kind: str) -> str:
        outcomes, ranked = self.outcomes[kind], self._ranked(kind)
        working = [f"{r} {outcomes[r]:.2g} bit products/s" if outcomes[r] else r for r in ranked]
        return ", ".join(working + [f"{r} {why}" for r, why in outcomes.items() if r not in ranked])

    def summary(self) -> str:
        """The routes in use, and any that are passed over."""
        used = dict.fromkeys(route for kind in KINDS for route in self._ranked(kind)[:1])
        faults = [
            f"{route} {why} for `{kind}`"
            for kind, outcomes in self.outcomes.items()
            for route, why in outcomes.items()
            if isinstance(why, str)
        ]
        return ", ".join([" and ".join(used), *faults])

    def details(self) -> str:
        return "; ".join(f"{kind}: {self._describe(kind)}" for kind in KINDS)
