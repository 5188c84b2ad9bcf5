"""The call socket, where attached clients reach the handlers without gRPC. See calls.proto."""

import asyncio
import logging
import socket
import time
from typing import Any

from google.protobuf.message import DecodeError

from tierd.core.errors import Invalid, NotAttached, OverLimit, Refusal
from tierd.runtime.tasks import spawn
from tierd.runtime.workers import Workers
from tierd.server.callers import Attached, Clients
from tierd.server.service import MAX_CALLS, Method, Service, count_refusal, deadline
from tierd.server.sockets import Listener
from tierd.store.call import Call
from tierd.transfer.ring import Ring, Rings
from tierd.v1 import calls_pb2 as pb
from tierd.v1 import wire
from tierd.v1.block_store_pb2 import GetRequest, PutRequest
from tierd.v1.frames import Frames, FrameTooLong, frame

log = logging.getLogger(__name__)

MAX_CLIENT_CONNECTIONS = 128
MAX_UNOPENED = 1024
_FRAME_SECONDS = 30  # The first frame must arrive in this time, and any other once it has begun.
_SEND_SECONDS = 30  # An answer that is larger than the socket's buffer may take this long.
_GRACE_SECONDS = 0.5
_READ_BYTES = 64 << 10  # More would make each read map and unmap memory.
_MAX_OPEN_BYTES = 256


class CallServer:
    """Listens on the call socket, and keeps its connections."""

    def __init__(self, path: str, service: Service, clients: Clients, copiers: Workers) -> None:
        self.service, self.clients = service, clients
        self.rings = Rings(copiers)
        self.connections: set[_Connection] = set()
        self.unopened: dict[_Connection, None] = {}  # These have yet to name their client.
        self.listener = Listener(path, socket.SOCK_STREAM, self._accept)

    async def stop(self) -> None:
        """Lets running calls answer with what they have."""
        await self.listener.close()
        if running := [task for each in self.connections if (task := each.hurry())]:
            await asyncio.wait(running, timeout=_GRACE_SECONDS)
        for each in list(self.connections):
            each.close()

    def _accept(self, connection: socket.socket) -> None:
        if len(self.unopened) >= MAX_UNOPENED:
            next(iter(self.unopened)).close()
        self.connections.add(accepted := _Connection(self, connection))
        self.unopened[accepted] = None


