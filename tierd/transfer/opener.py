"""Checks and maps the windows that clients attach, in host memory or on a GPU.

The daemon does not load CUDA until a client asks for a GPU window.
"""

import asyncio
import errno
import fcntl
import mmap
import os
from uuid import UUID

from tierd.core.errors import CudaFailed, Invalid, OverLimit
from tierd.runtime import cuda, metrics
from tierd.transfer.gpu import GpuCopier, GpuWindow, PageLock
from tierd.transfer.windows import Copier, HostWindow, Window
from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire

_GET_SEALS, _SEAL_SHRINK = 1034, 2  # conda's Python is built without these constants.


class Windows:
    """Opens windows, and owns what they share: the copiers and the arena's page lock."""

    def __init__(self, copier: Copier, arena_size: int) -> None:
        self.page_lock = PageLock(copier.arena_address, arena_size, copier.mappers)
        self.copier = copier
        self._gpus: dict[bytes, GpuCopier] = {}
        self._opening = asyncio.Lock()
        metrics.PAGE_LOCKED_BYTES.set_function(lambda: self.page_lock.locked_bytes)
        metrics.QUEUE_DEPTH.labels("gpu_copy").set_function(
            lambda: sum(each.workers.pending for each in list(self._gpus.values()))
        )

    @property
    def open_gpus(self) -> list[bytes]:
        """The UUIDs of the GPUs on which the daemon already has a context."""
        return list(self._gpus)

    async def open(self, request: pb.AddWindow, fd: int) -> Window:
        """Maps the requested window. The memfd `fd` holds its control page, and any host bytes."""
        if not 0 < request.size <= wire.MAX_WINDOW_BYTES:
            raise Invalid(f"a window has 1 byte to 64Gi, not {request.size} bytes")
        if not request.HasField("cuda"):
            mapping = await self.copier.mappers.run(_map_memfd, fd, request.size)
            return HostWindow(self.copier, mapping, request.fallback)
        memory = request.cuda
        if (len(memory.gpu_uuid), len(memory.ipc_handle)) != (16, cuda.IPC_HANDLE_BYTES):
            raise Invalid("gpu_uuid has 16 bytes, and ipc_handle 64")
        if memory.pattern == memory.pattern[::-1]:
            raise Invalid("the pattern must differ from its reverse")
        control = _map_memfd(fd, 0)
        try:
            copier = await self._gpu(memory.gpu_uuid)
            pointer = await copier.workers.run(copier.open, memory, request.size)
        except Exception as error:
            control.close()  # Otherwise the traceback keeps it open until garbage collection.
            if isinstance(error, cuda.CudaError):
                raise CudaFailed(f"the daemon cannot use the window: {error}") from None
            raise
        return GpuWindow(copier, control, pointer, request.size)

    async def _gpu(self, uuid: bytes) -> GpuCopier:
        """Returns the copier of a GPU, and creates it on first use."""
        async with self._opening:
            if uuid not in self._gpus:
                visible = await self.copier.mappers.run(cuda.gpu_uuids)
                if uuid not in visible:
                    raise CudaFailed(f"the daemon cannot see GPU-{UUID(bytes=uuid)}")
                ordinal, address = visible.index(uuid), self.copier.arena_address
                self._gpus[uuid] = await self.copier.mappers.run(GpuCopier, ordinal, address)
        await self.page_lock.start(self._gpus[uuid].gpu)
        return self._gpus[uuid]


def _map_memfd(fd: int, size: int) -> mmap.mmap:
    """Maps a memfd's control page and `size` more bytes, and faults them in. It blocks.

    It first checks that the client cannot use the memfd to crash the daemon or to spend its memory.
    """
    length = wire.CONTROL_BYTES + size
    try:
        # Shrinking the file, or punching a hole in huge pages, would SIGBUS the daemon.
        if not fcntl.fcntl(fd, _GET_SEALS) & _SEAL_SHRINK:
            raise Invalid("the memfd is not sealed against shrinking: add F_SEAL_SHRINK")
        if os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
            raise Invalid("the memfd is on huge pages: create it without MFD_HUGETLB")
        stat = os.fstat(fd)
        if stat.st_size < length:
            raise Invalid(f"the memfd has {stat.st_size} bytes, but the window needs {length}")
        # Pages are billed to the container that first touches them.
        if stat.st_blocks * 512 < length:
            raise Invalid("the memfd's pages are not allocated: map it with MAP_POPULATE first")
        return mmap.mmap(fd, length, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            raise OverLimit(
                f"the daemon has no descriptors or address space left for a window: {error}"
            ) from None
        raise Invalid(f"the descriptor is not a writable, sealed memfd: {error}") from None
