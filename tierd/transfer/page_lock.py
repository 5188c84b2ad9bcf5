"""Page-locks the arena, so that a GPU can copy to and from it at the speed of the bus.

It goes in pieces, in the background: one huge call would hold a lock that every CUDA process on
the node needs, for minutes. A piece that is not locked yet still works, at a fraction of the speed.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator

from tierd.core.units import format_size
from tierd.runtime.cuda import CudaError, Gpu
from tierd.runtime.tasks import spawn
from tierd.runtime.workers import Workers
from tierd.transfer.base import Move

log = logging.getLogger(__name__)

PIECE_BYTES = 256 << 20
_PAUSE_SECONDS = 0.005  # for the engines' own driver calls


class PageLock:
    def __init__(self, address: int, size: int, workers: Workers) -> None:
        self.address = address
        self.locked_bytes = 0
        self._size, self._workers = size, workers
        self._starting = asyncio.Lock()

    async def start(self, gpu: Gpu) -> None:
        """Raises if even the first piece cannot be locked."""
        async with self._starting:
            if not self.locked_bytes:
                await self._lock_piece(gpu)
                spawn(self._lock_rest(gpu))

    async def _lock_rest(self, gpu: Gpu) -> None:
        try:
            while self.locked_bytes < self._size:
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._lock_piece(gpu)
        except CudaError as error:
            locked = format_size(self.locked_bytes)
            log.warning(
                "only %s of RAM is page-locked, and the rest is slow for GPUs: %s", locked, error
            )

    async def _lock_piece(self, gpu: Gpu) -> None:
        size = min(PIECE_BYTES, self._size - self.locked_bytes)
        await self._workers.run(gpu.page_lock, self.address + self.locked_bytes, size)
        self.locked_bytes += size


def within_pieces(moves: Iterable[Move]) -> Iterator[Move]:
    """One copy cannot span two ranges that were locked apart."""
    for window, arena, length in moves:
        while length:
            step = min(length, PIECE_BYTES - arena % PIECE_BYTES)
            yield window, arena, step
            window, arena, length = window + step, arena + step, length - step
