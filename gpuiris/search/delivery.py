"""Gets a batch's probes to dask's workers once, so that its tasks need only name their rows.

The probes stay with the workers until the batch's delivery is dropped.
"""

import sys
from typing import Protocol

from distributed import Client, Future

from gpuiris.core.templates import Templates
from gpuiris.search.probe_files import FiledProbes, ProbeArrays, ProbePaths, arrays_of
from gpuiris.search.tasks import ProbeRange

PAUSE_SECONDS = 0.1  # for which the scheduler waits for a paused worker to take probes


class Delivery(Protocol):
    first_row: int  # of the batch, among the probes that are delivered

    def for_worker(self, address: str) -> ProbePaths | Future[ProbeArrays]:
        """What a task on that worker is given in place of the probes."""


class FileDelivery:
    """For workers on this machine, which all map the same files."""

    def __init__(self, probes: FiledProbes, first_row: int = 0) -> None:
        self._probes, self.first_row = probes, first_row

    def for_worker(self, address: str) -> ProbePaths:
        return self._probes.location


class NetworkDelivery:
    """Sends the probes to the first worker that needs them. Others fetch them from that one."""

    first_row = 0

    def __init__(self, client: Client, probes: Templates) -> None:
        self._client, self._probes = client, probes
        self._sent: Future[ProbeArrays] | None = None

    def for_worker(self, address: str) -> Future[ProbeArrays]:
        """Raises `TimeoutError` if the worker is paused."""
        if self._sent is None or self._sent.status != "finished":  # lost with its last holder
            (self._sent,) = self._client.scatter(
                [arrays_of(self._probes)], workers=[address], hash=False, timeout=PAUSE_SECONDS
            )
        return self._sent


def deliver(client: Client, batch: ProbeRange, local: bool) -> Delivery | None:
    """None for the gallery's own records, which the workers read for themselves."""
    if batch.probes is None:
        return None
    if not local or sys.platform != "linux":
        return NetworkDelivery(client, batch.probes)
    if isinstance(batch.source, FiledProbes):
        return FileDelivery(batch.source, batch.start)
    return FileDelivery(FiledProbes.write([batch.probes], batch.probes.geometry))


def received(delivered: ProbePaths | ProbeArrays, rows: slice, columns: int) -> Templates:
    """On a worker: a task's rows of the probes."""
    arrays = delivered.arrays() if isinstance(delivered, ProbePaths) else delivered
    codes, masks, valid_bits = (array[rows] for array in arrays)
    return Templates.counted(codes, masks, columns, valid_bits)
