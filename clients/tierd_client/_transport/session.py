"""Sends each call to the daemon, and connects again when the daemon restarts.

A client has one `Connection`, which opens a `Session` with each run of the daemon. On a Unix
socket, a session is attached, and its calls take the call socket if the daemon has one. All other
calls take gRPC.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import grpc

from tierd.v1 import attach_pb2, calls_pb2, rpcs, wire
from tierd.v1 import block_store_pb2 as pb
from tierd.v1.frames import frame
from tierd.v1.rpcs import Request, Response, Rpc
from tierd_client._transport.channel import Channel, GrpcCore, Stream, need_core
from tierd_client._transport.resources import start_thread
from tierd_client._transport.sockets import AttachSocket, CallConnection, CallLost, HungUp, Silent
from tierd_client._transport.threads import cleaner, shielded
from tierd_client._transport.tls import Tls, likely_cause_without_tls
from tierd_client.errors import OutOfResources, TierdError, Timeout, Unavailable, from_daemon

T = TypeVar("T")

_HANG_UP_SECONDS = 0.5  # A stopping daemon hangs up this soon after its last answer.
_PROBE_SECONDS = 5

_RETRY_SECONDS = 0.25
_GRACE_SECONDS = 0.05  # A daemon that has only just woken up gets this long to answer the probe.
_CORE_STOP_SECONDS = 0.1  # gRPC's core stops on threads of its own, and does not say when.

_all: weakref.WeakSet["Connection"] = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """A client's checked settings. `token` is a function, since a token file may change."""

    address: str
    pod: str
    tenant: str
    timeout: float
    token: Callable[[], str] = field(repr=False)
    grpc_only: bool = False
    tls: Tls | None = None

    @property
    def socket_path(self) -> str | None:
        if self.address.startswith(("unix:", "/", ".")) or ":" not in self.address:
            return self.address.removeprefix("unix://").removeprefix("unix:")
        return None


