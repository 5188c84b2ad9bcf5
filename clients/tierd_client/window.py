"""Memory that the client lends the daemon."""

import ctypes
import fcntl
import mmap
import os
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Self

import numpy as np

from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire
from tierd_client.background import cleaner, twin
from tierd_client.errand import shielded
from tierd_client.errors import (
    InvalidArgument,
    OutOfResources,
    TierdError,
    Unavailable,
    WindowRevoked,
)
from tierd_client.resources import SHORTAGES
from tierd_client.session import Session

# conda's Python is built without `os.memfd_create` and these constants.
_libc = ctypes.CDLL(None, use_errno=True)
_CLOEXEC_AND_ALLOW_SEALING, _ADD_SEALS, _SEAL_SHRINK_AND_GROW = 3, 1033, 6
_MAP_BYTES_PER_SECOND = 500e6  # well below what a daemon manages


class Window:
    """Shared memory. Puts from `buffer` and gets into it take one copy in all."""

    def __init__(self, size: int) -> None:
        if not 0 < size <= wire.MAX_WINDOW_BYTES:
            raise InvalidArgument(f"a window has 1 byte to 64Gi, not {size} bytes")
        self.size = size
        self.revoked = False
        self.freed: Future[None] = Future()  # after `close`, once the daemon has let go
        self._pid = os.getpid()
        self._closed = False
        self._lock = threading.Lock()
        self._attachment: tuple[Session, Future[pb.AttachResponse]] | None = None
        self._id: tuple[Session | None, str] = None, ""
        # The whole mapping. Its first byte says whether the window is revoked.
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
        """Open, and not inherited through a fork: the parent still uses that memory."""
        return not self._closed and self._pid == os.getpid()

    def hand_out(self) -> "Window":
        """This window for a caller. It closes once that and every view of its buffer are gone."""
        memory = np.frombuffer(self.control, np.uint8, offset=wire.CONTROL_BYTES)
        cleaner.when_dropped(memory, self.close)
        handed = twin(self, _HandedOut)
        handed.buffer = memoryview(memory)  # type: ignore[arg-type]
        self._views.append(weakref.ref(handed.buffer))
        return handed

    def attach(self, session: Session) -> str:
        """The window's id in this session."""
        known_to, id = self._id
        if known_to is session and not (self.revoked or session.closing):
            return id
        self._id = session, (id := shielded(partial(self._attach, session)))
        return id

    def revoke(self) -> None:
        """Tells the daemon, wherever it is in a call, to leave this window alone."""
        self.revoked = True
        with suppress(ValueError):  # unmapped already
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
        assert session.lifeline
        session.greeting()
        with self._lock:
            if self.revoked or self._closed:
                raise WindowRevoked("the window is closed, or a call through it was given up")
            if session.closing:  # another thread may have attached the window to its successor
                raise Unavailable("the daemon has gone")
            if not self._attachment or self._attachment[0] is not session:
                if self._attachment and not self._attachment[0].ended.wait(0.5):
                    self.revoke()
                    raise WindowRevoked("a daemon that stopped answering still has this window")
                request = pb.AttachRequest(add_window=self._offer())
                self._attachment = session, session.lifeline.ask(request, [self._fd])
            answer = self._attachment[1]
        try:
            return session.wait(answer, self.size / _MAP_BYTES_PER_SECOND).id
        except TierdError as error:
            if not isinstance(error, Unavailable):
                self._attachment = None  # refused, so the next call may ask again
            raise

    def _host_bytes(self) -> int:
        return self.size

    def _offer(self) -> pb.AddWindow:
        return pb.AddWindow(size=self.size)

    def _release(self, session: Session, answer: Future[pb.AttachResponse]) -> None:
        if answer.exception():
            self._free()
        else:
            assert session.lifeline
            request = pb.AttachRequest(
                release_window=pb.ReleaseWindow(window_id=answer.result().id)
            )
            session.lifeline.ask(request).add_done_callback(lambda _: self._free())

    def _free(self) -> None:
        with suppress(BufferError):  # the caller still has a view, and the mapping goes with it
            for reference in self._views:
                if (view := reference()) is not None:
                    view.release()
            self.control.close()
        self.freed.set_result(None)


class _HandedOut(Window):
    """Shares all but its buffer with the window that the client keeps."""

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
