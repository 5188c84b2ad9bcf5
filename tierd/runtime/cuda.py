"""Wraps the CUDA driver calls that the daemon and the client make. Importing it needs no GPU."""

import ctypes
import functools
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

IPC_HANDLE_BYTES = 64
ALLOCATION_BYTES = 2 << 20  # Smaller allocations share a block, which a handle exports whole.
CONTEXT_BYTES = 640 << 20  # A process takes this much of a GPU before it allocates anything.


class CudaError(Exception):
    """A driver call failed, or the driver or its Python bindings are missing."""


@functools.cache
def _driver() -> Any:
    try:
        driver = importlib.import_module("cuda.bindings.driver")
        (status,) = driver.cuInit(0)
    except ImportError:
        raise CudaError("cuda-bindings is not installed: install tierd's cuda extra") from None
    except RuntimeError as error:
        raise CudaError(f"the NVIDIA driver is not available: {error}") from None
    if status:
        raise CudaError(f"cuInit: {status.name}")
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *values = getattr(_driver(), name)(*arguments)
    if status:
        raise CudaError(f"{name}: {status.name}")
    return values[0] if len(values) == 1 else values


def driver_version() -> str:
    major, minor = divmod(_call("cuDriverGetVersion") // 10, 100)
    return f"{major}.{minor}"


def gpu_uuids() -> list[bytes]:
    """Lists the visible GPUs by ordinal. Ordinals differ between pods, so messages carry UUIDs."""
    devices = (_call("cuDeviceGet", ordinal) for ordinal in range(_call("cuDeviceGetCount")))
    return [bytes(_call("cuDeviceGetUuid", device).bytes) for device in devices]


class Gpu:
    """One GPU's primary context, which torch also uses. Any thread may call any method."""

    def __init__(self, ordinal: int) -> None:
        self.uuid = gpu_uuids()[ordinal]
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal))

    def free_bytes(self) -> int:
        return int(self.call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> int:
        return int(self.call("cuMemAlloc", -(-size // ALLOCATION_BYTES) * ALLOCATION_BYTES))

    def free(self, pointer: int) -> None:
        self.call("cuMemFree", pointer)

    def export(self, pointer: int) -> bytes:
        handle = self.call("cuIpcGetMemHandle", pointer)
        return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)

    def open(self, exported: bytes) -> int:
        handle = _driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), exported, IPC_HANDLE_BYTES)
        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return int(self.call("cuIpcOpenMemHandle", handle, flags))

    def bytes_from(self, pointer: int) -> int:
        """Returns how many bytes of its allocation lie at and after `pointer`."""
        base, size = self.call("cuMemGetAddressRange", pointer)
        return int(base) + int(size) - pointer

    def close(self, pointer: int) -> None:
        self.call("cuIpcCloseMemHandle", pointer)

    def page_lock(self, address: int, size: int) -> None:
        """Locks host memory for all GPUs. One copy cannot span two separately locked ranges."""
        self.call("cuMemHostRegister", address, size, _driver().CU_MEMHOSTREGISTER_PORTABLE)

    def page_unlock(self, address: int) -> None:
        self.call("cuMemHostUnregister", address)

    def call(self, name: str, *arguments: Any) -> Any:
        """Calls the driver in this GPU's context."""
        with self.current():
            return _call(name, *arguments)

    @contextmanager
    def current(self) -> Iterator[None]:
        # The context is pushed and popped because an engine's thread may have another GPU current.
        _call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent")


class Stream:
    """A queue of copies that waits for no other stream. Several threads may use it at once."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._spare_events: list[Any] = []
        with gpu.current():
            self._stream = _call("cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING)

    def copy(self, moves: Iterable[tuple[int, int, int]], to_gpu: bool) -> None:
        """Copies each (GPU pointer, host address, length). No copy outlasts this call."""
        self.wait(self.begin(moves, to_gpu))

    def begin(self, moves: Iterable[tuple[int, int, int]], to_gpu: bool) -> Any:
        """Queues the copies, and returns an event for `wait`. If it raises, no copy is running."""
        with self._gpu.current():
            done = self._event()
            try:
                for pointer, address, length in moves:
                    if to_gpu:
                        _call("cuMemcpyHtoDAsync", pointer, address, length, self._stream)
                    else:
                        _call("cuMemcpyDtoHAsync", address, pointer, length, self._stream)
                _call("cuEventRecord", done, self._stream)
            except BaseException:
                self._spare_events.append(done)
                _call("cuStreamSynchronize", self._stream)
                raise
        return done

    def wait(self, done: Any) -> None:
        self._gpu.call("cuEventSynchronize", done)
        self._spare_events.append(done)

    def write(self, pointer: int, data: bytes) -> None:
        source = ctypes.create_string_buffer(data, len(data))
        self.copy([(pointer, ctypes.addressof(source), len(data))], to_gpu=True)

    def read(self, pointer: int, size: int) -> bytes:
        target = ctypes.create_string_buffer(size)
        self.copy([(pointer, ctypes.addressof(target), size)], to_gpu=False)
        return target.raw

    def close(self) -> None:
        with self._gpu.current():
            while self._spare_events:
                _call("cuEventDestroy", self._spare_events.pop())
            _call("cuStreamDestroy", self._stream)

    def _event(self) -> Any:
        try:
            return self._spare_events.pop()
        except IndexError:
            flags = _driver().CUevent_flags  # A wait for a blocking event sleeps and does not spin.
            return _call(
                "cuEventCreate", flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
            )
