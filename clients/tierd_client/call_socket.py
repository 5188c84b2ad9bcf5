"""The client's end of the call socket. See calls.proto."""

import select
import socket
import time
from contextlib import suppress

from tierd.v1 import calls_pb2 as pb
from tierd.v1.frames import Frames, frame

_READ_BYTES = 64 << 10


class Lost(Exception):
    """A call got no last answer."""

    count = 0  # of the leading blocks that the daemon had reported as moved


class Silent(Lost):
    """The daemon sent or took nothing for the whole timeout."""


class HungUp(Lost):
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

    def receive(self) -> pb.DaemonFrame:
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
        return pb.DaemonFrame.FromString(data)

    def open(self, client_id: str) -> bool:
        """Whether the daemon accepts this connection."""
        self.send(frame(pb.ClientFrame(open=client_id)))
        return self.receive().HasField("response")

    def hang_up(self) -> None:
        """Gives up the running call. Any thread may call this."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
