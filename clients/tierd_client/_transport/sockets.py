"""The client's ends of the daemon's two Unix sockets. attach.proto and calls.proto define them."""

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
    """The connection over which the client says Hello and lends its windows.

    The daemon keeps a client's windows, holds and `gpu` entries for as long as this is open. A
    thread reads the answers, which come in the order of the requests.
    """

    def __init__(self, grpc_path: str, on_end: Callable[[], None]) -> None:
        """`on_end` runs once the daemon has closed its end, and so let go of every window."""
        self._on_end = on_end
        self._lock = threading.Lock()
        self._waiting: deque[Future[attach_pb2.AttachResponse]] = deque()
        with ExitStack() as on_failure:
            try:
                self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                on_failure.callback(self._socket.close)
                self._socket.setblocking(False)  # A frozen daemon's backlog may be full.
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
        """Sends a request without waiting. The future fails if the daemon goes first."""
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
        """Closes a forked child's copy of the socket, and leaves the parent's connection open."""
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
            except MemoryError:  # Nothing was read. Retry: only this thread sees the daemon go.
                time.sleep(0.05)


def _gone() -> Unavailable:
    return Unavailable("the daemon has gone")


class CallLost(Exception):
    """A call ended without a final answer. `count` is the blocks that were reported as moved."""

    count = 0


class Silent(CallLost):
    """The daemon sent or took nothing for the whole timeout."""


class HungUp(CallLost):
    """The connection is closed."""


class CallConnection:
    """A connection to the call socket. It carries one call at a time, on the caller's own thread.

    It waits with `poll`, since a socket's own TimeoutError could not be told from one that a signal
    handler raises.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._timeout = timeout
        self._frames = Frames(max_bytes=1 << 32)  # Only requests have a size limit.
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
        """Introduces the connection as this client's. Returns whether the daemon accepts it."""
        self.send(frame(calls_pb2.ClientFrame(open=client_id)))
        return self.receive().HasField("response")

    def hang_up(self) -> None:
        """Gives up the running call. Any thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