class Session:
    """The client's state with one run of the daemon: its id, its sockets and its channel.

    `responsive` is cleared by a timeout, and set again when the daemon answers a probe. `closing`
    means that no new call should use this session. `ended` is set once the daemon has let go of all
    that it was lent.
    """

    def __init__(self, options: Options, core: GrpcCore) -> None:
        self.options = options
        self.closing = False
        self.ended = threading.Event()
        self.responsive = threading.Event()
        self.responsive.set()
        token = self._read_token()
        self._probing = threading.Lock()
        path = options.socket_path
        self._channel = Channel(core)
        self._greeting: attach_pb2.AttachResponse | None = None
        self._idle: list[CallConnection] = []
        self._connections: set[weakref.ref[CallConnection]] = set()  # Idle and busy alike.
        self.attach_socket = AttachSocket(path, self._end) if path else None
        self.hello: Future[attach_pb2.AttachResponse] = Future()
        if self.attach_socket:
            hello = attach_pb2.Hello(tenant=options.tenant, pod=options.pod, token=token)
            self.hello = self.attach_socket.ask(attach_pb2.AttachRequest(hello=hello))
        else:
            self.hello.set_result(attach_pb2.AttachResponse())

    def greeting(self) -> attach_pb2.AttachResponse:
        """Waits for the daemon's answer to Hello, and raises it if it is a refusal."""
        if self._greeting is None:
            self._greeting = shielded(lambda: self.wait(self.hello))
        return self._greeting

    @property
    def has_call_socket(self) -> bool:
        return self.greeting().has_call_socket and not self.options.grpc_only

    def caller(self, request_id: str | None = None) -> pb.Caller:
        return pb.Caller(client_id=self.greeting().id, pod=self.options.pod, request_id=request_id)

    def wait(self, answer: Future[T], extra_seconds: float = 0) -> T:
        """Waits for an answer on the attach socket."""
        try:
            return answer.result(self.options.timeout + extra_seconds)
        except TimeoutError:
            raise self._timed_out() from None

    def call(
        self,
        rpc: Rpc[Request, Response],
        request: Request,
        revoke: Callable[[], None] | None = None,
        connection: CallConnection | None = None,
    ) -> Response:
        """Makes one call. Before it raises it calls `revoke`, unless the daemon has surely
        finished.

        `connection` is one from `take_connection`, for a call that must not fall back to gRPC.
        """
        data = self.request_frame(rpc, request) if self.has_call_socket else b""
        finished = False
        try:
            if not connection and 0 < len(data) <= wire.MAX_FRAME_BYTES:
                connection = self.take_connection()
            if not connection:
                # An interrupt inside gRPC can leave the channel's lock held for good.
                timeout, metadata = self.options.timeout, self._metadata
                response = shielded(lambda: self._channel.call(rpc, request, timeout, metadata))
                finished = True
                return response
            answer = self._exchange(connection, data)
            finished = True
            self.keep_connection(connection)
            if answer.HasField("refusal"):
                raise self.refused(answer.refusal)
            return rpc.response.FromString(answer.response)
        except OutOfResources:
            finished = True  # Nothing was sent.
            raise
        except CallLost as failure:
            assert connection
            error, finished = self.lost(connection, failure)
            raise error from None
        except grpc.RpcError as failure:
            error, finished = self.explain(failure)
            raise error from None
        except ValueError:
            if finished or connection or not self.closing:
                raise
            error, finished = self._gone("the daemon has gone")  # It closed the channel.
            raise error from None
        finally:
            if revoke and not finished:
                revoke()

    def request_frame(self, rpc: Rpc[Request, Any], request: Request, ring: bool = False) -> bytes:
        envelope = calls_pb2.Request(
            method=rpc.name,
            message=request.SerializeToString(),
            token=self._token,
            timeout_seconds=self.options.timeout,
            ring=ring,
        )
        return frame(calls_pb2.ClientFrame(request=envelope))

    def take_connection(self) -> CallConnection | None:
        """Lends one thread a connection to the call socket. If there is none, use gRPC."""
        try:
            return self._idle.pop()
        except IndexError:
            return shielded(self._connect) if self.has_call_socket else None

    def keep_connection(self, connection: CallConnection) -> None:
        """Takes back a connection whose call has ended."""
        if not self.closing:
            self._idle.append(connection)

    def refused(self, refusal: calls_pb2.Refusal) -> TierdError:
        if refusal.reason == "unauthenticated":
            with suppress(TierdError):
                self._read_token()
        return from_daemon(refusal.reason, refusal.message, refusal.count)

    def lost(self, connection: CallConnection, failure: CallLost) -> tuple[TierdError, bool]:
        """Does what `explain` does, for a call on the call socket."""
        connection.hang_up()
        error: TierdError
        if isinstance(failure, Silent):
            error, finished = self._timed_out(), False
        else:
            error, finished = self._gone(f"tierd at {self.options.address} has hung up")
        error.count = failure.count
        return error, finished

    def stream(self, rpc: Rpc[Request, Any], request: Request) -> Stream:
        self.greeting()
        try:
            return shielded(lambda: self._channel.stream(rpc, request, self._metadata))
        except ValueError:  # Another thread has closed the channel.
            raise Unavailable("the daemon has gone") from None

    def explain(self, failure: Any) -> tuple[TierdError, bool]:
        """Returns the error for a failed gRPC call, and whether the daemon has finished with it."""
        trailers = dict(failure.trailing_metadata() or ())
        if reason := trailers.get(wire.REASON_METADATA):
            count = int(trailers[wire.COUNT_METADATA])
            refusal = calls_pb2.Refusal(message=failure.details(), reason=reason, count=count)
            return self.refused(refusal), True
        if failure.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(), False
        message = f"tierd at {self.options.address}: {failure.details()}"
        if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
            return TierdError(message, reason="unimplemented"), False
        if failure.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            return TierdError(message), False
        address, tls, details = self.options.address, self.options.tls, failure.details() or ""
        if tls and (cause := tls.likely_cause(details)):
            return self._gone(f"tierd at {address}: {cause} (gRPC says: {details})", "tls")
        if not (tls or self.attach_socket) and (
            cause := likely_cause_without_tls(address, details)
        ):
            message = f"tierd at {address}: {cause} (gRPC says: {details})"
        return self._gone(message)

    def close(self) -> None:
        self.closing = True
        if self.attach_socket:
            self.attach_socket.hang_up()
            self._disconnect()
        else:
            self._end()

    def probe(self) -> None:
        """Asks a silent daemon for an answer, on another thread, unless one is asking already."""
        if not self.responsive.is_set() and self._probing.acquire(blocking=False):
            try:
                start_thread("tierd-probe", self._probe)
            except BaseException:
                self._probing.release()
                raise

    def _connect(self) -> CallConnection | None:
        try:
            return self._open_connection(self.options.timeout)
        except Silent:
            raise self._timed_out() from None
        except OSError:
            return None

    def _open_connection(self, timeout: float) -> CallConnection | None:
        connection = CallConnection(f"{self.options.socket_path}{wire.CALLS_SUFFIX}", timeout)
        self._connections.add(weakref.ref(connection, self._connections.discard))
        try:
            return connection if not self.closing and connection.open(self.greeting().id) else None
        except HungUp:
            return None

    def _exchange(self, connection: CallConnection, request: bytes) -> calls_pb2.DaemonFrame:
        moved = 0
        try:
            connection.send(request)
            while (answer := connection.receive()).HasField("moved"):
                moved = answer.moved
        except BaseException as failure:
            connection.hang_up()
            if isinstance(failure, CallLost):
                failure.count = moved
            raise
        return answer

    def _read_token(self) -> str:
        token = self._token = self.options.token()
        bearer = [("authorization", f"Bearer {token}")] if token else []
        self._metadata = [(wire.TENANT_METADATA, self.options.tenant), *bearer]
        return token

    def _gone(self, message: str, reason: str = "") -> tuple[Unavailable, bool]:
        def close_and_wait() -> bool:
            self.close()
            return self.ended.wait(min(_HANG_UP_SECONDS, self.options.timeout))

        return Unavailable(message, reason=reason), shielded(close_and_wait)

    def _end(self) -> None:
        self.closing = True
        self.ended.set()
        self.responsive.set()
        self._disconnect()

    def _disconnect(self) -> None:
        self._channel.close()
        for reference in list(self._connections):
            if connection := reference():
                connection.hang_up()
        self._idle.clear()

    def _timed_out(self) -> Timeout:
        """Returns the error to raise. Calls then fail at once, until the daemon answers a probe."""
        shielded(self._start_probe)
        return Timeout(
            f"tierd at {self.options.address} did not answer in {self.options.timeout:g}s"
        )

    def _start_probe(self) -> None:
        self.responsive.clear()
        with suppress(OutOfResources):  # The next call starts the probe.
            self.probe()

    def _probe(self) -> None:
        try:
            while not (self.closing or self._answers()):
                pass
            self.responsive.set()
        except (OutOfResources, MemoryError):
            pass  # The next call starts it again.
        finally:
            self._probing.release()

    def _answers(self) -> bool:
        """Waits a while for any sign of the daemon. A refusal or a hang-up is one too."""
        if not wait([self.hello], _PROBE_SECONDS).done:
            return False
        try:
            if self.hello.exception():
                return True
            if self.has_call_socket:
                with suppress(OSError):
                    self._open_connection(timeout=3600)  # Each try stays in the daemon's backlog.
                    return True
            request = pb.LookupRequest(namespace=pb.Namespace(name="probe", block_bytes=1))
            self._channel.call(rpcs.LOOKUP, request, _PROBE_SECONDS, self._metadata)
        except Silent:
            return False
        except grpc.RpcError as failure:
            return failure.code() is not grpc.StatusCode.DEADLINE_EXCEEDED
        except ValueError:  # The channel is closed.
            pass
        return True


