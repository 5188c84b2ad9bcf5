"""Windows in a client's GPU memory, mapped through CUDA IPC."""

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
PIECE_BYTES = 256 << 20
_PAUSE_SECONDS = 0.005  # for the engines' own driver calls


class GpuCopier:
    """The daemon's context on one GPU, and its copy threads. Making one blocks."""

    def __init__(self, ordinal: int, arena_address: int) -> None:
        self.gpu = Gpu(ordinal)
        self.arena_address = arena_address
        # One stream each way. On several, copies would share the bus and end together, and it
        # would then idle while all of them go through Python.
        self.to_gpu, self.from_gpu = Stream(self.gpu), Stream(self.gpu)
        try:
            self.workers = Workers("gpu-copy", _THREADS)
        except RuntimeError as error:
            self.to_gpu.close()
            self.from_gpu.close()
            raise OverLimit(f"the daemon has no threads left for a GPU: {error}") from None

    def open(self, memory: pb.CudaMemory, size: int) -> int:
        """Maps a window, and proves that both sides see the same memory. It blocks."""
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
        wanted = takewhile(lambda _: not self._revoked(), within_pieces(copy.moves))
        copies = (
            (self._pointer + window, base + arena, length) for window, arena, length in wanted
        )
        stream = self._copier.from_gpu if copy.to_arena else self._copier.to_gpu
        event = _checked(stream.begin, copies, not copy.to_arena)
        return partial(_checked, stream.wait, event)

    async def _unmap(self) -> None:
        self._control.close()
        try:
            # While it is mapped here, a dead engine's memory stays allocated.
            await self._copier.workers.run(self._copier.gpu.close, self._pointer)
        except CudaError as error:
            log.warning("cannot unmap a CUDA window: %s", error)


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except CudaError as error:
        raise CudaFailed(f"a GPU copy failed: {error}") from None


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
