"""Tries each route, remembers the outcome, and chooses among those that pass.

The first use of a card tries the routes in another process, since a kernel that faults or hangs
takes its process's CUDA context with it. Each outcome is saved at once, beside CuPy's cache. Each
process then checks again, on a small input, every product that it uses.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, TypeAlias

import xxhash
from filelock import FileLock

from gpuiris.backends.cuda import route_checks
from gpuiris.backends.cuda.device import REPORT, Device, kernel_folder
from gpuiris.backends.cuda.routes import KINDS, SCREEN, WGMMA, Product, possible_routes
from gpuiris.backends.installation import cupy_cache_folder, import_cupy, one_line
from gpuiris.core.errors import FaultyKernelError
from gpuiris.core.files import write_json
from gpuiris.core.progress import log
from gpuiris.core.version import VERSION

# A route's bit products a second, or why it cannot be used.
Verdict: TypeAlias = float | str
Verdicts: TypeAlias = dict[str, dict[str, Verdict]]  # by kind of product, and then by route

OUTCOME = "outcome: "  # starts each line that the other process reports
WRONG, HANGS, CRASHES = "gives wrong results", "hangs", "crashes"
TRIAL_SECONDS = 90  # for one route, compilation included
# For all of a card's trials, if every route of the card that has the most were to hang.
LONGEST_TRIALS_SECONDS = TRIAL_SECONDS * sum(len(possible_routes(90, kind)) for kind in KINDS)
# CuPy adds an `-arch` of its own to ours, and older compilers do not then build for sm_90a.
WGMMA_FROM_NVRTC = (12, 9)


def _fault(error: Exception) -> str:
    """In CUDA's own words, without the advice that `Device` adds to them."""
    return f"fails: {one_line(error.__cause__ or error)}"


def _report(verdict: Verdict | None) -> None:
    print(OUTCOME + json.dumps(verdict), flush=True)


def try_routes(wanted: list[list[str]]) -> None:
    """The other process: print a line of JSON for each (kind, route). It is null if the card is
    full or admits no second process. Stop at the first error, which may leave the card unusable."""
    try:
        device = Device(import_cupy())
    except Exception:
        _report(None)
        return
    for kind, route in wanted:
        try:
            lengths = route_checks.TRIAL_STEPS if kind == SCREEN else (0,)
            right = all(
                route_checks.is_right(device, route, kind, steps, thorough=True)
                for steps in lengths
            )
            _report(route_checks.rate(device, route, kind) if right else WRONG)
        except Exception as error:  # compilers and drivers fail in many ways
            _report(None if isinstance(error, MemoryError) else _fault(error))
            return


