"""Copies between the arena and windows in a client's GPU memory, mapped through CUDA IPC.

The daemon has one `GpuCopier` for each GPU in use, and a `GpuWindow` for each window on it. One
`PageLock` locks the arena's pages for all GPUs, so that they can reach it by DMA.
"""

import asyncio
import logging
import mmap
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

from tierd.core.errors import CudaFailed, Invalid, OverLimit
from tierd.core.units import format_size
from tierd.runtime.cuda import CudaError, Gpu, Stream
from tierd.runtime.tasks import spawn
from tierd.runtime.workers import Workers
from tierd.transfer.windows import Copy, Done, Move, Window
from tierd.v1 import attach_pb2 as pb

log = logging.getLogger(__name__)

# A ring keeps the bus busy from one thread. Calls that move one slot each need several for that.
_THREADS = 4
LOCK_RANGE_BYTES = 256 << 20  # The arena is page-locked in ranges of this size.
_PAUSE_SECONDS = 0.005  # A pause between two ranges lets the engines' driver calls through.


class GpuCopier:
    """Owns the daemon's context, streams and copy threads for one GPU. The constructor blocks."""

    def __init__(self, ordinal: int, arena_address: int) -> None:
        self.gpu = Gpu(ordinal)
        self.arena_address = arena_address
        # There is one stream for each direction. On several, copies would share the bus and end
        # together, and the bus would then idle while all of them go through Python.
        self.to_gpu, self.from_gpu = Stream(self.gpu), Stream(self.gpu)
        try:
            self.workers = Workers("gpu-copy", _THREADS)
        except RuntimeError as error:
            self.to_gpu.close()
            self.from_gpu.close()
            raise OverLimit(f"the daemon has no threads left for a GPU: {error}") from None

    def open(self, memory: pb.CudaMemory, size: int) -> int:
        """Maps a window and returns its device pointer. It blocks.

        It reads the client's test pattern and writes it back reversed, which proves that both sides
        see the same memory.
        """
        pointer = self.gpu.open(memory.ipc_handle)
        try:
            if (room := self.gpu.bytes_from(pointer)) < max(size, len(memory.pattern)):
                raise Invalid(f"the window claims {size} bytes, but its allocation has {room}")
            if self.from_gpu.read(pointer, len(memory.pattern)) != memory.pattern:
                raise CudaFailed("the test pattern did not reach the daemon")
            self.to_gpu.write(pointer, memory.pattern[::-1])
        except BaseException:
            self.gpu.close(pointer)
            raise
        return pointer


class GpuWindow(Window):
    """A window in GPU memory. The client revokes it through a control page in host memory."""

    kind = "cuda"

    def __init__(self, copier: GpuCopier, control: mmap.mmap, pointer: int, size: int) -> None:
        super().__init__(size, copier.workers)
        self._copier = copier
        self._control = control
        self._pointer = pointer

    def _revoked(self) -> bool:
        return self._control[0] != 0

    def _start(self, copy: Copy, size: int, done: Done) -> None:
        self.workers.submit(
            copy.tenant, lambda: self._begin(copy, size)(), lambda _, error: done(error)
        )

    def _begin(self, copy: Copy, size: int) -> Callable[[], None]:
        base = self._copier.arena_address
        wanted = takewhile(lambda _: not self._revoked(), _within_ranges(copy.moves))
        copies = (
            (self._pointer + window, base + arena, length) for window, arena, length in wanted
        )
        stream = self._copier.from_gpu if copy.to_arena else self._copier.to_gpu
        event = _checked(stream.begin, copies, not copy.to_arena)
        return partial(_checked, stream.wait, event)

    async def _unmap(self) -> None:
        self._control.close()
        try:
            # A dead engine's GPU memory stays allocated for as long as the daemon has it mapped.
            await self._copier.workers.run(self._copier.gpu.close, self._pointer)
        except CudaError as error:
            log.warning("cannot unmap a CUDA window: %s", error)


class PageLock:
    """Page-locks the arena, so that a GPU can copy to and from it at the speed of the bus.

    It locks one range at a time, in the background, because one huge call would hold a lock that
    every CUDA process on the node needs, for minutes. A range that is not locked yet still works,
    at a fraction of the speed.
    """

    def __init__(self, address: int, size: int, workers: Workers) -> None:
        self.address = address
        self.locked_bytes = 0
        self._size, self._workers = size, workers
        self._starting = asyncio.Lock()

    async def start(self, gpu: Gpu) -> None:
        """Locks the first range or raises CudaError. The rest is locked in the background."""
        async with self._starting:
            if not self.locked_bytes:
                await self._lock_range(gpu)
                spawn(self._lock_rest(gpu))

    async def _lock_rest(self, gpu: Gpu) -> None:
        try:
            while self.locked_bytes < self._size:
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._lock_range(gpu)
        except CudaError as error:
            locked = format_size(self.locked_bytes)
            log.warning(
                "only %s of RAM is page-locked, and the rest is slow for GPUs: %s", locked, error
            )

    async def _lock_range(self, gpu: Gpu) -> None:
        size = min(LOCK_RANGE_BYTES, self._size - self.locked_bytes)
        await self._workers.run(gpu.page_lock, self.address + self.locked_bytes, size)
        self.locked_bytes += size


def _within_ranges(moves: Iterable[Move]) -> Iterator[Move]:
    """Splits moves at the ends of the page-locked ranges, since one copy cannot span two."""
    for window, arena, length in moves:
        while length:
            step = min(length, LOCK_RANGE_BYTES - arena % LOCK_RANGE_BYTES)
            yield window, arena, step
            window, arena, length = window + step, arena + step, length - step


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`, and turns a driver error into a refusal that the client understands."""
    try:
        return function(*arguments)
    except CudaError as error:
        raise CudaFailed(f"a GPU copy failed: {error}") from None
