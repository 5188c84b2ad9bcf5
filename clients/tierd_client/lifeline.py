"""The client's end of the attach socket. See attach.proto."""

import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire
from tierd_client.errors import OutOfResources, Unavailable, from_daemon
from tierd_client.resources import SHORTAGES, start_thread


class Lifeline:
    def __init__(self, grpc_path: str, on_end: Callable[[], None]) -> None:
        """`on_end` runs once the daemon has closed its end, and so let go of every window."""
        self._on_end = on_end
        self._lock = threading.Lock()
        self._waiting: deque[Future[pb.AttachResponse]] = deque()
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
            start_thread("tierd-lifeline", self._read)
            on_failure.pop_all()

    def ask(self, request: pb.AttachRequest, fds: Sequence[int] = ()) -> Future[pb.AttachResponse]:
        """Never waits. The future ends with the daemon's response, or with the daemon."""
        future: Future[pb.AttachResponse] = Future()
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
                response = pb.AttachResponse.FromString(data)
                if response.error:
                    self._waiting.popleft().set_exception(
                        from_daemon(response.reason, response.error)
                    )
                else:
                    self._waiting.popleft().set_result(response)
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
