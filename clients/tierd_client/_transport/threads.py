"""The client's own threads: for work that must not be interrupted, and for work in the background.

An exception from a signal handler can land between any two steps of the main thread, also inside
the standard library's conditions and futures. Other threads never see one. So the client's common
paths use only plain locks and single steps, and its rare, delicate ones are `shielded`: they run on
another thread.

The garbage collector runs a finalizer on any thread, under whatever lock that thread holds. So an
object that is dropped without `close` is only put on a queue, and the `cleaner` thread closes it.
"""

import _thread
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from tierd_client._transport.resources import need_stack, start_thread
from tierd_client.errors import OutOfResources

T = TypeVar("T")

_MAX_IDLE = 4
# Idle threads wait on these inboxes. They are reused, since each new thread brings a new heap.
_idle: list["SimpleQueue[ShieldedTask[Any]]"] = []
os.register_at_fork(after_in_child=_idle.clear)

log = logging.getLogger("tierd_client")


class ShieldedTask(Generic[T]):
    """Runs a function on another thread, to its end, even if the thread that waits is interrupted.

    If no thread can be started, the function runs on the calling thread instead.
    """

    _result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self.error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        if sys.is_finalizing():  # No other thread will run again.
            self._run_here()
        elif _idle:  # Neither a signal handler nor another thread runs between these three lines.
            inbox = _idle[-1]
            del _idle[-1]
            inbox.put(self)
        else:
            self._start_thread()

    def result(self) -> T:
        with self._running:
            pass
        if self.error:
            raise self.error
        return self._result

    def _start_thread(self) -> None:
        inbox: SimpleQueue[ShieldedTask[Any]] = SimpleQueue()
        inbox.put(self)
        try:
            need_stack()
            _thread.start_new_thread(ShieldedTask._serve, (inbox,))
        except OutOfResources:
            self._run_here()
        except RuntimeError as error:
            if not str(error).startswith("can't"):  # A signal handler has raised it.
                raise
            self._run_here()  # There are no threads left, or the interpreter is exiting.

    @staticmethod
    def _serve(inbox: "SimpleQueue[ShieldedTask[Any]]") -> None:
        stays = True
        while stays:
            (task := inbox.get())._work_to_end()
            if stays := len(_idle) < _MAX_IDLE:
                _idle.append(inbox)
            task._running.release()
            del task

    def _run_here(self) -> None:
        self._work_to_end()
        self._running.release()

    def _work_to_end(self) -> None:
        try:
            self._result = self._work()
        except BaseException as error:
            self.error = error


def shielded(work: Callable[[], T]) -> T:
    """Does the work where no signal handler can cut it short."""
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    task = ShieldedTask(work)
    try:
        return task.result()
    finally:
        task.error = None  # The error refers back to the task, and would keep it alive.


class BackgroundThread:
    """Runs a loop on at most one thread.

    Its owner calls `start` at each use, since the process may have had no thread to spare before.
    """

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


def weak_twin(original: Any, kind: type[T]) -> T:
    """Returns an object that shares all of the original's attributes, but does not keep it alive.

    A background thread works on the twin, so that the original can still be garbage collected.
    """
    other = object.__new__(kind)
    other.__dict__ = original.__dict__
    return other


class _DropWatch(weakref.ref[Any]):
    """A weak reference that carries what to do once its object is gone."""

    cleanup: Callable[[], object]


class _Cleaner:
    """Runs the cleanup of each dropped object, on a thread of its own."""

    def __init__(self) -> None:
        self._watches: dict[int, _DropWatch] = {}
        self._due: SimpleQueue[_DropWatch] = SimpleQueue()  # Its `put` is safe in a finalizer.
        self._thread = BackgroundThread("tierd-cleanup")

    def when_dropped(self, owner: object, cleanup: Callable[[], object]) -> None:
        """Calls `cleanup` once `owner` is garbage collected, which may be in a forked child.

        `cleanup` must not refer to `owner`, or wait for the daemon.
        """
        self._watch(owner, cleanup)
        self.start()

    def start(self) -> None:
        self._thread.start(self._run)

    def after_fork(self) -> None:
        self._due, self._thread = SimpleQueue(), BackgroundThread("tierd-cleanup")
        for key, watch in list(self._watches.items()):
            if (owner := watch()) is not None:
                self._watch(owner, watch.cleanup)
                del self._watches[key]

    def _watch(self, owner: object, cleanup: Callable[[], object]) -> None:
        watch = _DropWatch(owner, self._due.put)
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
