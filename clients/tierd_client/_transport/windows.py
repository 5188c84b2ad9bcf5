"""Windows, the shared memory that the client lends the daemon, and pools of them used as slots."""

import ctypes
import fcntl
import mmap
import os
import threading
import time
import weakref
from _thread import LockType
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Generic, Self, TypeVar

import numpy as np

from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire
from tierd_client._transport.resources import SHORTAGES
from tierd_client._transport.session import Session
from tierd_client._transport.threads import cleaner, shielded, weak_twin
from tierd_client.errors import (
    InvalidArgument,
    OutOfResources,
    TierdError,
    Timeout,
    Unavailable,
    WindowRevoked,
)

# conda's Python is built without `os.memfd_create` and these constants.
_libc = ctypes.CDLL(None, use_errno=True)
_CLOEXEC_AND_ALLOW_SEALING, _ADD_SEALS, _SEAL_SHRINK_AND_GROW = 3, 1033, 6
_MAP_BYTES_PER_SECOND = 500e6  # A daemon maps a window much faster than this.

W = TypeVar("W", bound="Window")

# A slot's owner is a lock that its transfer holds, in a `with` block, while it runs. No exception
# can leave it locked, so the slots of a transfer that was cut short are always found again.
Owner = LockType

_RELEASE_SECONDS = 0.5  # A daemon that works lets go of a revoked window sooner than this.


class Window:
    """Memory that the daemon maps too, so that a put from `buffer` or a get into it is one copy.

    `control` is the whole mapping, whose first byte tells the daemon that the window is revoked.
    `freed` ends after `close`, once the daemon has let go of the memory.
    """

    def __init__(self, size: int) -> None:
        if not 0 < size <= wire.MAX_WINDOW_BYTES:
            raise InvalidArgument(f"a window has 1 byte to 64Gi, not {size} bytes")
        self.size = size
        self.revoked = False
        self.freed: Future[None] = Future()
        self._pid = os.getpid()
        self._closed = False
        self._lock = threading.Lock()
        self._attachment: tuple[Session, Future[pb.AttachResponse]] | None = None
        self._id: tuple[Session | None, str] = None, ""
        self._fd, self.control = _shared_memory(wire.CONTROL_BYTES + self._host_bytes())
        self._close_fd = weakref.finalize(self.control, os.close, self._fd)
        self._close_fd.atexit = False
        self.buffer = memoryview(self.control)[wire.CONTROL_BYTES :]
        self._views = [weakref.ref(self.buffer)]
        self.address: int = np.frombuffer(self.control, np.uint8).ctypes.data + wire.CONTROL_BYTES

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def usable(self) -> bool:
        """Whether it is open, and not inherited through a fork from a parent that still uses it."""
        return not self._closed and self._pid == os.getpid()

    def hand_out(self) -> "Window":
        """Returns a twin for the caller. The window closes once that and all its views are gone."""
        memory = np.frombuffer(self.control, np.uint8, offset=wire.CONTROL_BYTES)
        cleaner.when_dropped(memory, self.close)
        handed = weak_twin(self, _CallersWindow)
        handed.buffer = memoryview(memory)  # type: ignore[arg-type]
        self._views.append(weakref.ref(handed.buffer))
        return handed

    def attach(self, session: Session) -> str:
        """Lends the window to this session's daemon, unless it has it already. Returns its id."""
        known_to, id = self._id
        if known_to is session and not (self.revoked or session.closing):
            return id
        self._id = session, (id := shielded(partial(self._attach, session)))
        return id

    def revoke(self) -> None:
        """Tells the daemon, wherever it is in a call, to leave this window alone."""
        self.revoked = True
        with suppress(ValueError):  # The window may be unmapped already.
            self.control[0] = 1

    def close(self) -> None:
        if self.usable:
            shielded(self._close)

    def _close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self.revoke()
            self._close_fd()
        if self._attachment:
            session, answer = self._attachment
            answer.add_done_callback(lambda _: self._release(session, answer))
        else:
            self._free()

    def _attach(self, session: Session) -> str:
        assert session.attach_socket
        session.greeting()
        with self._lock:
            if self.revoked or self._closed:
                raise WindowRevoked("the window is closed, or a call through it was given up")
            if session.closing:  # Another thread may have attached it to a newer session.
                raise Unavailable("the daemon has gone")
            if not self._attachment or self._attachment[0] is not session:
                if self._attachment and not self._attachment[0].ended.wait(0.5):
                    self.revoke()
                    raise WindowRevoked("a daemon that stopped answering still has this window")
                request = pb.AttachRequest(add_window=self._offer())
                self._attachment = session, session.attach_socket.ask(request, [self._fd])
            answer = self._attachment[1]
        try:
            return session.wait(answer, self.size / _MAP_BYTES_PER_SECOND).id
        except TierdError as error:
            if not isinstance(error, Unavailable):
                self._attachment = None  # The daemon refused, so the next call may ask again.
            raise

    def _host_bytes(self) -> int:
        return self.size

    def _offer(self) -> pb.AddWindow:
        return pb.AddWindow(size=self.size)

    def _release(self, session: Session, answer: Future[pb.AttachResponse]) -> None:
        if answer.exception():
            self._free()
        else:
            assert session.attach_socket
            release = pb.ReleaseWindow(window_id=answer.result().id)
            request = pb.AttachRequest(release_window=release)
            session.attach_socket.ask(request).add_done_callback(lambda _: self._free())

    def _free(self) -> None:
        with suppress(BufferError):  # If the caller has a view, the mapping goes when that does.
            for reference in self._views:
                if (view := reference()) is not None:
                    view.release()
            self.control.close()
        self.freed.set_result(None)


