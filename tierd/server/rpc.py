"""Serves the RPCs over gRPC, with health checking and reflection."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tierd import metrics
from tierd.errors import Invalid, Refusal, StartError
from tierd.server import requests
from tierd.server.auth import Auth, Identity
from tierd.server.clients import Clients
from tierd.server.service import Service
from tierd.store.call import Call
from tierd.tasks import Signal, spawn
from tierd.turns import TENANT
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire

MAX_CALLS = 4096
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second daemon would silently share the port
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
)

# gRPC logs a traceback when a caller dies just before its answer.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: "ExecuteBatchError" not in record.getMessage()
)

Context = Any  # grpc.aio.ServicerContext


class RpcServer:
    def __init__(self, service: Service, clients: Clients, auth: Auth, changed: Signal) -> None:
        self.calls: dict[asyncio.Task[Any], Call] = {}
        self._clients = clients
        self._auth = auth
        self._changed = changed
        self._server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        handlers = {}
        for method in pb.DESCRIPTOR.services_by_name["BlockStore"].methods:
            work = getattr(service, method.name.lower())
            codecs = (
                partial(_decode, getattr(pb, method.input_type.name)),
                getattr(pb, method.output_type.name).SerializeToString,
            )
            if method.server_streaming:
                handler = grpc.unary_stream_rpc_method_handler(self._stream(work), *codecs)
            else:
                handler = grpc.unary_unary_rpc_method_handler(self._unary(work), *codecs)
            handlers[method.name] = handler
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(wire.SERVICE, handlers)]
        )
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (wire.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)

    def listen(self, setting: str, address: str) -> int:
        try:
            return int(self._server.add_insecure_port(address))
        except RuntimeError:
            raise StartError(f"cannot listen on {address} ({setting}): is it in use?") from None

    async def start(self) -> None:
        await self._health.set(wire.SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def stop(self) -> None:
        """Lets running calls answer with what they have."""
        await self._health.enter_graceful_shutdown()
        for call in self.calls.values():
            self._hurry(call)
        await self._server.stop(grace=0.5)

    def _unary(self, work: Callable[[Call, Any], Coroutine[Any, Any, Any]]) -> Any:
        timer = metrics.CALL_SECONDS.labels(work.__name__)

        async def handle(request: Any, context: Context) -> Any:
            start = time.monotonic()
            try:
                call = self._call(request, context, self._identify(context))
                # gRPC cancels this handler at the deadline. The work ends in its own time.
                task = spawn(work(call, request))
                self.calls[task] = call
                task.add_done_callback(self.calls.pop)
                try:
                    return await asyncio.shield(task)
                except asyncio.CancelledError:
                    self._hurry(call)
                    raise
            except Refusal as refusal:
                await _abort(context, refusal)
            finally:
                timer.observe(time.monotonic() - start)

        return handle

    def _stream(self, work: Callable[[Call, Any], AsyncGenerator[Any, None]]) -> Any:
        async def handle(request: Any, context: Context) -> None:
            try:
                call = self._call(request, context, identity := self._identify(context))
                async with aclosing(work(call, request)) as responses:
                    async for response in responses:
                        self._auth.check_again(identity)
                        await context.write(response)
            except Refusal as refusal:
                await _abort(context, refusal)

        return handle

    def _identify(self, context: Context) -> Identity:
        metadata = dict(context.invocation_metadata() or ())
        scheme, _, token = metadata.get("authorization", "").partition(" ")
        token = token if scheme.lower() == "bearer" else ""
        identity = self._auth.identify(metadata.get(wire.TENANT_METADATA, ""), token)
        TENANT.set(identity.tenant)
        return identity

    def _call(self, request: Any, context: Context, identity: Identity) -> Call:
        if isinstance(request, Invalid):
            raise request
        tenant = identity.tenant
        if (
            identity.admin
            and request.DESCRIPTOR.fields_by_name.get("namespace")
            and not self._auth.is_listed(tenant)
        ):
            raise Invalid(f"there is no tenant {tenant!r}: name the one that this call is for")
        call = Call(tenant, requests.deadline(context.time_remaining()), admin=identity.admin)
        if namespace := getattr(request, "namespace", None):
            call.model = requests.label("namespace.model", namespace.model)
            call.key_scheme = requests.label("namespace.key_scheme", namespace.key_scheme)
        if caller := getattr(request, "caller", None):
            call.pod = requests.label("caller.pod", caller.pod)
            call.request_id = requests.label("caller.request_id", caller.request_id)
            client = self._clients.attached.get(caller.client_id)
            if client and client.engine.tenant == tenant:
                call.engine, call.pod = client.engine, call.pod or client.engine.pod
        return call

    def _hurry(self, call: Call) -> None:
        call.deadline = 0
        self._changed.fire()


def _decode(kind: type[Message], data: bytes) -> Message | Invalid:
    """Returns its error: if raised here, gRPC would log a traceback and answer UNKNOWN."""
    try:
        return kind.FromString(data)
    except DecodeError:
        return Invalid(f"the message is not a {kind.__name__}")


async def _abort(context: Context, refusal: Refusal) -> NoReturn:
    metrics.REFUSALS.labels(refusal.reason).inc()
    metrics.TENANT_REFUSALS.labels(metrics.tenant_label(TENANT.get())).inc()
    trailers = ((wire.REASON_METADATA, refusal.reason), (wire.COUNT_METADATA, str(refusal.count)))
    await context.abort(grpc.StatusCode[refusal.code], str(refusal), trailers)
    raise AssertionError("abort always raises")
