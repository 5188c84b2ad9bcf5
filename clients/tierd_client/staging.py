"""A client's windows: those that the caller opened, and those that stage all other buffers."""

import threading
import weakref
from functools import partial

from tierd_client.background import cleaner
from tierd_client.batch import Bytes
from tierd_client.connection import Connection
from tierd_client.pipeline import Pipeline
from tierd_client.window import Window

SLOT_BYTES = 4 << 20  # A transfer's slots then stay in the processor's cache between two copies.
_DEPTH = 4  # slots for one transfer
_POOL_BYTES = 128 << 20  # Slots open on demand, so only many threads at once use all of this.


def host_pipeline(
    connection: Connection, block_bytes: int, window_bytes: int | None = None
) -> Pipeline[Window]:
    """An adapter's slots in shared memory, for blocks of up to `block_bytes`."""
    size = (window_bytes or _POOL_BYTES) // _DEPTH
    if connection.options.socket_path and not connection.options.grpc_only:
        size = min(size, SLOT_BYTES)  # Otherwise each slot is a gRPC call, and large ones win.
    size = max(size, block_bytes)
    return Pipeline(connection, partial(Window, size), size, _DEPTH)


class Staging:
    """The client and each of its `Blocks` keep this. With the last of them, the connection ends."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._lent: list[weakref.ref[Window]] = []
        self._pipelines: dict[int, Pipeline[Window]] = {}
        cleaner.when_dropped(self, partial(_close, connection, self._pipelines))

    def lend(self, size: int) -> Window:
        handed = (window := Window(size)).hand_out()
        with self._lock:
            self._lent = [*(each for each in self._lent if each()), weakref.ref(window)]
        return handed

    def find(self, buffer: Bytes) -> tuple[Window, int] | None:
        """The caller's window that `buffer` lies in, and its offset there."""
        address, size = buffer.ctypes.data, len(buffer)
        for reference in self._lent:
            window = reference()
            if window and window.usable and 0 <= address - window.address <= window.size - size:
                return window, address - window.address
        return None

    def pipeline(self, block_bytes: int) -> Pipeline[Window]:
        least = SLOT_BYTES * (2 if self._connection.options.grpc_only else 1)
        size = max(least, 1 << (block_bytes - 1).bit_length())
        pipeline = self._pipelines.get(size)
        if pipeline is None or pipeline.inherited:
            with self._lock:
                if self._pipelines.get(size) is pipeline:
                    depth = _DEPTH if size <= 2 * SLOT_BYTES else 2
                    slots = max(depth, _POOL_BYTES // max(size, 4 << 20))
                    self._pipelines[size] = Pipeline(
                        self._connection, partial(Window, size), size, slots, depth=depth
                    )
        return self._pipelines[size]

    def close(self) -> None:
        for reference in self._lent:
            if window := reference():
                window.close()
        _close(self._connection, self._pipelines)


def _close(connection: Connection, pipelines: dict[int, Pipeline[Window]]) -> None:
    for pipeline in list(pipelines.values()):
        pipeline.close()
    connection.close()
