"""Keeps a session with whichever daemon is at the address now."""

import os
import threading
import time
import weakref
from contextlib import suppress
from functools import partial

from tierd_client.background import cleaner
from tierd_client.channel import Core, need_core
from tierd_client.errand import shielded
from tierd_client.errors import OutOfResources, TierdError, Unavailable
from tierd_client.resources import start_thread
from tierd_client.session import Options, Session

_RETRY_SECONDS = 0.25
_GRACE_SECONDS = 0.05  # for the probe, if the daemon has only just woken up
_CORE_STOP_SECONDS = 0.1  # gRPC's core stops on threads of its own, and does not say when.

_all: weakref.WeakSet["Connection"] = weakref.WeakSet()


class Connection:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.pid = os.getpid()
        self.current: Session | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None
        self._core = Core(options.address, options.socket_path)
        _all.add(self)

    def session(self, grace: bool = True) -> Session:
        """Raises at once if the daemon is absent, or has been silent since a timeout."""
        session = self.current
        if session and session.responsive.is_set() and not session.closing:
            return session
        return shielded(partial(self._wait_for_session, _GRACE_SECONDS if grace else 0))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            if self.current:
                self.current.close()
            self._core.stop()

    def _wait_for_session(self, seconds: float) -> Session:
        session = self._connect()
        session.probe()
        if not session.responsive.wait(seconds):
            raise Unavailable(f"tierd at {self.options.address} has not answered since a timeout")
        return self._connect() if session.closing else session

    def _connect(self) -> Session:
        cleaner.start()  # after a fork, or if no thread could be had so far
        with self._lock:
            if self._closed.is_set():
                raise Unavailable("the client is closed")
            if not self._keeper and self.options.socket_path:
                self._keeper = start_thread("tierd-attach", self._keep)
            if not self.current or self.current.closing:
                self.current = Session(self.options, self._core)
            return self.current

    def _keep(self) -> None:
        """Attaches again by itself, so that an idle engine shows up in a restarted daemon."""
        while not self._closed.wait(_RETRY_SECONDS):
            with suppress(TierdError, MemoryError):
                self._connect().ended.wait()

    def _after_fork(self) -> None:
        """A child must not keep its parent attached. It connects by itself if it makes a call."""
        if self.current and self.current.lifeline:
            self.current.lifeline.abandon()
        _inherited.append((self.current, self._core))
        self._core = Core(self.options.address, self.options.socket_path)
        closed = self._closed.is_set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.pid, self.current, self._keeper = os.getpid(), None, None
        if closed:
            self._closed.set()


_inherited: list[object] = []  # destroying a parent's channel in a child can hang


def _before_fork() -> None:
    """gRPC starts its core anew on both sides of a fork, and aborts the process if it cannot."""
    if using_grpc := [connection for connection in _all if connection._core.running]:
        try:
            shielded(need_core)
        except OutOfResources:
            for connection in using_grpc:
                shielded(connection._disconnect)
            time.sleep(_CORE_STOP_SECONDS)


def _after_fork() -> None:
    for connection in _all:
        connection._after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
