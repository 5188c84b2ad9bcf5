"""The attach socket, where clients say hello and lend windows. See attach.proto.

A client keeps its connection open for as long as it runs. When that closes, the daemon lets go of
the client's windows, holds and `gpu` entries.
"""

import asyncio
import os
import socket
from contextlib import suppress

from google.protobuf.message import DecodeError

from tierd.core.blocks import checked_label
from tierd.core.errors import Invalid, NotAttached, OverLimit, Refusal
from tierd.runtime import metrics
from tierd.runtime.tasks import spawn, until_ready
from tierd.server.callers import Attached, Auth, Clients
from tierd.server.sockets import Listener
from tierd.transfer.opener import Windows
from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire

MAX_CONNECTIONS = 1024
_HELLO_SECONDS = 30


class AttachServer:
    """Listens on the attach socket, and serves each client's connection in a task of its own."""

    def __init__(self, path: str, clients: Clients, windows: Windows, auth: Auth) -> None:
        self._clients, self._windows, self._auth = clients, windows, auth
        self._connections: dict[socket.socket, asyncio.Task[None]] = {}
        self.listener = Listener(path, socket.SOCK_SEQPACKET, self._accept)

    async def stop(self) -> None:
        """Stops listening, and closes each client's connection once its copies have ended."""
        await self.listener.close()
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        if self._connections:
            await asyncio.wait(self._connections.values(), timeout=5)

    def _accept(self, connection: socket.socket) -> None:
        self._connections[connection] = spawn(self._serve(connection))

    async def _serve(self, connection: socket.socket) -> None:
        client = None
        try:
            async with asyncio.timeout(_HELLO_SECONDS):
                await until_ready(connection)
            while True:
                data, fds, flags, _ = socket.recv_fds(connection, wire.MAX_ATTACH_BYTES, 1)
                try:
                    if not data:
                        return
                    request = _parse(data, fds, flags)
                    if client:
                        response = await self._answer(client, request, fds)
                    else:
                        client = self._hello(request)
                        response = pb.AttachResponse(
                            id=client.id, open_gpus=self._windows.open_gpus, has_call_socket=True
                        )
                except Refusal as refusal:
                    metrics.REFUSALS.labels(refusal.reason).inc()
                    response = pb.AttachResponse(error=str(refusal), reason=refusal.reason)
                finally:
                    for fd in fds:
                        os.close(fd)
                connection.send(response.SerializeToString())
                if not client:
                    return
                await until_ready(connection)
        except (OSError, MemoryError):
            pass  # The client died, never said hello or does not read. If alive, it attaches again.
        finally:
            if client:
                await self._clients.detach(client)
            del self._connections[connection]
            connection.close()

    def _hello(self, request: pb.AttachRequest) -> Attached:
        if not request.HasField("hello"):
            raise Invalid("the first message must be a Hello")
        if len(self._connections) > MAX_CONNECTIONS:
            raise OverLimit(f"the daemon has {MAX_CONNECTIONS} clients already")
        tenant = self._auth.identify(request.hello.tenant, request.hello.token).tenant
        return self._clients.attach(tenant, checked_label("pod", request.hello.pod))

    async def _answer(
        self, client: Attached, request: pb.AttachRequest, fds: list[int]
    ) -> pb.AttachResponse:
        if request.HasField("add_window"):
            if len(fds) != 1:
                raise Invalid("AddWindow must come with one memfd")
            client.check_room()
            opened = await self._windows.open(request.add_window, fds[0])
            return pb.AttachResponse(id=client.add(opened))
        if request.HasField("release_window"):
            if (window := client.windows.pop(id := request.release_window.window_id, None)) is None:
                raise NotAttached("unknown window")
            await window.close()
            return pb.AttachResponse(id=id)  # An empty packet would read as a closed connection.
        raise Invalid("expected AddWindow or ReleaseWindow")


def _parse(data: bytes, fds: list[int], flags: int) -> pb.AttachRequest:
    if flags & socket.MSG_CTRUNC and not fds:  # The kernel could not hand over even one.
        raise OverLimit("the daemon has no descriptors left for a window: raise its ulimit -n")
    if flags & (socket.MSG_TRUNC | socket.MSG_CTRUNC):
        raise Invalid(f"a message has at most {wire.MAX_ATTACH_BYTES} bytes and one descriptor")
    try:
        return pb.AttachRequest.FromString(data)
    except DecodeError:
        raise Invalid("the message is not an AttachRequest") from None
