"""The gRPC side of the transport. It opens at its first call, so most clients never start gRPC."""

import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from urllib.parse import quote

import grpc

from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import rpcs, wire
from tierd.v1.rpcs import Request, Response, Rpc
from tierd.v1.tls import SCHEME, Pems
from tierd_client._transport import resources
from tierd_client._transport.tls import Tls, never_connected

_OPTIONS = (
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's back-off.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)
_PLAIN_OPTIONS = (*_OPTIONS, ("grpc.default_authority", "localhost"))  # TLS checks the real name.

# gRPC's core takes 4 descriptors, and a pool of 4 to 16 threads with 2 more beside it.
_CORE_DESCRIPTORS = 8
_CORE_THREADS = min(max(os.cpu_count() or 1, 4), 16) + 4

Metadata = list[tuple[str, str]]

_stuck: list[grpc.Channel] = []  # Closing one of these would never return.


class Stream(Protocol):
    """The answers to a streaming call. Reading them raises grpc.RpcError when the call ends."""

    def __iter__(self) -> Iterator[Any]: ...
    def cancel(self) -> object: ...


def need_core() -> None:
    """Checks that gRPC's core could start."""
    resources.need_threads(_CORE_THREADS)
    resources.need_descriptors(_CORE_DESCRIPTORS)


class GrpcCore:
    """Keeps gRPC's core running from a client's first gRPC call until it closes.

    The core starts with a process's first channel and stops with its last. Starting is the step
    that aborts the process if it lacks descriptors, so a reconnect must not repeat it.
    """

    _lock = threading.Lock()  # It is shared, or one client's check could starve another's start.

    def __init__(self, address: str, socket_path: str | None, tls: Tls | None) -> None:
        self.tls = tls
        self._target = f"unix:{quote(socket_path)}" if socket_path else address.removeprefix(SCHEME)
        self._idle: grpc.Channel | None = None  # It makes no call, and so never connects.

    def open_channel(self) -> tuple[grpc.Channel, Pems | None]:
        """Also returns the certificates that the channel has, which it keeps for good."""
        with self._lock:
            resources.need_message(0)
            if not self._idle:
                need_core()
                self._idle = grpc.insecure_channel(self._target, _PLAIN_OPTIONS)
            if not self.tls:
                return grpc.insecure_channel(self._target, _PLAIN_OPTIONS), None
        pems = self.tls.read()
        return self.tls.open_channel(self._target, [*_OPTIONS], pems), pems

    @property
    def running(self) -> bool:
        return self._idle is not None

    def stop(self) -> None:
        """Lets gRPC's core stop. The next channel starts it again."""
        with self._lock:
            if self._idle:
                self._idle.close()
                self._idle = None

    @staticmethod
    def _after_fork() -> None:
        GrpcCore._lock = threading.Lock()


os.register_at_fork(after_in_child=GrpcCore._after_fork)


class Channel:
    """One session's gRPC channel.

    Its calls must be shielded from signal handlers. Once it is closed they raise ValueError, as
    gRPC's own do.
    """

    def __init__(self, core: GrpcCore) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._methods: dict[Rpc[Any, Any], Callable[..., Any]] = {}
        self._pems: Pems | None = None
        self._replaced: list[grpc.Channel] = []  # Other threads may still be calling on these.
        self._closed = False

    def method(self, rpc: Rpc[Any, Any]) -> Callable[..., Any]:
        with self._lock:
            if self._closed:
                raise ValueError("the channel is closed")
            if rpc not in self._methods:
                if not self._channel:
                    self._channel, self._pems = self._core.open_channel()
                channel = self._channel
                kind = channel.unary_stream if rpc in rpcs.STREAMS else channel.unary_unary
                path = f"/{wire.SERVICE}/{rpc.name}"
                self._methods[rpc] = kind(
                    path, rpc.request.SerializeToString, rpc.response.FromString
                )
            return self._methods[rpc]

    def call(
        self, rpc: Rpc[Request, Response], request: Request, timeout: float, metadata: Metadata
    ) -> Response:
        """Makes a unary call. If it raises OutOfResources, nothing was sent."""
        method: Callable[..., Response] = self.method(rpc)
        size = wire.MAX_KEY_BYTES * len(getattr(request, "keys", ()))
        if isinstance(request, (pb.PutRequest, pb.GetRequest)) and not request.HasField("span"):
            size += len(request.keys) * request.namespace.block_bytes
        resources.need_message(size)
        try:
            return method(request, timeout, metadata)
        except grpc.RpcError as failure:
            # gRPC connects again by itself, with the certificates that the channel began with.
            if not (never_connected(failure.details() or "") and self._renew(rpc, method)):
                raise
        method = self.method(rpc)
        return method(request, timeout, metadata)

    def stream(self, rpc: Rpc[Request, Any], request: Request, metadata: Metadata) -> Stream:
        method: Callable[..., Stream] = self.method(rpc)
        if self._renew(rpc, method):  # A stream fails only as it is read, too late to try again.
            method = self.method(rpc)
        resources.need_threads(1)  # gRPC starts one for the channel's streams.
        try:
            return method(request, None, metadata)
        except RuntimeError as error:  # That thread did not start, so no stream can end.
            with self._lock:
                _stuck.append(self._channel)
                self._channel, self._methods = None, {}
            raise resources.no_thread(error) from None

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in filter(None, (self._channel, *self._replaced)):
                channel.close()
            self._channel, self._methods, self._replaced = None, {}, []

    def _renew(self, rpc: Rpc[Any, Any], method: Callable[..., Any]) -> bool:
        """Gives up a channel whose files have changed. Returns whether `method` is out of date."""
        if not self._core.tls:
            return False
        pems = self._core.tls.read()
        with self._lock:
            if self._channel and pems != self._pems:
                self._replaced.append(self._channel)
                self._channel, self._methods = None, {}
            return self._methods.get(rpc) is not method