def end_with_parent() -> None:
    """The other process: leave the card as soon as the parent has gone, even in a kernel that
    hangs. The parent holds this process's standard input open, and never writes to it."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _trial_command(wanted: list[list[str]]) -> list[str]:
    """It ends without cleaning up, which could hang on a card that has faulted."""
    program = (
        f"import os, sys; sys.path[:] = {sys.path!r}; "
        f"from {__name__} import end_with_parent, try_routes; "
        f"end_with_parent(); try_routes({wanted!r}); os._exit(0)"
    )
    return [sys.executable, "-c", program]


def _relay(output: IO[bytes], reports: SimpleQueue[bytes]) -> None:
    """Pass on each report, and an empty one at the end."""
    with output:
        for line in output:
            if line.startswith(OUTCOME.encode()):
                reports.put(line[len(OUTCOME) :])
    reports.put(b"")


def _verdicts_of_one_process(wanted: list[list[str]]) -> Generator[Verdict | None, None, None]:
    """Of the first of `wanted`, and of as many more as the process lives to try."""
    reports: SimpleQueue[bytes] = SimpleQueue()
    process = subprocess.Popen(
        _trial_command(wanted),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert process.stdin is not None
    with process.stdin:
        try:
            threading.Thread(target=_relay, args=(process.stdout, reports), daemon=True).start()
            for index in range(len(wanted)):
                if report := reports.get(timeout=TRIAL_SECONDS):
                    yield json.loads(report)
                    continue
                # A later route may only have suffered from an earlier one. It gets a new process.
                if index == 0:
                    yield CRASHES
                return
        except Empty:
            yield HANGS
        finally:
            process.kill()
            process.wait()


def _try_apart(wanted: list[list[str]], verdicts: Verdicts, path: Path) -> None:
    """Add to `verdicts`, and save each as it comes. Stops if the card cannot be used just now."""
    while wanted:
        with closing(_verdicts_of_one_process(list(wanted))) as reported:
            for verdict in reported:
                if verdict is None:
                    return
                kind, route = wanted.pop(0)
                verdicts[kind][route] = verdict
                with suppress(OSError):
                    write_json(path, verdicts)


def _trusted(verdicts: Verdicts) -> Verdicts:
    """Where no route of a product passed, the trials may be at fault, and this process's own checks
    decide. But those could not stop a route that hangs, and may be too small to show a wrong
    one, so these two verdicts always stand."""
    trusted: Verdicts = {}
    for kind in KINDS:
        routes = verdicts.get(kind, {})
        passed = any(not isinstance(verdict, str) for verdict in routes.values())
        trusted[kind] = {
            route: verdict
            for route, verdict in routes.items()
            if passed or verdict in (HANGS, WRONG)
        }
    return trusted


def _verdicts_path(device: Device, compiler: tuple[int, ...]) -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(kernel_folder().glob("*.cu*")))
    driver = device.cupy.cuda.runtime.driverGetVersion()
    facts = f"{device.name} {driver} {device.cupy.__version__} {compiler} {VERSION}"
    name = xxhash.xxh3_64_hexdigest(sources + facts.encode())
    return Path(cupy_cache_folder(), f"gpuiris-routes-{name}.json")


def _beyond_compiler(device: Device, compiler: tuple[int, ...]) -> Verdicts:
    """The routes that the card has, and this version of NVRTC cannot build."""
    kinds = [kind for kind in KINDS if WGMMA in possible_routes(device.architecture, kind)]
    if compiler >= WGMMA_FROM_NVRTC or not kinds:
        return {}
    needed, found = (".".join(map(str, version)) for version in (WGMMA_FROM_NVRTC, compiler))
    log.warning(
        f"The {device.name} is not used at its full speed, as its fastest kernels need NVRTC "
        f"{needed} or later, and CuPy has loaded {found}. Install gpuiris's `cuda12` extra again."
    )
    return {kind: {WGMMA: f"needs NVRTC {needed}"} for kind in kinds}


def remembered_outcomes(device: Device) -> Verdicts:
    """Of the trials on this model of card, with these kernels, this driver and this compiler.
    Routes that have no saved verdict are tried now."""
    compiler = tuple(device.cupy.cuda.nvrtc.getVersion())
    path, ruled_out = _verdicts_path(device, compiler), _beyond_compiler(device, compiler)
    with ExitStack() as stack:
        stored: Verdicts = {}
        with suppress(OSError):  # a cache that is read-only can still be read
            # Workers that start together take turns, so that only the first makes the trials.
            stack.enter_context(
                FileLock(path.with_suffix(".lock"), mode=0o600, fallback_to_soft=False)
            )
        with suppress(OSError, ValueError):
            stored = json.loads(path.read_bytes())
        verdicts = _trusted(stored)
        wanted = [
            [kind, route]
            for kind in KINDS
            for route in possible_routes(device.architecture, kind)
            if route not in verdicts[kind] | ruled_out.get(kind, {})
        ]
        if wanted:
            log.info(f"Checking and timing the kernels on the {device.name}; this happens once.")
            _try_apart(wanted, verdicts, path)
    return {kind: routes | ruled_out.get(kind, {}) for kind, routes in _trusted(verdicts).items()}


class Routes:
    """Chooses each product's route: the fastest that passes its check in this process.

    Routes without an outcome come last, in the order of their likely speed.
    """

    def __init__(self, device: Device, outcomes: Verdicts) -> None:
        self._device = device
        self.outcomes: Verdicts = {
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
                    f"({self._describe(kind)}). To try the routes again, delete "
                    f"gpuiris-routes-*.json from {cupy_cache_folder()}. {REPORT}"
                )
            try:
                fault = (
                    None if route_checks.is_right(self._device, ranked[0], kind, steps) else WRONG
                )
            except MemoryError:
                raise
            except Exception as error:  # compilers and drivers fail in many ways
                fault = _fault(error)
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
