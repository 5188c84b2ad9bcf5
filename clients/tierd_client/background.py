"""Threads that work in the background, and the cleanup of what is dropped without `close`.

The garbage collector runs a finalizer on any thread, under whatever lock that thread holds. So a
dropped object is only put on a queue, and a thread of its own closes it.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from tierd_client.errand import shielded
from tierd_client.errors import OutOfResources
from tierd_client.resources import need_stack, no_thread, start_thread

T = TypeVar("T")
log = logging.getLogger("tierd_client")


class Background:
    """At most one thread. Its owner calls `start` at each use, since it may have been refused."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._running = False

    def start(self, work: Callable[[], None]) -> None:
        if not self._running:
            with suppress(OutOfResources, MemoryError):
                shielded(partial(self._start, work))

    def _start(self, work: Callable[[], None]) -> None:
        with self._lock:
            if not self._running:
                start_thread(self._name, partial(self._run, work))
                self._running = True

    def _run(self, work: Callable[[], None]) -> None:
        try:
            with suppress(MemoryError):  # The owner's next use starts it again.
                work()
        finally:
            with self._lock:
                self._running = False


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """If the pool can get no thread, the future fails with OutOfResources and `work` never runs."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    try:
        need_stack()
        pool.submit(run)
    except (OutOfResources, RuntimeError) as error:
        if future.cancel():  # The pool has queued the job all the same.
            failed: Future[T] = Future()
            failed.set_exception(no_thread(error) if isinstance(error, RuntimeError) else error)
            return failed
    return future


def twin(original: Any, kind: type[T]) -> T:
    """An object that shares all of the original's attributes, but does not keep it alive."""
    other = object.__new__(kind)
    other.__dict__ = original.__dict__
    return other


class _Watch(weakref.ref[Any]):
    cleanup: Callable[[], object]


class _Cleaner:
    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}
        self._due: SimpleQueue[_Watch] = SimpleQueue()  # Its `put` is safe in a finalizer.
        self._thread = Background("tierd-cleanup")

    def when_dropped(self, owner: object, cleanup: Callable[[], object]) -> None:
        """`cleanup` must not refer to `owner` or wait for the daemon. It may run after a fork."""
        self._watch(owner, cleanup)
        self.start()

    def start(self) -> None:
        self._thread.start(self._run)

    def after_fork(self) -> None:
        self._due, self._thread = SimpleQueue(), Background("tierd-cleanup")
        for key, watch in list(self._watches.items()):
            if (owner := watch()) is not None:
                self._watch(owner, watch.cleanup)
                del self._watches[key]

    def _watch(self, owner: object, cleanup: Callable[[], object]) -> None:
        watch = _Watch(owner, self._due.put)
        watch.cleanup = cleanup
        self._watches[id(watch)] = watch

    def _run(self) -> None:
        while True:
            try:
                self._watches.pop(id(self._due.get())).cleanup()
            except Exception:
                log.exception("tierd: cannot free something that was dropped without close")


cleaner = _Cleaner()
os.register_at_fork(after_in_child=cleaner.after_fork)
