"""How two nodes talk: the connection, the handshake, and blocks on the wire. See peer.proto.

Frames pass on the event loop, and blocks on a thread. A deadline shuts the socket down, which also
wakes a thread that is blocked on it. A thread's use of the arena therefore always ends in time.
Every failure is an OSError.
"""

import asyncio
import hmac
import logging
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message

from tierd.core.blocks import (
    Generation,
    Mask,
    NamespaceId,
    Places,
    checked_keys,
    checked_label,
    checked_namespace,
    checked_tenant,
    checksum,
    namespace_seed,
)
from tierd.core.errors import Invalid
from tierd.core.units import Address
from tierd.runtime import metrics
from tierd.runtime.certificates import Certificates, file_of
from tierd.runtime.secret import Secret, load_and_follow
from tierd.runtime.tasks import until_ready
from tierd.runtime.workers import Workers
from tierd.settings.schema import ClusterSettings
from tierd.tiers.peer import records
from tierd.v1 import wire
from tierd.v1.frames import frame
from tierd.v1.peer_pb2 import PeerChain, PeerHello, PeerRequest, PeerResponse
from tierd.v1.tls import Files, Pems, first_certificate

T = TypeVar("T")
M = TypeVar("M", bound=Message)
log = logging.getLogger(__name__)

MAX_FRAME_BYTES = 2 << 20
MAX_READ_BYTES = 16 << 20  # One request reads at most this much, unless it is for a single block.
IDLE_SECONDS = 5.0  # A caller closes an idle connection after this. A listener waits twice as long.
MIGRATE_SECONDS = 20.0  # A listener works on an offer for this long. A caller waits twice as long.
_VERSION = 1
_NONCE_BYTES = 32
_HELLO_BYTES = 1024
# This is OpenSSL's SSL_OP_ENABLE_KTLS. Records must reach the TCP socket, so it stays off.
_KERNEL_TLS = 1 << 3
_SEGMENT_BYTES = 1 << 20


class ProtocolError(OSError):
    """The other end sent something that peer.proto does not allow."""


def check_chain(chain: PeerChain) -> None:
    """Raises ProtocolError unless a client could have stored it."""
    known, namespace = chain.namespace, chain.namespace.namespace
    try:
        checked_namespace(checked_tenant(known.tenant), namespace.name, namespace.block_bytes)
        checked_keys(chain.keys)
        for label in (namespace.model, namespace.key_scheme):
            checked_label("a label", label)
    except Invalid as error:
        raise ProtocolError(str(error)) from None
    too_long = len(namespace.traits.encode()) > wire.MAX_TRAITS_BYTES
    if too_long or not (known.tenant and chain.age_seconds >= 0):
        raise ProtocolError("its chain is not valid")


