"""Which blocks stay in device memory, and the device's form of templates."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuiris.backends.blocks import Block
from gpuiris.backends.cuda.device import Device, Event, OnDevice
from gpuiris.core.templates import Array, Geometry, Templates
from gpuiris.core.threads import parallel

Value = TypeVar("Value")

TILE_ROWS = 128  # as in kernels/common.cuh
MAX_WORKING_BYTES = 8 << 30
KEPT_SHARE = 15 / 16  # of what is resident, each time that an allocation fails
PASSING = 3  # blocks that are not resident, but are kept while the next ones arrive


class Claim(IntEnum):
    """Kinds of resident data. When memory is short, those with higher numbers are evicted first."""

    INDEX = 0
    TEMPLATES = 1
    PLANES = 2  # of exhaustive search, which the device can make again from the templates


def row_words(geometry: Geometry) -> int:
    return -(-geometry.columns // 32)


def template_bytes(geometry: Geometry) -> int:
    return 8 * geometry.rows * row_words(geometry)


class DeviceTemplates(NamedTuple):
    """As in kernels/common.cuh. `valid_bits` goes on with a tile of zeros."""

    codes: OnDevice
    masks: OnDevice
    valid_bits: OnDevice

    @classmethod
    def upload(cls, device: Device, parts: Sequence[Templates]) -> "DeviceTemplates":
        def padded(packed: Array) -> Array:
            extra = -packed.shape[2] % 4
            return np.pad(packed, ((0, 0), (0, 0), (0, extra))) if extra else packed

        valid_bits = [np.asarray(part.valid_bits, np.int32) for part in parts]
        return cls(
            device.upload_joined([padded(part.codes) for part in parts]),
            device.upload_joined([padded(part.masks) for part in parts]),
            device.upload_joined(valid_bits, spare=TILE_ROWS),
        )

    def rows(self, start: int, stop: int) -> "DeviceTemplates":
        return DeviceTemplates(
            self.codes[start:stop], self.masks[start:stop], self.valid_bits[start:]
        )


@dataclass
class _Resident:
    value: Any
    size: int
    search: Hashable


class Memory:
    """`working_bytes` are left for batches and lists, and `resident_bytes` go to blocks. A batch's
    probes, in all their forms, may take `batch_bytes`.

    A search passes over the blocks in a cycle, where evicting the oldest would evict each one just
    before its next use. So the first that fit stay, and the others pass through.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.working_bytes = min(MAX_WORKING_BYTES, device.free_bytes // 2)
        # Two batches are under way at a time. Each gets a sixth of the working memory, or more on a
        # large card, where the excess comes out of the blocks' memory.
        share = self.working_bytes // 6
        self.batch_bytes = max(share, device.free_bytes // 16)
        taken = self.working_bytes + 2 * (self.batch_bytes - share)
        self.resident_bytes = device.usable_bytes - taken
        self._resident: dict[tuple[Claim, Hashable], _Resident] = {}
        self._passing: deque[tuple[tuple[Claim, Hashable], Any, Event]] = deque()
        device.make_room = self._shrink

    def _used_bytes(self) -> int:
        return sum(entry.size for entry in self._resident.values())

    def _shrink(self) -> bool:
        """Give up a part of what is resident, and do not take that memory again."""
        if not self._resident and not self._passing:
            return False
        self._passing.clear()
        self.resident_bytes = int(KEPT_SHARE * self._used_bytes())
        for key in sorted(self._resident, key=lambda key: key[0])[::-1]:
            if self._used_bytes() > self.resident_bytes:
                del self._resident[key]
        return True

    def clear(self) -> None:
        with self._device.lock:
            self._resident.clear()
            self._passing.clear()

    def _evictions(self, claim: Claim, size: int, search: Hashable) -> list[Any] | None:
        """What must go for `size` more bytes to be resident; None if they cannot be."""
        stale = [key for key, entry in self._resident.items() if entry.search != search]
        weaker = [key for key, e in self._resident.items() if e.search == search and key[0] > claim]
        missing, evicted = self._used_bytes() + size - self.resident_bytes, []
        for key in stale + sorted(weaker, key=lambda key: key[0])[::-1]:
            if missing > 0:
                missing -= self._resident[key].size
                evicted.append(key)
        return evicted if missing <= 0 else None

    def holds(self, claim: Claim, block: Block) -> bool:
        return claim.name in block.copies or self._key(claim, block) in self._resident

    def would_hold(self, claim: Claim, block: Block, size: int) -> bool:
        with self._device.lock:
            fits = block.lasting and self._evictions(claim, size, block.search) is not None
            return fits or self.holds(claim, block)

    @staticmethod
    def _key(claim: Claim, block: Block) -> tuple[Claim, Hashable]:
        return claim, (block.key, block.index_name if claim == Claim.INDEX else None)

    def obtain(self, claim: Claim, block: Block, size: int, load: Callable[[], Value]) -> Value:
        """A block's arrays of about `size` bytes, from `load()` unless they are on the device."""
        with self._device.lock:
            return self._obtain(claim, block, size, load)

    def _obtain(self, claim: Claim, block: Block, size: int, load: Callable[[], Value]) -> Value:
        key = self._key(claim, block)
        value: Value
        if not block.lasting:
            if claim.name not in block.copies:
                block.copies[claim.name] = load()
            value = block.copies[claim.name]
            return value
        if entry := self._resident.get(key):
            entry.search, value = block.search, entry.value
            return value
        for passing_key, value, _ in self._passing:
            if passing_key == key:
                return value
        evicted = self._evictions(claim, size, block.search)
        if evicted is None:
            if len(self._passing) == PASSING:
                # Wait for the oldest block's last use, so that the host does not run far ahead.
                # The event of the block after it was recorded once that use had been queued.
                self._passing.popleft()
                self._device.wait(self._passing[0][2])
            self._passing.append((key, value := load(), self._device.queue_end))
            return value
        for old in evicted:
            del self._resident[old]
        self._resident[key] = _Resident(value := load(), size, block.search)
        return value

    def templates(self, block: Block, geometry: Geometry) -> DeviceTemplates:
        def load() -> DeviceTemplates:
            # Reading checks the stored checksums, which the threads can share.
            return DeviceTemplates.upload(
                self._device, parallel(lambda p: p.templates(), block.parts)
            )

        return self.obtain(Claim.TEMPLATES, block, len(block) * template_bytes(geometry), load)