class Connection:
    """Keeps a session with whichever daemon is at the address, across restarts and forks."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.pid = os.getpid()
        self.current: Session | None = None
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._keeper: threading.Thread | None = None
        self._core = GrpcCore(options.address, options.socket_path, options.tls)
        _all.add(self)

    def session(self, grace: bool = True) -> Session:
        """Returns the session, or raises if the daemon is absent or silent since a timeout.

        With `grace`, a silent daemon first gets 50 ms to answer the probe.
        """
        session = self.current
        if session and session.responsive.is_set() and not session.closing:
            return session
        return shielded(partial(self._wait_for_session, _GRACE_SECONDS if grace else 0))

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        self._disconnect()

    def _disconnect(self) -> None:
        with self._lock:
            if self.current:
                self.current.close()
            self._core.stop()

    def _wait_for_session(self, seconds: float) -> Session:
        session = self._connect()
        session.probe()
        if not session.responsive.wait(seconds):
            raise Unavailable(f"tierd at {self.options.address} has not answered since a timeout")
        return self._connect() if session.closing else session

    def _connect(self) -> Session:
        cleaner.start()  # It is not running after a fork, or if threads were short.
        with self._lock:
            if self._closed.is_set():
                raise Unavailable("the client is closed")
            if not self._keeper and self.options.socket_path:
                self._keeper = start_thread("tierd-attach", self._keep)
            if not self.current or self.current.closing:
                self.current = Session(self.options, self._core)
            return self.current

    def _keep(self) -> None:
        """Attaches again by itself, so that an idle engine shows up in a restarted daemon."""
        while not self._closed.wait(_RETRY_SECONDS):
            with suppress(TierdError, MemoryError):
                self._connect().ended.wait()

    def _after_fork(self) -> None:
        """Drops the parent's session, which a child must not keep open. A call opens a new one."""
        if self.current and self.current.attach_socket:
            self.current.attach_socket.abandon()
        _inherited.append((self.current, self._core))
        self._core = GrpcCore(self.options.address, self.options.socket_path, self.options.tls)
        closed = self._closed.is_set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self.pid, self.current, self._keeper = os.getpid(), None, None
        if closed:
            self._closed.set()


_inherited: list[object] = []  # These are kept: destroying a parent's channel in a child can hang.


def _before_fork() -> None:
    """Stops gRPC if it could not restart: it does so on both sides of a fork, or aborts the
    process.
    """
    if using_grpc := [connection for connection in _all if connection._core.running]:
        try:
            shielded(need_core)
        except OutOfResources:
            for connection in using_grpc:
                shielded(connection._disconnect)
            time.sleep(_CORE_STOP_SECONDS)


def _after_fork() -> None:
    for connection in _all:
        connection._after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
