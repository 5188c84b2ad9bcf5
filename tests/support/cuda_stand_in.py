"""A stand-in for the CUDA driver, for machines with no GPU. As a script, it runs `tierd` on it.

GPU memory is files in a folder. Copies are delayed until someone waits for them, and a call that
breaks one of the real driver's rules gets the real error. The file `cuda-ROLE` in the folder lists
the calls that fail, and the other faults, for the engine or the daemon.
"""

import ctypes
import inspect
import itertools
import mmap
import os
import sys
import threading
import time
import uuid
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from cuda.bindings import driver as real

GPUS = [b"a" * 16, b"b" * 16]
FREE_BYTES = 8 << 30
_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")


class Failure(Exception):
    pass


class StandInDriver:
    def __init__(self, folder, role):
        self.folder, self.role = Path(folder), role
        self.locked = {}  # host address to size
        self._memory = {}  # GPU pointer to (path, mapping, GPU)
        self._pointers = itertools.count(1 << 60, 1 << 40)  # never a valid host address
        self._thread = threading.local()
        self._copying = threading.Lock()

    def __getattr__(self, name):
        """Types and flags are the real binding's, and so is each function's signature."""
        return partial(self._call, name) if name.startswith("cu") else getattr(real, name)

    def faults(self):
        path = self.folder / f"cuda-{self.role}"
        return path.read_text().split() if path.exists() else []

    def host_address(self, pointer):
        """Where an allocation's bytes lie in this process. A host address is returned as it is."""
        if pointer not in self._memory:
            return pointer
        return ctypes.addressof(ctypes.c_char.from_buffer(self._memory[pointer][1]))

    def _call(self, name, *arguments):
        inspect.signature(getattr(real, name)).bind(*arguments)
        try:
            if name in self.faults():
                raise Failure("NOT_SUPPORTED")
            if not name.startswith(_NO_CONTEXT) and not self._contexts:
                raise Failure("INVALID_CONTEXT")
            return (real.CUresult.CUDA_SUCCESS, *(getattr(self, f"_{name}")(*arguments) or ()))
        except Failure as failure:
            return (getattr(real.CUresult, f"CUDA_ERROR_{failure}"),)

    @property
    def _contexts(self):
        return self._thread.__dict__.setdefault("contexts", [])

    @property
    def _gpus(self):
        return (
            GPUS[::-1]
            if "reversed" in self.faults()
            else GPUS[: 1 if "one-gpu" in self.faults() else 2]
        )

    def _cuInit(self, flags):
        pass

    def _cuDriverGetVersion(self):
        return (13000,)

    def _cuDeviceGetCount(self):
        return (len(self._gpus),)

    def _cuDeviceGet(self, ordinal):
        return (self._gpus[ordinal],)

    def _cuDeviceGetUuid(self, device):
        return (SimpleNamespace(bytes=device),)

    def _cuDevicePrimaryCtxRetain(self, device):
        return (device,)

    def _cuCtxPushCurrent(self, context):
        self._contexts.append(context)

    def _cuCtxPopCurrent(self):
        return (self._contexts.pop(),)

    def _cuMemGetInfo(self):
        return (100 << 20 if "full" in self.faults() else FREE_BYTES), FREE_BYTES

    def _cuMemAlloc(self, size):
        path = (
            self.folder / f"gpu-{self._contexts[-1][:1].decode()}-{os.getpid()}-{uuid.uuid4().hex}"
        )
        path.write_bytes(bytes(size))
        return self._map(path)

    def _cuMemFree(self, pointer):
        path = self._memory.pop(pointer)[0]
        assert not path.with_suffix(".open").exists(), "freed while the daemon has it mapped"
        path.unlink()

    def _cuIpcGetMemHandle(self, pointer):
        handle, name = real.CUipcMemHandle(), self._memory[pointer][0].name.encode()
        ctypes.memmove(handle.getPtr(), name.ljust(64, b"\0"), 64)
        return (handle,)

    def _cuIpcOpenMemHandle(self, handle, flags):
        path = self.folder / ctypes.string_at(handle.getPtr(), 64).rstrip(b"\0").decode()
        if not path.is_file() or flags != real.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS:
            raise Failure("INVALID_VALUE")
        _, gpu, exporter, _ = path.name.split("-")
        if int(exporter) == os.getpid() or gpu.encode() != self._contexts[-1][:1]:
            raise Failure("INVALID_CONTEXT")
        path.with_suffix(".open").touch()
        return self._map(
            path, mmap.ACCESS_COPY if "one-way" in self.faults() else mmap.ACCESS_WRITE
        )

    def _cuIpcCloseMemHandle(self, pointer):
        self._memory.pop(pointer)[0].with_suffix(".open").unlink()

    def _cuMemGetAddressRange(self, pointer):
        return pointer, len(self._memory[pointer][1])

    def _cuMemHostRegister(self, address, size, flags):
        if any(start < address + size and address < start + n for start, n in self.locked.items()):
            raise Failure("HOST_MEMORY_ALREADY_REGISTERED")
        self.locked = {**self.locked, address: size}

    def _cuMemHostUnregister(self, address):
        self.locked = {start: size for start, size in self.locked.items() if start != address}

    def _cuStreamCreate(self, flags):
        return ([],)

    def _cuEventCreate(self, flags):
        return ([],)

    def _cuStreamDestroy(self, stream):
        assert not stream

    def _cuEventDestroy(self, event):
        pass

    def _cuMemcpyHtoDAsync(self, pointer, address, size, stream):
        stream.append(
            partial(ctypes.memmove, self._gpu(pointer, size), self._host(address, size), size)
        )

    def _cuMemcpyDtoHAsync(self, address, pointer, size, stream):
        stream.append(
            partial(ctypes.memmove, self._host(address, size), self._gpu(pointer, size), size)
        )

    def _cuEventRecord(self, event, stream):
        event[:] = stream, list(stream)

    def _cuEventSynchronize(self, event):
        time.sleep(0.002)
        while "stall" in self.faults():
            (self.folder / f"stalled-{threading.get_ident()}").touch()
            time.sleep(0.01)
        stream, earlier = event
        if "count-queued" in self.faults():
            with (self.folder / "queued").open("a") as file:
                print(sum(copy.args[2] for copy in list(stream)), file=file)
        with self._copying:
            while stream and stream[0] in earlier:
                stream.pop(0)()

    def _cuStreamSynchronize(self, stream):
        self._cuEventSynchronize((stream, list(stream)))

    def _map(self, path, access=mmap.ACCESS_WRITE):
        with path.open("r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=access)
        self._memory[pointer := next(self._pointers)] = path, mapping, self._contexts[-1]
        return (pointer,)

    def _gpu(self, pointer, size):
        base, offset = pointer >> 40 << 40, pointer % (1 << 40)
        _, mapping, gpu = self._memory.get(base, (None, b"", None))
        if offset + size > len(mapping) or gpu != self._contexts[-1]:
            raise Failure("INVALID_VALUE")
        return ctypes.addressof(ctypes.c_char.from_buffer(mapping, offset))

    def _host(self, address, size):
        if any(start <= address < start + n < address + size for start, n in self.locked.items()):
            raise Failure("INVALID_VALUE")  # it leaves the range that was locked
        return address


if __name__ == "__main__":
    from tierd.cli.main import main
    from tierd.transfer import gpu

    gpu.LOCK_RANGE_BYTES = 4 << 20  # so that a small arena has several
    sys.modules["cuda.bindings.driver"] = StandInDriver(os.environ["STAND_IN_FOLDER"], "daemon")
    sys.exit(main())
