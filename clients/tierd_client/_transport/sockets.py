"""The client's end of the attach socket. See attach.proto."""

import select
import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from tierd.v1 import attach_pb2, calls_pb2, wire
from tierd.v1.frames import Frames, frame
from tierd_client._transport.resources import SHORTAGES, start_thread
from tierd_client.errors import OutOfResources, Unavailable, from_daemon

_READ_BYTES = 64 << 10


class AttachSocket:
    def __init__(self, grpc_path: str, on_end: Callable[[], None]) -> None:
        """`on_end` runs once the daemon has closed its end, and so let go of every window."""
        self._on_end = on_end
        self._lock = threading.Lock()
        self._waiting: deque[Future[attach_pb2.AttachResponse]] = deque()
        with ExitStack() as on_failure:
            try:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                on_failure.callback(self._socket.close)
                self._socket.setblocking(False)  # a frozen daemon's backlog may be full
                self._socket.connect(grpc_path + wire.ATTACH_SUFFIX)
                self._socket.setblocking(True)
            except OSError as error:
                if error.errno in SHORTAGES:
                    raise OutOfResources(f"this process cannot open a socket: {error}") from None
                raise Unavailable(f"no tierd at {grpc_path}: {error.strerror or error}") from None
            start_thread("tierd-attach-reader", self._read)
            on_failure.pop_all()

    def ask(
        self, request: attach_pb2.AttachRequest, fds: Sequence[int] = ()
    ) -> Future[attach_pb2.AttachResponse]:
        """Never waits. The future ends with the daemon's response, or with the daemon."""
        future: Future[attach_pb2.AttachResponse] = Future()
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
        with self._lock:
            if self._socket.fileno() < 0:
                future.set_exception(_gone())
                return future
            self._waiting.append(future)
            try:
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                self._socket.sendmsg([request.SerializeToString()], rights, flags)
            except OSError:
                self.hang_up()
        return future

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def abandon(self) -> None:
        """In a forked child: close the copy, and leave the parent's connection alone."""
        self._socket.close()

    def _read(self) -> None:
        with suppress(OSError):
            while data := self._receive():
                response = attach_pb2.AttachResponse.FromString(data)
                future = self._waiting.popleft()
                if response.error:
                    future.set_exception(from_daemon(response.reason, response.error))
                else:
                    future.set_result(response)
        with self._lock:
            self._socket.close()
        self._on_end()
        while self._waiting:
            self._waiting.popleft().set_exception(_gone())

    def _receive(self) -> bytes:
        while True:
            try:
                return self._socket.recv(wire.MAX_ATTACH_BYTES)
            except MemoryError:  # Nothing was read, and only this thread can see the daemon go.
                time.sleep(0.05)


def _gone() -> Unavailable:
    return Unavailable("the daemon has gone")


class CallLost(Exception):
    """A call got no last answer."""

    count = 0  # of the leading blocks that the daemon had reported as moved


class Silent(CallLost):
    """The daemon sent or took nothing for the whole timeout."""


class HungUp(CallLost):
    """The connection is closed."""


class CallConnection:
    """A connection that carries one call at a time, on the caller's own thread.

    It waits with `poll`, since a socket's own TimeoutError could not be told from one that a
    signal handler raises.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._timeout = timeout
        self._frames = Frames(max_bytes=1 << 32)  # The limit is on requests.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._writable.register(self._socket, select.POLLOUT)
        try:
            self._socket.connect(path)
        except OSError:
            self._socket.close()
            raise

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._socket.close()

    def send(self, data: bytes) -> None:
        """Sends whole frames."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                data = data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
            except BlockingIOError:
                pass
            except ConnectionError:
                raise HungUp from None
            if not data:
                return
            if not self._writable.poll(max(0, deadline - time.monotonic()) * 1000):
                raise Silent

    def receive(self) -> calls_pb2.DaemonFrame:
        while (data := self._frames.next()) is None:
            if not self._readable.poll(self._timeout * 1000):
                raise Silent
            try:
                received = self._socket.recv(_READ_BYTES)
            except ConnectionError:
                received = b""
            if not received:
                raise HungUp
            self._frames.received += received
        return calls_pb2.DaemonFrame.FromString(data)

    def open(self, client_id: str) -> bool:
        """Whether the daemon accepts this connection."""
        self.send(frame(calls_pb2.ClientFrame(open=client_id)))
        return self.receive().HasField("response")

    def hang_up(self) -> None:
        """Gives up the running call. Any thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
