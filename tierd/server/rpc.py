"""Serves the RPCs over gRPC, and bounds the memory of the blocks inside its messages."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tierd.core.errors import Invalid, OverLimit, Refusal, StartError, Unauthenticated
from tierd.index.node import NodeIndex
from tierd.runtime.tasks import spawn
from tierd.runtime.workers import Turns
from tierd.server.callers import Identity
from tierd.server.service import MAX_CALLS, Method, Service, Streamer, count_refusal
from tierd.store.call import MAX_WAIT, Call
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import rpcs, wire
from tierd.v1.rpcs import Request, Response, Rpc

MAX_RUNNING_BYTES = 2 * wire.MAX_INLINE_BYTES
MAX_UPLOADS = 2
STALL_SECONDS = 3.0  # This is less than a client's default timeout.
HURRIED_SECONDS = 0.5
_GRACE_SECONDS = 0.5
_MAX_LATER_SERVERS = 16  # Each keeps the connections that came before its socket was removed.
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Otherwise a second daemon would silently share the port.
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    # Probing would widen every stream's flow control window, and let waiting uploads in early.
    ("grpc.http2.bdp_probe", 0),
)

# gRPC logs a traceback when a caller dies just before its answer.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: "ExecuteBatchError" not in record.getMessage()
)


class InlineBudget:
    """Counts the inline bytes of calls, from their start until their answer has been sent."""

    def __init__(self, index: NodeIndex) -> None:
        self._index = index
        self._running = Counter[int]()  # The keys are tenants' numbers.

    def take(self, tenant: str, size: int) -> Callable[[], None]:
        """Raises if there is no room, or returns the function that gives the room back."""
        own = self._running[number := self._index.tenant_number(tenant)]
        # A tenant's part may be less than one call, so a lone call may use what the others leave.
        lone = not own and self._running.total() + size <= MAX_RUNNING_BYTES
        if size and not lone and own + size > self._index.per_tenant(MAX_RUNNING_BYTES):
            raise OverLimit("too many inline calls are running: retry, or use a window")
        self._running[number] += size
        return lambda: self._running.subtract({number: size})


class Uploads:
    """Lets a few Put messages arrive at once. gRPC's flow control keeps the rest at their senders.

    A message's size is unknown until all of it is here, so each counts as the largest. Senders that
    stall must not keep the others out. So once no place has come free for STALL_SECONDS, a message
    may arrive without one, if it does so within HURRIED_SECONDS. That bounds its memory too.
    """

    def __init__(self) -> None:
        self._places_taken = 0
        self._waiting = Turns[asyncio.Future[None]]()
        self._last_taken = 0.0

    async def receive(self, sender: Hashable, read: Callable[[], Awaitable[bytes]]) -> bytes:
        has_place = await self._take_place(sender)
        try:
            async with asyncio.timeout(MAX_WAIT if has_place else HURRIED_SECONDS):
                return await read()
        except TimeoutError:
            raise OverLimit("the message was slow to arrive: retry, or send less at once") from None
        finally:
            if has_place:
                self._pass_place_on()

    async def _take_place(self, sender: Hashable) -> bool:
        """Waits for a place. Returns False if none has come free for STALL_SECONDS."""
        if self._places_taken < MAX_UPLOADS:
            self._places_taken, self._last_taken = self._places_taken + 1, time.monotonic()
            return True
        if self._patience() <= 0:
            return False
        self._waiting.put(sender, turn := asyncio.get_running_loop().create_future())
        try:
            while not turn.done() and (seconds := self._patience()) > 0:
                await asyncio.wait([turn], timeout=seconds)
        except asyncio.CancelledError:
            if not turn.cancel():  # The place came first.
                self._pass_place_on()
            raise
        return not turn.cancel()

    def _patience(self) -> float:
        return self._last_taken + STALL_SECONDS - time.monotonic()

    def _pass_place_on(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.take()).done():
                turn.set_result(None)
                self._last_taken = time.monotonic()
                return
        self._places_taken -= 1


class RpcServer:
    """The gRPC server, on the Unix socket and on TCP."""

    def __init__(self, service: Service, budget: InlineBudget) -> None:
        self._service, self._budget, self._uploads = service, budget, Uploads()
        self._health = health.aio.HealthServicer()
        self._server = self._new_server()
        self._later_servers: list[grpc.aio.Server] = []

    def listen(self, setting: str, address: str, tls: grpc.ServerCredentials | None = None) -> int:
        return _listen(self._server, setting, address, tls)

    async def listen_again(self, address: str) -> None:
        """A running gRPC server takes no new address, so the socket gets a server of its own."""
        if len(self._later_servers) >= _MAX_LATER_SERVERS:
            # It goes first, since it removes its socket's path as it stops.
            await self._later_servers.pop(0).stop(_GRACE_SECONDS)
        _listen(server := self._new_server(), "socket", address)
        self._later_servers.append(server)
        await server.start()

    async def start(self) -> None:
        await self._health.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        """Lets running calls answer with what they have."""
        await self._health.enter_graceful_shutdown()
        for call in self._service.running.values():
            call.hurry()
        servers = self._server, *self._later_servers
        await asyncio.gather(*(server.stop(_GRACE_SECONDS) for server in servers))

    def _new_server(self) -> grpc.aio.Server:
        server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        handlers = {name: self._handler(method) for name, method in self._service.methods.items()}
        for rpc, handle in self._service.streams.items():
            stream = partial(self._stream, rpc, handle)
            handlers[rpc.name] = grpc.unary_stream_rpc_method_handler(stream)
        block_store = grpc.method_handlers_generic_handler(wire.SERVICE, handlers)
        server.add_generic_rpc_handlers([block_store])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        return server

    def _handler(self, method: Method[Request, Response]) -> grpc.RpcMethodHandler:
        async def unary(data: bytes, context: ServicerContext) -> bytes:
            return await self._answer(method, data, context)

        async def upload(_: object, context: ServicerContext) -> bytes:
            return await self._answer(method, None, context)

        if method.rpc.name == rpcs.PUT.name:
            # It is still unary on the wire, but this way gRPC reads the message only when asked.
            return grpc.stream_unary_rpc_method_handler(upload)
        return grpc.unary_unary_rpc_method_handler(unary)

    async def _answer(
        self, method: Method[Request, Response], data: bytes | None, context: ServicerContext
    ) -> bytes:
        start = time.monotonic()
        try:
            call, task = await self._start(method, data, context)
            try:
                # gRPC cancels this handler at the deadline. The work ends in its own time.
                return (await asyncio.shield(task)).SerializeToString()
            except asyncio.CancelledError:
                call.hurry()
                raise
        except Refusal as refusal:
            _refuse(context, refusal)
            return b""
        except MemoryError:
            _refuse(context, OverLimit("the daemon is out of memory or address space"))
            return b""
        finally:
            method.timer.observe(time.monotonic() - start)

    async def _start(
        self, method: Method[Request, Response], data: bytes | None, context: ServicerContext
    ) -> tuple[Call, asyncio.Task[Response]]:
        identity = self._identify(context)
        if data is None:
            data = await self._uploads.receive((identity.tenant, context.peer()), context.read)
            if data is grpc.aio.EOF:
                raise Invalid("the call has no message")
        call, request = self._service.open(method.rpc, data, identity, context.time_remaining())
        give_back = self._budget.take(call.tenant, _inline_bytes(request))
        task = spawn(method.handle(call, request))
        self._service.running[task] = call
        task.add_done_callback(self._service.running.pop)
        # The handler's own task ends when the answer has been sent, or the caller has gone.
        handler = asyncio.current_task()
        assert handler
        handler.add_done_callback(lambda _: task.add_done_callback(lambda _: give_back()))
        return call, task

    async def _stream(
        self, rpc: Rpc[Any, Any], handle: Streamer, data: bytes, context: ServicerContext
    ) -> None:
        service = self._service
        try:
            identity = self._identify(context)
            call, request = service.open(rpc, data, identity, context.time_remaining())
            async with aclosing(handle(call, request)) as responses:
                async for response in responses:
                    if service.auth.identify(identity.tenant, identity.token) != identity:
                        raise Unauthenticated("this token's rights have changed: call again")
                    await context.write(response.SerializeToString())
        except Refusal as refusal:
            _refuse(context, refusal)

    def _identify(self, context: ServicerContext) -> Identity:
        metadata = dict(context.invocation_metadata() or ())
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        token = token if scheme.lower() == "bearer" else ""
        return self._service.auth.identify(metadata.get(wire.TENANT_METADATA, ""), token)


def _listen(
    server: grpc.aio.Server, setting: str, address: str, tls: grpc.ServerCredentials | None = None
) -> int:
    try:
        if tls:
            return int(server.add_secure_port(address, tls))
        return int(server.add_insecure_port(address))
    except RuntimeError:
        raise StartError(f"cannot listen on {address} ({setting}): is it in use?") from None


def _inline_bytes(request: Message) -> int:
    """Counts a call's inline bytes. One that is too large counts 0, and its handler refuses it."""
    if not isinstance(request, pb.PutRequest | pb.GetRequest) or request.HasField("span"):
        return 0
    size = len(request.keys) * request.namespace.block_bytes
    return size if size <= wire.MAX_INLINE_BYTES else 0


def _refuse(context: ServicerContext, refusal: Refusal) -> None:
    """Avoids `context.abort`, since any traceback keeps the message until a full collection."""
    refusal.__traceback__ = refusal.__context__ = None
    count_refusal(refusal)
    context.set_code(grpc.StatusCode[refusal.code])
    context.set_details(str(refusal))
    context.set_trailing_metadata(
        ((wire.REASON_METADATA, refusal.reason), (wire.COUNT_METADATA, str(refusal.count)))
    )
