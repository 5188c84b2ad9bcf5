"""A client's windows: those that the caller opened, and those that stage all other buffers."""

import threading
from functools import partial

from tierd_client.batch import Bytes
from tierd_client.connection import Connection
from tierd_client.pipeline import Pipeline
from tierd_client.window import Window

SLOT_BYTES = 4 << 20  # A transfer's slots then stay in the processor's cache between two copies.
_DEPTH = 4
_POOL_BYTES = 128 << 20  # Slots open on demand, so only many transfers at once use all of this.


def host_pipeline(
    connection: Connection, block_bytes: int, pool_bytes: int | None = None
) -> Pipeline[Window]:
    """Slots in shared memory, for blocks of up to `block_bytes`. There are two at least."""
    pool_bytes = pool_bytes or _POOL_BYTES
    size = max(block_bytes, min(SLOT_BYTES, pool_bytes // _DEPTH))
    slots = max(2, min(pool_bytes // size, _POOL_BYTES // SLOT_BYTES))
    depth = min(slots, _DEPTH if size <= 2 * SLOT_BYTES else 2)
    return Pipeline(connection, partial(Window, size), size, slots, depth=depth)


class Staging:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._lent: list[Window] = []
        self._pipelines: dict[int, Pipeline[Window]] = {}

    def lend(self, window: Window) -> None:
        with self._lock:
            self._lent = [*(each for each in self._lent if each.usable), window]

    def find(self, buffer: Bytes) -> tuple[Window, int] | None:
        """The caller's window that `buffer` lies in, and its offset there."""
        address = buffer.ctypes.data
        for window in self._lent:
            if window.usable and 0 <= address - window.address <= window.size - len(buffer):
                return window, address - window.address
        return None

    def pipeline(self, block_bytes: int) -> Pipeline[Window]:
        size = max(SLOT_BYTES, 1 << (block_bytes - 1).bit_length())
        pipeline = self._pipelines.get(size)
        if pipeline is None or pipeline.inherited:
            with self._lock:
                if self._pipelines.get(size) is pipeline:
                    self._pipelines[size] = host_pipeline(self._connection, size)
        return self._pipelines[size]

    def close(self) -> None:
        for pipeline in list(self._pipelines.values()):
            pipeline.close()
        for window in self._lent:
            window.close()
