"""Keeps signal handlers away from work that must not stop halfway.

An exception from a signal handler can land between any two steps of the main thread, also inside
the standard library's conditions and futures. Other threads never see one. So the client's common
paths use only plain locks and single steps, and its rare, delicate ones run on another thread.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """Work on a thread of its own. It runs to its end even if the waiter is interrupted."""

    _result: T

    def __init__(self, work: Callable[[], T]) -> None:
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        if sys.is_finalizing():  # A new thread would never run.
            self._run(work)
            return
        try:
            _thread.start_new_thread(self._run, (work,))
        except RuntimeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # a signal handler's
                raise
            self._run(work)  # There are no threads left, or the interpreter is exiting.

    def result(self) -> T:
        with self._running:
            pass
        if self._error:
            raise self._error
        return self._result

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._result = work()
        except BaseException as error:
            self._error = error
        self._running.release()


def shielded(work: Callable[[], T]) -> T:
    """Does the work where no signal handler can cut it short."""
    if threading.get_ident() == threading.main_thread().ident:
        return Errand(work).result()
    return work()