class Channel:
    """A connection between two nodes, with or without TLS."""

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
            except (UnicodeError, RuntimeError) as failure:  # The name is bad, or no thread starts.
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

    @property
    def can_use_records(self) -> bool:
        """A record's key travels in a frame, so only TLS keeps it secret."""
        return isinstance(self.socket, ssl.SSLSocket) and records.is_available()

    def close(self) -> None:
        self.socket.close()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Aborts the connection, and raises TimeoutError, if the body takes longer than this."""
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
        rest = memoryview(frame(message))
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
        with suppress(OSError):  # SSLSocket's own shutdown would carry on in plain text.
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)


class WrongSecret(OSError):
    """The other end has another cluster secret, or this end has none."""


class Handshake:
    """Each end of a connection proves that it has the cluster secret."""

    def __init__(self, settings: ClusterSettings) -> None:
        assert settings.secret_file
        self._secret = Secret("cluster.secret_file", settings.secret_file)
        self._settings = settings
        self._tls: Certificates[_Tls] | None = None

    async def load(self) -> None:
        """Reads the secret and the certificates, and follows their files. Raises StartError."""
        await load_and_follow([self._secret])
        if (settings := self._settings).tls_cert_file:
            files = Files(
                file_of("cluster.tls_cert_file", settings.tls_cert_file),
                file_of("cluster.tls_key_file", settings.tls_key_file),
                file_of("cluster.tls_ca_file", settings.tls_ca_file),
            )
            self._tls = Certificates(files, _Tls)
            # A node whose certificate has expired can still read from its peers.
            await self._tls.load_and_follow(must_be_valid=False)
            if not records.is_available():
                log.info("reads between peers would be faster with tierd's encryption extra")

    async def as_listener(self, channel: Channel) -> None:
        if tls := self._tls and self._tls.current:  # A renewal must not change it halfway.
            await channel.start_tls(tls.listener, server_side=True)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await channel.send(PeerHello(version=_VERSION, nonce=nonce))
        theirs = await _hello(channel)
        transcript = nonce + theirs.nonce + (tls.certificate if tls else b"")
        if not hmac.compare_digest(theirs.proof, self._proof(b"caller", transcript)):
            await channel.send(PeerHello())
            raise WrongSecret("its cluster secret is not this node's")
        await channel.send(PeerHello(proof=self._proof(b"listener", transcript)))

    async def as_caller(self, channel: Channel, seconds: float) -> None:
        hello = None
        try:
            with channel.within(seconds):
                if self._tls:
                    await channel.start_tls(self._tls.current.caller, server_side=False)
                hello = await _hello(channel)
                await self._answer(channel, hello)
        except OSError as error:
            # A listener with TLS waits in silence, and one without it greets in clear text.
            signs = ssl.SSLError if self._tls else (TimeoutError, ConnectionResetError)
            if hello or not isinstance(error, signs) or isinstance(error, ssl.CertificateError):
                raise
            raise (TimeoutError if isinstance(error, TimeoutError) else OSError)(
                f"{error}; check that cluster.tls_cert_file is set on all nodes or on none"
            ) from None

    async def _answer(self, channel: Channel, hello: PeerHello) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        transcript = hello.nonce + nonce
        if isinstance(channel.socket, ssl.SSLSocket):  # This way the proof cannot be relayed.
            transcript += channel.socket.getpeercert(binary_form=True) or b""
        proof = self._proof(b"caller", transcript)
        await channel.send(PeerHello(version=_VERSION, nonce=nonce, proof=proof))
        theirs = await channel.receive(PeerHello, _HELLO_BYTES)
        if not hmac.compare_digest(theirs.proof, self._proof(b"listener", transcript)):
            raise WrongSecret("its cluster secret is not this node's")

    def _proof(self, role: bytes, transcript: bytes) -> bytes:
        if not self._secret.digest:
            raise WrongSecret("cluster.secret_file cannot be read")
        return hmac.digest(self._secret.digest, role + transcript, "sha256")


async def _hello(channel: Channel) -> PeerHello:
    hello = await channel.receive(PeerHello, _HELLO_BYTES)
    if hello.version != _VERSION or len(hello.nonce) != _NONCE_BYTES:
        raise ProtocolError(f"it speaks version {hello.version} of the protocol, not {_VERSION}")
    return hello


class _Tls:
    """The TLS contexts. They check a certificate's signer, not its names: pods' addresses vary."""

    def __init__(self, pems: Pems) -> None:
        self.certificate = first_certificate(pems)
        self.listener = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.caller = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.caller.check_hostname = False
        self.caller.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        for context in self.listener, self.caller:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.options &= ~_KERNEL_TLS
        Pems(pems.chain, pems.key, b"").load_into(self.listener)
        Pems(b"", b"", pems.authorities or pems.chain).load_into(self.caller)


class Segments:
    """The blocks of one read, which go straight from one node's arena to the other's.

    `send` and `receive` block. They hash each segment just after it is sent or received, while
    it is still in the processor's cache. With a `record_key`, they move it as encrypted records.
    """

    def __init__(
        self,
        id: NamespaceId,
        generation: Generation,
        keys: Sequence[bytes],
        parents: Sequence[bytes],
        places: Places,
        record_key: bytes = b"",
    ) -> None:
        self._record_key = record_key
        self._seed, self._count = namespace_seed(id, sum(generation)), len(keys)
        step = max(1, _SEGMENT_BYTES // id.block_bytes)
        parts = [slice(at, at + step) for at in range(0, len(keys), step)]
        if step == 1:
            extents = places.each_payload(id.block_bytes)
        else:
            extents = [places[part].payload(id.block_bytes) for part in parts]
        names = [b"".join((*keys[part], *parents[part])) for part in parts]
        self._segments = list(zip(parts, names, extents))

    def send(self, connection: socket.socket, arena: memoryview) -> None:
        if self._record_key:
            records.send(connection, self._record_key, arena, self._labelled())
            return
        for _, names, extents in self._segments:
            for start, length in extents:
                connection.sendall(arena[start : start + length])
            connection.sendall(checksum(self._seed, names, arena, extents).to_bytes(8, "little"))

    def receive(self, connection: socket.socket, arena: memoryview) -> Mask:
        """Says which blocks arrived intact."""
        if self._record_key:
            if not records.receive(connection, self._record_key, arena, self._labelled()):
                raise ProtocolError("its blocks were changed on the way")
            return np.ones(self._count, bool)
        intact, sent = np.zeros(self._count, bool), memoryview(bytearray(8))
        for part, names, extents in self._segments:
            for start, length in extents:
                _fill(connection, arena[start : start + length])
            found = checksum(self._seed, names, arena, extents)
            _fill(connection, sent)
            intact[part] = found == int.from_bytes(sent, "little")
        return intact

    def _labelled(self) -> records.Labelled:
        seed = self._seed.to_bytes(8, "little")
        return [(seed + names, extents) for _, names, extents in self._segments]


def _fill(connection: socket.socket, rest: memoryview) -> None:
    flags = 0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest:
        if not (count := connection.recv_into(rest, len(rest), flags)):
            raise ConnectionResetError("it closed the connection")
        rest = rest[count:]


def generation_in(message: PeerRequest | PeerResponse) -> Generation:
    return Generation(message.generation.tenant, message.generation.namespace)


def count_error(error: OSError) -> None:
    reasons = {WrongSecret: "secret", TimeoutError: "timeout", ProtocolError: "protocol"}
    metrics.PEER_ERRORS.labels(reasons.get(type(error), "connection")).inc()


def read_seconds(timeout: float, size: int) -> float:
    """Returns the time that a read may take. A block over MAX_READ_BYTES gets more."""
    return timeout * max(1, size / MAX_READ_BYTES)
