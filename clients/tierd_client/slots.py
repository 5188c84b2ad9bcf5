"""The windows that the client stages its own transfers in."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from tierd_client.errors import Timeout, Unavailable
from tierd_client.window import Window

W = TypeVar("W", bound=Window)


class Slots(Generic[W]):
    """At most `count` windows, opened on demand. A revoked one counts until it is freed."""

    def __init__(self, open_window: Callable[[], W], count: int, timeout: float) -> None:
        self._open_window = open_window
        self._count = count
        self._timeout = timeout
        self._changed = threading.Condition()
        self._line: list[object] = []
        self._idle: list[W] = []
        self._open = self._retiring = 0
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[W]:
        window = self._take()
        try:
            yield window
        finally:
            with self._changed:
                retire = window.revoked or self._closed
                if retire:
                    self._retiring += 1
                else:
                    self._idle.append(window)
                self._changed.notify_all()
            if retire:
                window.freed.add_done_callback(lambda _: self._forget(retiring=1))
                window.close()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            idle, self._idle = self._idle, []
            self._changed.notify_all()
        for window in idle:
            window.close()

    def _take(self) -> W:
        with self._changed:
            # In order of arrival, or a backlog of stores would retake each slot before a load woke.
            self._line.append(me := object())
            try:
                served = self._changed.wait_for(
                    lambda: self._line[0] is me and self._can_answer(), self._timeout
                )
            finally:
                self._line.remove(me)
                self._changed.notify_all()
            if not served:
                raise Timeout(f"no window came free in {self._timeout:g}s")
            if self._closed:
                raise Unavailable("the client is closed")
            if self._idle:
                return self._idle.pop()
            if self._retiring == self._count:
                raise Unavailable("the daemon has yet to let go of windows whose calls timed out")
            self._open += 1
        try:
            return self._open_window()
        except BaseException:
            self._forget(retiring=0)
            raise

    def _can_answer(self) -> bool:
        return bool(
            self._idle or self._closed or self._open < self._count or self._retiring == self._count
        )

    def _forget(self, retiring: int) -> None:
        with self._changed:
            self._open -= 1
            self._retiring -= retiring
            self._changed.notify_all()
