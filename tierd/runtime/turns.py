"""A queue at which tenants take turns."""

from collections import deque
from collections.abc import Hashable
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")

# Whose work the running task does. The tasks that it starts inherit this.
TENANT: ContextVar[str] = ContextVar("tenant", default="")


class Turns(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[T]] = {}  # next turn first; none is empty
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def put(self, tenant: Hashable, item: T) -> None:
        self._queues.setdefault(tenant, deque()).append(item)
        self._length += 1

    def put_back(self, tenant: Hashable, item: T) -> None:
        """Ahead of the tenant's own items."""
        self._queues.setdefault(tenant, deque()).appendleft(item)
        self._length += 1

    def take(self) -> T:
        queue = self._queues.pop(tenant := next(iter(self._queues)))
        item = queue.popleft()
        if queue:
            self._queues[tenant] = queue
        self._length -= 1
        return item

    def others_wait(self, tenant: Hashable) -> bool:
        return len(self._queues) > (tenant in self._queues)
