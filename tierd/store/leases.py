"""The brief holds that keep promoted blocks in RAM until their get.

They are a courtesy: when nothing else can be evicted, the oldest gives way.
"""

import time
from collections import deque
from typing import NamedTuple

import numpy as np

from tierd.core.blocks import Handles, distinct
from tierd.core.columns import column
from tierd.index.engines import Engine
from tierd.index.node import Namespace, NodeIndex
from tierd.store.level import Level

_MAX_QUEUED = 1 << 20


class _Lease(NamedTuple):
    number: int
    handles: Handles  # of which some may have ended, or passed to a later lease
    expiry: float
    engine: Engine | None
    tenant: int


class Leases:
    def __init__(self, ram: Level, index: NodeIndex, seconds: float) -> None:
        self.held_bytes = 0
        self._ram = ram
        self._index = index
        self._seconds = seconds
        self._number = column(np.uint32, index.length)  # of the block's lease, or 0
        self._last_number = 0
        self._queue: deque[_Lease] = deque()
        self._queued = 0
        ram.on_all_held = self._give_way

    def add(self, namespace: Namespace, handles: Handles, engine: Engine | None) -> None:
        handles = handles[distinct(handles)]
        new = handles[self._number[handles] == 0]
        self._ram.hold(new)
        self.held_bytes += int(self._index.stride[new].sum())
        self._number[handles] = self._last_number = self._last_number % 0xFFFF_FFFF + 1
        self._queue.append(
            _Lease(
                self._last_number,
                handles,
                time.monotonic() + self._seconds,
                engine,
                namespace.tenant,
            )
        )
        self._queued += len(handles)
        while self._queued > _MAX_QUEUED:
            self._end_queued(0)

    def end(self, handles: Handles) -> None:
        if self.held_bytes and len(handles := handles[self._number[handles] != 0]):
            handles = handles[distinct(handles)]
            self._number[handles] = 0
            self.held_bytes -= int(self._index.stride[handles].sum())
            self._ram.release(handles)

    def end_all_of(self, engine: Engine) -> None:
        for lease in self._queue:
            if lease.engine is engine:
                self._end(lease)

    def expire(self) -> None:
        now = time.monotonic()
        while self._queue and self._queue[0].expiry <= now:
            self._end_queued(0)

    def _give_way(self, tenant: int) -> bool:
        at = next((at for at, lease in enumerate(self._queue) if lease.tenant == tenant), None)
        if at is not None:
            self._end_queued(at)
        return at is not None

    def _end_queued(self, at: int) -> None:
        lease = self._queue[at]
        del self._queue[at]
        self._queued -= len(lease.handles)
        self._end(lease)

    def _end(self, lease: _Lease) -> None:
        self.end(lease.handles[self._number[lease.handles] == lease.number])