class _Connection:
    """One connection, which runs one call at a time."""

    def __init__(self, server: CallServer, connection: socket.socket) -> None:
        self._server, self._service, self._socket = server, server.service, connection
        self._fd = connection.fileno()
        self._loop = asyncio.get_running_loop()
        self._frames = Frames()
        self._client: Attached | None = None
        self._task: asyncio.Task[None] | None = None  # These three belong to the running call.
        self._call: Call | None = None
        self._ring: Ring | None = None
        self._late_slots = 0  # This many frames of the last ring call may still arrive.
        self._closed = False
        self._overdue: asyncio.TimerHandle | None = None  # It runs while a frame is due.
        self._expect_frame(True)
        self._loop.add_reader(self._fd, self._read)

    def hurry(self) -> asyncio.Task[None] | None:
        """Makes the running call end soon, and returns its task."""
        if self._call:
            self._call.hurry()
        if self._ring:
            self._ring.pause()
        return self._task

    def close(self) -> None:
        """The descriptor stays open until the running call has ended, since a ring may use it."""
        if not self._closed:
            self._closed = True
            self._expect_frame(False)
            self._server.unopened.pop(self, None)
            self._loop.remove_reader(self._fd)
            self._server.connections.discard(self)
            if self._client:
                self._client.connections.discard(self.close)
            self.hurry()
        if not self._task:
            self._socket.close()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except (OSError, MemoryError):  # Left unread, the socket would make the loop spin.
            data = b""
        self._frames.received += data
        too_early = not self._client and len(self._frames.received) > _MAX_OPEN_BYTES
        if not data or too_early or self._task:
            self.close()
        else:
            self._take_frames()

    def _take_frames(self) -> None:
        try:
            while not (self._closed or self._task) and (data := self._frames.next()) is not None:
                message = pb.ClientFrame.FromString(data)
                match message.WhichOneof("frame"):
                    case "request" if self._client:
                        self._start(self._client, message.request)
                    case "open" if not self._client:
                        self._open(message.open)
                    case "slot" | "end" if self._late_slots:
                        self._late_slots -= 1
                    case _:
                        self.close()
        except (DecodeError, FrameTooLong):
            self.close()
        is_idle = not (self._closed or self._task)
        self._expect_frame(is_idle and bool(self._frames.received or not self._client))

    def _expect_frame(self, expected: bool) -> None:
        if expected and not self._overdue:
            self._overdue = self._loop.call_later(_FRAME_SECONDS, self.close)
        elif self._overdue and not expected:
            self._overdue.cancel()
            self._overdue = None

    def _open(self, client_id: str) -> None:
        refusal: Refusal | None = None
        if not (client := self._server.clients.attached.get(client_id)):
            refusal = NotAttached("unknown client: open needs the id from Hello")
        elif len(client.connections) >= MAX_CLIENT_CONNECTIONS:
            refusal = OverLimit(f"a client may have {MAX_CLIENT_CONNECTIONS} connections")
        else:
            self._client = client
            del self._server.unopened[self]
            client.connections.add(self.close)
        self._tell(_refusal(refusal) if refusal else pb.DaemonFrame(response=b""))
        if refusal:
            self.close()

    def _start(self, client: Attached, request: pb.Request) -> None:
        self._late_slots = 0
        if request.ring:  # The slots that follow are the ring's to read.
            self._late_slots = wire.MAX_WAITING_SLOTS + 1
            self._loop.remove_reader(self._fd)
        self._task = spawn(self._serve(client, request))

    async def _serve(self, client: Attached, request: pb.Request) -> None:
        start, method = time.monotonic(), self._service.methods.get(request.method)
        reads_again = request.ring
        try:
            try:
                answer = await self._answer(client, method, request)
            except Refusal as refusal:
                count_refusal(refusal)
                answer = _refusal(refusal)
            except Exception as error:  # Hanging up would end the client's other calls too.
                log.error("internal error", exc_info=error)
                answer = _refusal(Refusal(f"internal error: {error!r}"))
            if method:
                method.timer.observe(time.monotonic() - start)
            if not self._closed and (rest := self._send(frame(answer))):
                self._loop.remove_reader(self._fd)
                reads_again = True
                async with asyncio.timeout(_SEND_SECONDS):
                    await self._loop.sock_sendall(self._socket, rest)
        except OSError:  # The client has gone, or does not read.
            self.close()
        finally:
            self._task = None
            if self._closed:
                self._socket.close()
            else:
                if reads_again:
                    self._loop.add_reader(self._fd, self._read)
                self._take_frames()

    async def _answer(
        self, client: Attached, method: Method[Any, Any] | None, request: pb.Request
    ) -> pb.DaemonFrame:
        assert self._task
        identity = self._service.auth.identify(client.engine.tenant, request.token)
        if not method:
            raise Invalid(f"the call socket has no method {request.method[:64]!r}")
        if len(self._service.running) >= MAX_CALLS:
            raise OverLimit(f"the limit of {MAX_CALLS} calls at once is reached")
        seconds = request.timeout_seconds if request.timeout_seconds > 0 else None
        call, message = self._service.open(method.rpc, request.message, identity, seconds)
        if isinstance(message, PutRequest | GetRequest):
            if request.ring == message.HasField("span"):
                raise Invalid("on the call socket, blocks need a span or a ring, and not both")
            block_bytes = message.namespace.block_bytes
            if request.ring:
                self._open_ring(client, call, block_bytes, seconds)
            elif len(message.keys) * block_bytes > wire.SPAN_BYTES:
                self._report_progress(call, block_bytes, len(message.keys), seconds)
        elif request.ring:
            raise Invalid("only Put and Get take a ring")
        self._service.running[self._task] = self._call = call
        if self._closed:
            self.hurry()
        try:
            response = await method.handle(call, message)
        finally:
            del self._service.running[self._task]
            ring, self._call, self._ring = self._ring, None, None
            call.ring = call.on_progress = None
            if ring:
                ring.close()
                if ring.broken:
                    self.close()
        if ring and ring.paused:
            return pb.DaemonFrame(paused=response.count)
        return pb.DaemonFrame(response=response.SerializeToString())

    def _open_ring(
        self, client: Attached, call: Call, block_bytes: int, seconds: float | None
    ) -> None:
        """Gives the call a ring, whose every slot gets the client's whole timeout."""
        rings = self._server.rings
        ring = Ring(rings, self._socket, self._frames, client.window, block_bytes, self.close)

        def renew(_: int) -> None:
            call.extend(deadline(seconds, ring.client_waits_since))

        self._ring, call.ring, call.on_progress = ring, ring, renew

    def _report_progress(
        self, call: Call, block_bytes: int, total: int, seconds: float | None
    ) -> None:
        """Tells the client each time that SPAN_BYTES have moved, and renews the call's timeout."""
        told = 0

        def report(count: int) -> None:
            nonlocal told
            if (count + 1 - told) * block_bytes > wire.SPAN_BYTES and count < total:
                told = count
                call.extend(deadline(seconds))
                self._tell(pb.DaemonFrame(moved=count))

        call.on_progress = report

    def _tell(self, message: pb.DaemonFrame) -> None:
        """Sends a short frame. A client with no room for one has stopped reading."""
        if self._send(frame(message)):
            self.close()

    def _send(self, data: bytes) -> bytes:
        """Returns what the socket did not take."""
        try:
            return data[self._socket.send(data, socket.MSG_NOSIGNAL) :]
        except OSError:
            return data


def _refusal(refusal: Refusal) -> pb.DaemonFrame:
    answer = pb.Refusal(message=str(refusal), reason=refusal.reason, count=refusal.count)
    return pb.DaemonFrame(refusal=answer)
