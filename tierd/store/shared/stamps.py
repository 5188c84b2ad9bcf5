"""The order in which the shared tier evicts: chains by last use, and each from its tail.

Every node stamps what it writes and uses, a microsecond lower for each block down the chain. A
stamp is the time, but never less than an earlier one. Otherwise a node whose clock has gone back
would evict its new blocks first.
"""

import time
from collections import deque

import numpy as np

from tierd.core.blocks import Handles, microseconds
from tierd.core.columns import column
from tierd.index.node import QUEUED_FOR_SHARED, Namespace, NodeIndex
from tierd.v1 import wire

_FRESH = 5_000_000  # microseconds; a chain is stamped again no sooner
_MAX_TOUCHES = 64  # chains waiting; they are only hints


class Stamps:
    def __init__(self, index: NodeIndex) -> None:
        self.of = column(np.int64, index.length)
        self.touches: deque[tuple[Namespace, list[bytes], int]] = deque(maxlen=_MAX_TOUCHES)
        self._index = index
        self._origin = 0  # The stamps' clock, less the monotonic one.

    def go_on_from(self, stamp: int) -> int:
        """Moves the stamps' clock up to `stamp` if it is behind. Returns the clock."""
        steady = time.monotonic_ns() // 1000
        self._origin = max(self._origin, stamp - steady)
        return self._origin + steady

    def stored(self, namespace: Namespace, chain: Handles) -> None:
        """A chain that grows is in use, back to its head."""
        top = self.go_on_from(microseconds())
        if parent := int(self._index.parent[chain[0]]):
            if self.of[parent] < top - _FRESH:
                self.used(namespace, self._path_to(parent), force=True)
            top = int(self.of[parent]) - 1
        self.of[chain] = top - np.arange(len(chain))
        if self._index.has(chain, QUEUED_FOR_SHARED).any():  # perhaps in flight, with an old stamp
            self.touches.append((namespace, self._index.keys(chain), top))

    def used(self, namespace: Namespace, chain: Handles, force: bool = False) -> None:
        now = self.go_on_from(microseconds())
        if len(chain) and (force or self.of[chain[-1]] < now - _FRESH):
            self.of[chain] = now - np.arange(len(chain))
            self.touches.append((namespace, self._index.keys(chain), now))

    def _path_to(self, block: int) -> Handles:
        parent_of, path = self._index.parent.data, [block]
        while (block := parent_of[block]) and len(path) < wire.MAX_KEYS:
            path.append(block)
        return np.array(path[::-1], np.int64)
