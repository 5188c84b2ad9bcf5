"""One connection to one life of the daemon: a gRPC channel and, on a Unix socket, a lifeline."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

import grpc

from tierd.v1 import attach_pb2, wire
from tierd.v1 import block_store_pb2 as pb
from tierd_client.errors import TierdError, Timeout, Unavailable, from_daemon
from tierd_client.lifeline import Lifeline

T = TypeVar("T")

_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the old one's back-off
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
)
_LAST_WORDS_SECONDS = 0.5  # between a stopping daemon's last answer and its hanging up


@dataclass(frozen=True)
class Options:
    address: str
    pod: str
    tenant: str
    timeout: float
    token: Callable[[], str] = field(repr=False)  # from a file, it may change

    @property
    def socket_path(self) -> str | None:
        if self.address.startswith(("unix:", "/", ".")) or ":" not in self.address:
            return self.address.removeprefix("unix://").removeprefix("unix:")
        return None


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.closing = False
        self.ended = threading.Event()  # the daemon has let go of all that it was lent
        self.responsive = threading.Event()
        self.responsive.set()
        token = self._read_token()
        self._probing = threading.Lock()
        path = options.socket_path
        self._channel = grpc.insecure_channel(
            f"unix:{quote(path)}" if path else options.address, _OPTIONS
        )
        self._methods: dict[str, Any] = {}
        self.lifeline = Lifeline(path, self._end) if path else None
        self.hello: Future[attach_pb2.AttachResponse] = Future()
        if self.lifeline:
            hello = attach_pb2.Hello(tenant=options.tenant, pod=options.pod, token=token)
            self.hello = self.lifeline.ask(attach_pb2.AttachRequest(hello=hello))
        else:
            self.hello.set_result(attach_pb2.AttachResponse())

    def caller(self, request_id: str | None = None) -> pb.Caller:
        client_id = self.wait(self.hello).id
        return pb.Caller(client_id=client_id, pod=self.options.pod, request_id=request_id)

    def wait(self, answer: Future[T], extra_seconds: float = 0) -> T:
        """Waits for an answer on the lifeline."""
        try:
            return answer.result(self.options.timeout + extra_seconds)
        except TimeoutError:
            raise self._timed_out() from None

    def call(self, name: str, request: Any, revoke: Callable[[], None] | None = None) -> Any:
        """Calls `revoke` before it raises, unless the daemon has surely finished with the call."""
        self.wait(self.hello)  # if it is refused, that is the cause to report
        finished = False
        try:
            response = self.method(name)(request, self.options.timeout, self._metadata)
            finished = True
            return response
        except grpc.RpcError as failure:
            error, finished = self.explain(failure)
            raise error from None
        except ValueError:  # another thread has closed the channel, so nothing was sent
            finished = True
            raise Unavailable("the daemon has gone") from None
        finally:
            if revoke and not finished:
                revoke()

    def stream(self, name: str, request: Any) -> Any:
        self.wait(self.hello)
        try:
            return self.method(name)(request, None, self._metadata)
        except ValueError:  # another thread has closed the channel
            raise Unavailable("the daemon has gone") from None

    def method(self, name: str) -> Any:
        if name not in self._methods:
            method = pb.DESCRIPTOR.services_by_name["BlockStore"].methods_by_name[name]
            kind = (
                self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
            )
            self._methods[name] = kind(
                f"/{wire.SERVICE}/{name}",
                getattr(pb, method.input_type.name).SerializeToString,
                getattr(pb, method.output_type.name).FromString,
            )
        return self._methods[name]

    def explain(self, failure: Any) -> tuple[TierdError, bool]:
        """The error to raise, and whether the daemon has finished with the call."""
        trailers = dict(failure.trailing_metadata() or ())
        if reason := trailers.get(wire.REASON_METADATA):
            if reason == "unauthenticated":
                with suppress(TierdError):
                    self._read_token()
            return from_daemon(reason, failure.details(), int(trailers[wire.COUNT_METADATA])), True
        if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(), False
        message = f"tierd at {self.options.address}: {failure.details()}"
        if failure.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return TierdError(message), False
        self.close()
        return Unavailable(message), self.ended.wait(min(_LAST_WORDS_SECONDS, self.options.timeout))

    def close(self) -> None:
        self.closing = True
        if self.lifeline:
            self.lifeline.hang_up()
            self._channel.close()
        else:
            self._end()

    def _read_token(self) -> str:
        token = self.options.token()
        bearer = [("authorization", f"Bearer {token}")] if token else []
        self._metadata = [(wire.TENANT_METADATA, self.options.tenant), *bearer]
        return token

    def _end(self) -> None:
        self.closing = True
        self.ended.set()
        self.responsive.set()
        self._channel.close()

    def _timed_out(self) -> Timeout:
        """From here on calls fail at once, until the daemon answers a probe."""
        if self._probing.acquire(blocking=False):
            self.responsive.clear()
            threading.Thread(target=self._probe, name="tierd-probe", daemon=True).start()
        return Timeout(
            f"tierd at {self.options.address} did not answer in {self.options.timeout:g}s"
        )

    def _probe(self) -> None:
        request = pb.LookupRequest(namespace=pb.Namespace(name="probe", block_bytes=1))
        try:
            while not self.closing:
                try:
                    self.method("Lookup")(request, 5, self._metadata)
                except grpc.RpcError as failure:
                    if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                        continue
                except ValueError:
                    pass
                return
        finally:
            self.responsive.set()
            self._probing.release()