class _CallersWindow(Window):
    """The caller's twin of a window. It shares all but its buffer with the one the client keeps."""

    __slots__ = ("buffer",)


def _shared_memory(size: int) -> tuple[int, mmap.mmap]:
    fd = None
    try:
        if (made := _libc.memfd_create(b"tierd-window", _CLOEXEC_AND_ALLOW_SEALING)) < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        fd = made
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _ADD_SEALS, _SEAL_SHRINK_AND_GROW)
        return fd, mmap.mmap(fd, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError as error:
        if fd is not None:
            os.close(fd)
        kind = OutOfResources if error.errno in SHORTAGES else TierdError
        raise kind(f"cannot allocate a window of {size} bytes: {error}") from None


class SlotPool(Generic[W]):
    """Lends transfers up to `count` windows to use as slots, and opens them on demand.

    A revoked window counts until it is freed. No new one is opened while the daemon still has
    `most_revoked` of those.
    """

    def __init__(
        self, open_window: Callable[[], W], count: int, most_revoked: int, timeout: float
    ) -> None:
        self._open_window = open_window
        self._count, self._most_revoked = count, most_revoked
        self._timeout = timeout
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)  # The main thread never waits on it.
        self._waiters: list[Owner] = []
        self._idle: list[W] = []
        self._lent: dict[W, Owner] = {}
        self._opening = self._retiring = 0
        self._last_retired = 0.0
        self._closed = False

    def take(self, owner: Owner, wait: bool) -> W | None:
        """Lends a slot. Without `wait`, returns None if none is free or another transfer waits."""
        with self._lock:
            if self._idle and not self._waiters:
                window = self._idle[-1]
                self._lent[window] = owner
                del self._idle[-1]
                return window
            if not wait and (self._waiters or not self._can_open()):
                return None
        return shielded(partial(self._wait_or_open, owner, wait))

    def give_back(self, window: W) -> None:
        with self._lock:
            if reusable := not (window.revoked or self._closed):
                del self._lent[window]
                self._idle += (window,)
        if not reusable:
            shielded(partial(self._retire, window))
        elif self._waiters:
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
            if not owner.locked() or (self._waiters and not wait):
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
        """Waits in order of arrival, or a backlog of stores would starve a load."""
        self._waiters.append(owner)
        deadline = time.monotonic() + self._timeout
        try:
            while owner.locked() and not self._closed:
                if self._waiters[0] is owner and (self._idle or self._can_open()):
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
            self._waiters.remove(owner)
            self._changed.notify_all()

    def _can_open(self) -> bool:
        in_all = len(self._idle) + len(self._lent) + self._opening + self._retiring
        return in_all < self._count and self._retiring < self._most_revoked

    def _retire(self, window: W) -> None:
        with self._changed:
            if self._lent.pop(window, None) is None:  # Another thread has reclaimed it.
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
