"""Threads that move and hash bytes for the event loop. Tenants take turns at them.

Unlike the standard executor's, these are daemon threads: one stuck in a hung disk must not keep
the process from exiting.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from tierd.turns import TENANT, Turns

T = TypeVar("T")


class Workers:
    def __init__(self, name: str, threads: int) -> None:
        self.threads = threads
        self.pending = 0
        self.jobs = Turns[tuple[asyncio.Future[Any], Callable[..., Any], Any]]()
        self._lock = threading.Lock()
        self._tickets: SimpleQueue[None] = SimpleQueue()  # one for each job
        self._busy_since: list[float | None] = [None] * threads
        for slot in range(threads):
            threading.Thread(target=self._work, args=(slot,), name=name, daemon=True).start()

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Cancelling the future does not stop the job: whoever owns its memory must await it."""
        future = asyncio.get_running_loop().create_future()
        self.pending += 1
        with self._lock:
            self.jobs.put(TENANT.get(), (future, function, args))
        self._tickets.put(None)
        return future

    def longest_job(self) -> float:
        """For how many seconds the oldest running job has run."""
        now = time.monotonic()
        return max((now - since for since in self._busy_since if since), default=0.0)

    def _work(self, slot: int) -> None:
        while True:
            self._do(slot, *self._next())

    def _next(self) -> tuple[asyncio.Future[Any], Callable[..., Any], Any]:
        self._tickets.get()
        with self._lock:
            return self.jobs.take()

    def _do(
        self, slot: int, future: asyncio.Future[Any], function: Callable[..., Any], args: Any
    ) -> None:
        self._busy_since[slot] = time.monotonic()
        result = error = None
        try:
            result = function(*args)
        except Exception as raised:
            error = raised
        self._busy_since[slot] = None
        with suppress(RuntimeError):  # the loop has closed
            future.get_loop().call_soon_threadsafe(self._finish, future, result, error)

    def _finish(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self.pending -= 1
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
