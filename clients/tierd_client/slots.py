"""The windows that the client stages its own transfers in."""

import threading
import time
from _thread import LockType
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Generic, TypeVar

from tierd_client.errand import shielded
from tierd_client.errors import Timeout, Unavailable
from tierd_client.window import Window

W = TypeVar("W", bound=Window)

# A lock that a transfer holds, in a `with` block, for as long as it runs. No exception can leave it
# locked, so the slots of a transfer that was cut short are always found again.
Owner = LockType

_RELEASE_SECONDS = 0.5  # A daemon that works lets go of a revoked window sooner than this.


class Slots(Generic[W]):
    """At most `count` windows, opened on demand. A revoked one counts until it is freed.

    No new one is opened while the daemon still has `most_revoked`.
    """

    def __init__(
        self, open_window: Callable[[], W], count: int, most_revoked: int, timeout: float
    ) -> None:
        self._open_window = open_window
        self._count, self._most_revoked = count, most_revoked
        self._timeout = timeout
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)  # never used on the main thread
        self._line: list[Owner] = []
        self._idle: list[W] = []
        self._lent: dict[W, Owner] = {}
        self._opening = self._retiring = 0
        self._last_retired = 0.0
        self._closed = False

    def take(self, owner: Owner, wait: bool) -> W | None:
        """Without `wait`, None if no slot is free or another transfer is waiting for one."""
        with self._lock:
            if self._idle and not self._line:
                window = self._idle[-1]
                self._lent[window] = owner
                del self._idle[-1]
                return window
            if not wait and (self._line or not self._can_open()):
                return None
        return shielded(partial(self._wait_or_open, owner, wait))

    def give_back(self, window: W) -> None:
        with self._lock:
            if reusable := not (window.revoked or self._closed):
                del self._lent[window]
                self._idle += (window,)
        if not reusable:
            shielded(partial(self._retire, window))
        elif self._line:
            shielded(self.reclaim)

    def reclaim(self) -> None:
        """Revokes the slots of transfers that ended without giving them back, and wakes waiters."""
        with self._changed:
            lost = [window for window, owner in self._lent.items() if not owner.locked()]
            self._changed.notify_all()
        for window in lost:
            self._retire(window)

    @contextmanager
    def borrow(self) -> Iterator[W]:
        with (owner := threading.Lock()):
            window = self.take(owner, wait=True)
            assert window
            try:
                yield window
            finally:
                self.give_back(window)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            idle, self._idle = self._idle, []
            self._changed.notify_all()
        for window in idle:
            window.close()

    def _wait_or_open(self, owner: Owner, wait: bool) -> W | None:
        self.reclaim()
        with self._changed:
            if wait:
                self._wait_for_turn(owner)
            if not owner.locked() or (self._line and not wait):
                return None
            if self._closed:
                raise Unavailable("the client is closed")
            if self._idle:
                self._lent[window := self._idle.pop()] = owner
                return window
            if not self._can_open():
                return None
            self._opening += 1
        opened = None
        try:
            opened = self._open_window()
        finally:
            with self._changed:
                self._opening -= 1
                if opened:
                    self._lent[opened] = owner
                self._changed.notify_all()
        return opened

    def _wait_for_turn(self, owner: Owner) -> None:
        """In order of arrival, or a backlog of stores would retake each slot before a load woke."""
        self._line.append(owner)
        deadline = time.monotonic() + self._timeout
        try:
            while owner.locked() and not self._closed:
                if self._line[0] is owner and (self._idle or self._can_open()):
                    return
                now, until = time.monotonic(), deadline
                if not (self._idle or self._lent or self._opening or self._can_open()):
                    until = min(deadline, self._last_retired + _RELEASE_SECONDS)
                    if now >= until:
                        raise Unavailable(
                            "the daemon has yet to let go of windows whose calls timed out"
                        )
                if now >= deadline:
                    raise Timeout(f"no window came free in {self._timeout:g}s")
                self._changed.wait(until - now)
        finally:
            self._line.remove(owner)
            self._changed.notify_all()

    def _can_open(self) -> bool:
        in_all = len(self._idle) + len(self._lent) + self._opening + self._retiring
        return in_all < self._count and self._retiring < self._most_revoked

    def _retire(self, window: W) -> None:
        with self._changed:
            if self._lent.pop(window, None) is None:  # another thread has reclaimed it
                return
            self._retiring += 1
            self._last_retired = time.monotonic()
            self._changed.notify_all()
        window.freed.add_done_callback(self._freed)
        window.close()

    def _freed(self, _: object) -> None:
        with self._changed:
            self._retiring -= 1
            self._changed.notify_all()
