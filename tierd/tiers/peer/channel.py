"""A connection between two nodes. Frames pass on the event loop, and blocks on a thread.

A deadline shuts the socket down, which also wakes a thread that is blocked on it. So whoever lends
it memory always gets an end to wait for. Every failure is an OSError.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

from google.protobuf.message import DecodeError, Message

from tierd.core.units import Address
from tierd.runtime.tasks import until_ready
from tierd.runtime.workers import Workers

T = TypeVar("T")
M = TypeVar("M", bound=Message)

MAX_FRAME_BYTES = 2 << 20


class ProtocolError(OSError):
    pass


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.aborted = False

    @classmethod
    async def dial(cls, address: Address, seconds: float) -> Self:
        loop, error = asyncio.get_running_loop(), OSError("the name has no address")
        async with asyncio.timeout(seconds):
            try:
                found = await loop.getaddrinfo(*address, type=socket.SOCK_STREAM)
            except (UnicodeError, RuntimeError) as failure:  # a malformed name, or no thread
                raise OSError(str(failure)) from None
            for family, *_, target in found:
                channel = cls(socket.socket(family))
                try:
                    await loop.sock_connect(channel.socket, target)
                    return channel
                except BaseException as failure:
                    channel.close()
                    if not isinstance(failure, OSError):
                        raise
                    error = failure
        raise error

    def close(self) -> None:
        self.socket.close()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(seconds, self.abort)
        try:
            yield
        except OSError:
            if self.aborted:
                raise TimeoutError(f"no answer in {seconds:g}s") from None
            raise
        finally:
            timer.cancel()

    async def start_tls(self, context: ssl.SSLContext, server_side: bool) -> None:
        self.socket = context.wrap_socket(self.socket, server_side, do_handshake_on_connect=False)
        await self._when_ready(False, self.socket.do_handshake)

    async def send(self, message: Message) -> None:
        data = message.SerializeToString()
        rest = memoryview(len(data).to_bytes(4, "little") + data)
        while rest:
            rest = rest[await self._when_ready(True, self.socket.send, rest) :]

    async def receive(self, kind: type[M], limit: int = MAX_FRAME_BYTES) -> M:
        if (length := int.from_bytes(await self._read(4), "little")) > limit:
            raise ProtocolError("it does not speak tierd's peer protocol, or only one side has TLS")
        try:
            return kind.FromString(await self._read(length))
        except DecodeError:
            raise ProtocolError(f"the message is not a {kind.__name__}") from None

    async def on_thread(self, workers: Workers, work: Callable[..., T], *args: Any) -> T:
        """Runs `work(socket, *args)` with a blocking socket."""
        self.socket.setblocking(True)
        try:
            return await workers.run(work, self.socket, *args)
        finally:
            self.socket.setblocking(False)

    async def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := await self._when_ready(False, self.socket.recv, length - len(data))):
                raise ConnectionResetError("it closed the connection")
            data += more
        return data

    async def _when_ready(self, writing: bool, call: Callable[..., T], *args: Any) -> T:
        while True:
            try:
                return call(*args)
            except BlockingIOError:
                await until_ready(self.socket, writing)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
                await until_ready(self.socket, isinstance(wanted, ssl.SSLWantWriteError))

    def abort(self) -> None:
        """Ends whatever waits on the connection, with an error."""
        self.aborted = True
        with suppress(OSError):  # SSLSocket's own shutdown would carry on in plain text
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)
