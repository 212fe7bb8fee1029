"""Probes in files that have no name, which this machine's workers can map as they are.

The files go with this process, however it ends. Only this user's processes can open them, through
this process's descriptors.
"""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np

from gpuiris.core.templates import Array, Geometry, Templates

ProbeArrays: TypeAlias = tuple[Array, Array, Array]  # codes, masks and valid bits


def arrays_of(probes: Templates) -> ProbeArrays:
    return probes.codes, probes.masks, probes.valid_bits.astype(np.int32, copy=False)


def _mapped(files: Sequence[str | IO[bytes]], shape: tuple[int, ...]) -> ProbeArrays:
    if not shape[0]:  # an empty file cannot be mapped
        return np.empty(shape, np.uint8), np.empty(shape, np.uint8), np.empty(0, np.int32)
    codes, masks = (np.asarray(np.memmap(file, np.uint8, "r", 0, shape)) for file in files[:2])
    return codes, masks, np.asarray(np.memmap(files[2], np.int32, "r", 0, shape[0]))


@dataclass(frozen=True)
class ProbePaths:
    """Where another process on Linux finds `ProbeArrays`. `shape` is that of the codes."""

    paths: tuple[str, ...]
    shape: tuple[int, ...]

    def arrays(self) -> ProbeArrays:
        return _mapped(self.paths, self.shape)


@dataclass(frozen=True, eq=False)
class FiledProbes(Templates):
    """Templates that take no memory of their own. `location` holds as long as this object lives."""

    location: ProbePaths

    @classmethod
    def write(cls, parts: Iterable[Templates], geometry: Geometry) -> FiledProbes:
        with ExitStack() as stack:
            files, count = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)], 0
            for part in parts:
                for file, array in zip(files, arrays_of(part), strict=True):
                    file.write(np.ascontiguousarray(array).data)
                    file.flush()
                count += len(part)
            shape = (count, geometry.rows, geometry.row_bytes)
            codes, masks, valid_bits = _mapped(files, shape)
            paths = tuple(f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in files)
            probes = cls(codes, masks, geometry.columns, ProbePaths(paths, shape))
            probes.__dict__["valid_bits"] = valid_bits  # as in `Templates.counted`
            weakref.finalize(probes, stack.pop_all().close)
        return probes
