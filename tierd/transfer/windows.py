"""Opens the kind of window that a client asks for. CUDA is touched only once one asks for it."""

import asyncio
from uuid import UUID

from tierd.core.errors import CudaFailed, Invalid
from tierd.runtime import cuda, metrics
from tierd.transfer.base import Window
from tierd.transfer.gpu import GpuCopier, GpuWindow
from tierd.transfer.host import Copier, HostWindow
from tierd.transfer.memfd import map_memfd
from tierd.transfer.page_lock import PageLock
from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire


class Windows:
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
        return list(self._gpus)

    async def open(self, request: pb.AddWindow, fd: int) -> Window:
        if not 0 < request.size <= wire.MAX_WINDOW_BYTES:
            raise Invalid(f"a window has 1 byte to 64Gi, not {request.size} bytes")
        if not request.HasField("cuda"):
            mapping = await self.copier.mappers.run(map_memfd, fd, request.size)
            return HostWindow(self.copier, mapping, request.fallback)
        memory = request.cuda
        if (len(memory.gpu_uuid), len(memory.ipc_handle)) != (16, cuda.IPC_HANDLE_BYTES):
            raise Invalid("gpu_uuid has 16 bytes, and ipc_handle 64")
        if memory.pattern == memory.pattern[::-1]:
            raise Invalid("the pattern must differ from its reverse")
        control = map_memfd(fd, 0)
        try:
            copier = await self._gpu(memory.gpu_uuid)
            pointer = await copier.workers.run(copier.open, memory, request.size)
        except Exception as error:
            control.close()  # The traceback would keep its descriptor until a collection.
            if isinstance(error, cuda.CudaError):
                raise CudaFailed(f"the daemon cannot use the window: {error}") from None
            raise
        return GpuWindow(copier, control, pointer, request.size)

    async def _gpu(self, uuid: bytes) -> GpuCopier:
        async with self._opening:
            if uuid not in self._gpus:
                visible = await self.copier.mappers.run(cuda.gpu_uuids)
                if uuid not in visible:
                    raise CudaFailed(f"the daemon cannot see GPU-{UUID(bytes=uuid)}")
                ordinal, address = visible.index(uuid), self.copier.arena_address
                self._gpus[uuid] = await self.copier.mappers.run(GpuCopier, ordinal, address)
        await self.page_lock.start(self._gpus[uuid].gpu)
        return self._gpus[uuid]
