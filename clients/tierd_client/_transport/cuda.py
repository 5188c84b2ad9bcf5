"""Windows for blocks on a GPU, by CUDA IPC or through host memory. This module needs no torch."""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal

from tierd.runtime.cuda import ALLOCATION_BYTES, CONTEXT_BYTES, CudaError, Gpu, Stream
from tierd.v1 import attach_pb2 as pb
from tierd_client._transport.session import Connection, Session
from tierd_client._transport.windows import Window
from tierd_client.errors import CudaUnavailable, Refused

log = logging.getLogger("tierd_client")

Mode = Literal["auto", "ipc", "host"]
WINDOW_BYTES = 256 << 20
SLOTS = 3  # One is on the bus, one is queued behind it, and the engine works on the third.
_PATTERN_BYTES = 256


def slot_layout(block_bytes: int, window_bytes: int | None) -> tuple[int, int]:
    """Returns the size of a slot, and how many there are."""
    window_bytes = window_bytes or WINDOW_BYTES
    count = max(1, min(SLOTS, window_bytes // block_bytes))
    size = window_bytes // count
    if size > ALLOCATION_BYTES:  # The driver would round it up, past the budget.
        size -= size % ALLOCATION_BYTES
    return max(size, block_bytes), count


def ipc_bytes(window_bytes: int | None) -> int:
    """Returns the GPU memory that mode `ipc` takes: the window, and the daemon's context."""
    return CONTEXT_BYTES + (window_bytes or WINDOW_BYTES)


class GpuWindow(Window):
    """A slot that the engine gathers into and scatters from, at `pointer` on the GPU."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu = gpu
        # This bypasses torch's allocator, whose memory may have no IPC handle.
        self.pointer = gpu.allocate(size)
        try:
            super().__init__(size)
        except BaseException:
            gpu.free(self.pointer)
            raise

    def _free(self) -> None:
        with suppress(CudaError):  # The context may be gone, and the memory with it.
            self.gpu.free(self.pointer)
        super()._free()


class IpcWindow(GpuWindow):
    """A GPU slot that the daemon maps itself, by CUDA IPC.

    Attaching overwrites its first bytes with a test pattern, which the daemon must reverse.
    """

    def __init__(self, gpu: Gpu, size: int, on_failure: Callable[[CudaUnavailable], None]) -> None:
        super().__init__(gpu, size)
        self._on_failure = on_failure
        self._unproven: bytes | None = None

    def attach(self, session: Session) -> str:
        try:
            id = super().attach(session)
            if not self._unproven or self._read_pattern() == self._unproven[::-1]:
                self._unproven = None
                return id
            failure = CudaUnavailable("the test pattern came back wrong", reason="pattern")
        except CudaError as error:
            failure = CudaUnavailable(f"cannot export the window: {error}", reason="export")
        except Refused as error:
            if error.reason != "cuda":
                raise
            failure = CudaUnavailable(str(error), reason="daemon")
        self.revoke()
        self._on_failure(failure)
        raise failure

    def _read_pattern(self) -> bytes:
        with closing(Stream(self.gpu)) as stream:
            return stream.read(self.pointer, _PATTERN_BYTES)

    def _host_bytes(self) -> int:
        return 0

    def _offer(self) -> pb.AddWindow:
        self._unproven = secrets.token_bytes(_PATTERN_BYTES)
        with closing(Stream(self.gpu)) as stream:
            stream.write(self.pointer, self._unproven)
        handle = self.gpu.export(self.pointer)
        memory = pb.CudaMemory(gpu_uuid=self.gpu.uuid, ipc_handle=handle, pattern=self._unproven)
        return pb.AddWindow(size=self.size, cuda=memory)


class BounceWindow(GpuWindow):
    """A GPU slot that the client copies to and from a page-locked memfd, which the daemon maps."""

    def __init__(self, gpu: Gpu, size: int, fallback: str) -> None:
        self._locked = False
        self._fallback = fallback
        super().__init__(gpu, size)

    def page_lock(self) -> None:
        self.gpu.page_lock(self.address, self.size)
        self._locked = True

    def _offer(self) -> pb.AddWindow:
        return pb.AddWindow(size=self.size, fallback=self._fallback)

    def _free(self) -> None:
        if self._locked:
            with suppress(CudaError):
                self.gpu.page_unlock(self.address)
        super()._free()


class GpuWindows:
    """Opens one GPU's windows in the mode that was asked for. `auto` is `ipc` until that fails."""

    def __init__(
        self, connection: Connection, ordinal: int, mode: Mode, size: int, count: int
    ) -> None:
        self.mode = "host" if mode == "host" else "ipc"
        self._forced = mode != "auto"
        self._fallback = ""
        self._connection = connection
        self._size, self._count = size, count
        self._opening, self._warned = threading.Lock(), threading.Lock()
        self._proven: Session | None = None
        try:
            self._gpu = Gpu(ordinal)
        except CudaError as error:
            raise CudaUnavailable(str(error)) from None

    def open(self) -> GpuWindow:
        """Opens a window. Only one opens at a time, so the first shows whether CUDA IPC works."""
        try:
            with self._opening:
                if self.mode == "ipc":
                    try:
                        return self._open_ipc()
                    except CudaUnavailable as error:
                        if self._forced:
                            raise
                        self._fall_back(error)
                return self._open_host()
        except CudaError as error:
            raise CudaUnavailable(f"cannot open a window in mode {self.mode}: {error}") from None

    def _fall_back(self, error: CudaUnavailable) -> None:
        if not self._forced and self._warned.acquire(blocking=False):
            self._fallback, self.mode = error.reason, "host"
            log.warning("tierd: GPU blocks go through host memory, which is slower: %s", error)

    def _open_ipc(self) -> IpcWindow:
        if not self._connection.options.socket_path:
            raise CudaUnavailable("CUDA IPC needs the daemon's Unix socket, not TCP", reason="tcp")
        session = self._connection.session(grace=False)
        if not self._forced and self._proven is not session:
            self._check_memory(session)
        window = IpcWindow(self._gpu, self._size, self._fall_back)
        try:
            window.attach(session)
        except BaseException:
            window.close()
            raise
        self._proven = session
        return window

    def _check_memory(self, session: Session) -> None:
        needed, free = ipc_bytes(self._size * self._count), self._gpu.free_bytes()
        if free < needed and self._gpu.uuid not in session.greeting().open_gpus:
            raise CudaUnavailable(
                f"the GPU has {free >> 20} MiB free, but the daemon's context and the window "
                f"need {needed >> 20} MiB",
                reason="memory",
            )

    def _open_host(self) -> BounceWindow:
        window = BounceWindow(self._gpu, self._size, self._fallback)
        try:
            window.page_lock()
        except CudaError:
            if self._forced:
                window.close()
                raise
            # In mode auto, pageable memory still works.
        return window
