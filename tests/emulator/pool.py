"""A model of CuPy's memory pool, on the stand-in device whose kernels do nothing.

Each stream has its own free chunks. A request takes the smallest that fits, and splits it. Freed
neighbours merge, and only a whole block can go back to the card. That happens when a new block
would pass the pool's limit or fill the card.
"""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from bench import standin


@dataclass(eq=False)
class Chunk:
    size: int
    block: list  # the chunks of one allocation from the card, in order


class Pool:
    def __init__(self, card_bytes):
        self.card_bytes, self.limit = card_bytes, 0
        self.total = self.used = self.peak_total = self.peak_used = 0
        self._free = defaultdict(list)

    def get_limit(self):
        return self.limit

    def set_limit(self, size):
        self.limit = size

    def total_bytes(self):
        return self.total

    def free_all_blocks(self):
        for chunks in self._free.values():
            self.total -= sum(chunk.size for chunk in chunks if len(chunk.block) == 1)
            chunks[:] = [chunk for chunk in chunks if len(chunk.block) > 1]

    def _new_block(self, size):
        room = min(self.limit or self.card_bytes, self.card_bytes)
        if self.total + size > room:
            self.free_all_blocks()
        if self.total + size > room:
            raise MemoryError
        self.total += size
        chunk = Chunk(size, [])
        chunk.block.append(chunk)
        return chunk

    def allocate(self, size, stream):
        size, free = -(-size // 512) * 512, self._free[stream]
        if fitting := [chunk for chunk in free if chunk.size >= size]:
            free.remove(chunk := min(fitting, key=lambda chunk: chunk.size))
            if chunk.size > size:
                free.append(Chunk(chunk.size - size, chunk.block))
                chunk.block.insert(chunk.block.index(chunk) + 1, free[-1])
                chunk.size = size
        else:
            chunk = self._new_block(size)
        self.used += size
        self.peak_total = max(self.peak_total, self.total)
        self.peak_used = max(self.peak_used, self.used)
        return chunk

    def free(self, chunk, stream):
        self.used -= chunk.size
        free, place = self._free[stream], chunk.block.index(chunk)
        for neighbour in chunk.block[max(place - 1, 0) : place + 2]:
            if neighbour in free:
                free.remove(neighbour)
                chunk.block.remove(neighbour)
                chunk.size += neighbour.size
        free.append(chunk)


class Queue(standin.Stream):
    def __enter__(self):
        self.cupy.queued = True

    def __exit__(self, *error):
        self.cupy.queued = False


class Owner:
    """Lives as long as an array or any of its views."""


class PooledStandIn(standin.StandIn):
    def __init__(self, free_bytes):
        super().__init__(free_bytes)
        self.pool, self.queued = Pool(free_bytes), False
        self.cuda.Stream = lambda non_blocking: Queue(self, non_blocking)
        self.empty = self.zeros = self._pooled

    def get_default_memory_pool(self):
        return self.pool

    def _pooled(self, shape, dtype):
        array = standin.DeviceArray(self, shape, dtype)
        if array.size:
            chunk = self.pool.allocate(array.size * array.dtype.itemsize, self.queued)
            array.content.owner = Owner()
            weakref.finalize(array.content.owner, self.pool.free, chunk, self.queued)
        return array
