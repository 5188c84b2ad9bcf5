"""Threads that move and hash bytes for the event loop. Tenants take turns at them.

Unlike the standard executor's, these are daemon threads: one stuck in a hung disk must not keep
the process from exiting.
"""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Whose work the running task does. The tasks that it starts inherit this.
TENANT: ContextVar[str] = ContextVar("tenant", default="")
log = logging.getLogger(__name__)

# Gets a job's result or its error, on the thread that ran it.
Then = Callable[[Any, Exception | None], None]


class Turns(Generic[T]):
    """A queue that serves its tenants round-robin, so that one's flood delays no other."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, deque[T]] = {}  # In turn order. None is empty.
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def put(self, tenant: Hashable, item: T) -> None:
        self._queues.setdefault(tenant, deque()).append(item)
        self._length += 1

    def put_back(self, tenant: Hashable, item: T) -> None:
        """Queues the item ahead of the tenant's other items."""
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


class Workers:
    """A fixed pool of threads, with one queue of jobs."""

    def __init__(self, name: str, threads: int) -> None:
        """Starts every thread now, so that no job can fail for lack of one, or starts none."""
        self.threads = threads
        self.pending = 0
        self.jobs = Turns[tuple[Callable[[], Any], Then]]()
        self._lock = threading.Lock()
        self._tickets: SimpleQueue[bool] = SimpleQueue()  # True is a job. False ends a thread.
        self._busy_since: list[float | None] = [None] * threads
        try:
            for slot in range(threads):
                threading.Thread(target=self._work, args=(slot,), name=name, daemon=True).start()
        except RuntimeError:
            for _ in range(threads):
                self._tickets.put(False)
            raise

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Cancelling the future does not stop the job: whoever owns its memory must await it."""
        future = asyncio.get_running_loop().create_future()
        self.submit(TENANT.get(), partial(function, *args), partial(settle, future))
        return future

    def submit(self, tenant: str, job: Callable[[], Any], then: Then) -> None:
        """Like `run`, from any thread and without the event loop."""
        with self._lock:
            self.pending += 1
            self.jobs.put(tenant, (job, then))
        self._tickets.put(True)

    def longest_job(self) -> float:
        """For how many seconds the oldest running job has run."""
        now = time.monotonic()
        return max((now - since for since in self._busy_since if since), default=0.0)

    def _work(self, slot: int) -> None:
        while self._tickets.get():
            try:
                self._do_next(slot)
            except Exception:  # The other jobs still need this thread.
                log.exception("internal error")

    def _do_next(self, slot: int) -> None:
        with self._lock:
            job, then = self.jobs.take()
        self._busy_since[slot] = time.monotonic()
        result = error = None
        try:
            result = job()
        except Exception as raised:
            error = raised
        self._busy_since[slot] = None
        with self._lock:
            self.pending -= 1
        then(result, error)


def settle(future: asyncio.Future[T], result: T, error: Exception | None = None) -> None:
    """Ends a future of the event loop's, from any thread."""
    with suppress(RuntimeError):  # The loop has closed.
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: asyncio.Future[T], result: T, error: Exception | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
