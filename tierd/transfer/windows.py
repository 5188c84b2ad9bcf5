"""Opens the kind of window that a client asks for."""

import asyncio

from tierd.errors import CudaFailed, Invalid
from tierd.transfer.base import Window
from tierd.transfer.host import Copier, HostWindow
from tierd.transfer.memfd import map_memfd
from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire


class Windows:
    def __init__(self, copier: Copier) -> None:
        self.copier = copier
        self.open_gpus: list[bytes] = []

    async def open(self, request: pb.AddWindow, fd: int) -> Window:
        if not 0 < request.size <= wire.MAX_WINDOW_BYTES:
            raise Invalid(f"a window has 1 byte to 64Gi, not {request.size} bytes")
        if request.HasField("cuda"):
            raise CudaFailed("this daemon takes no CUDA windows")
        return HostWindow(self.copier, await asyncio.to_thread(map_memfd, fd, request.size))
