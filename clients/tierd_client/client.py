"""`Client`, the entry point: it reads the options, and hands out namespaces and windows."""

import codecs
import os
import re
import socket
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import grpc

from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import rpcs, wire
from tierd.v1.rpcs import Request, Response, Rpc
from tierd.v1.tls import SCHEME, File, Files
from tierd.v1.traits import format_traits
from tierd_client._transport.pipeline import Staging
from tierd_client._transport.resources import SHORTAGES, need_message, no_memory, reports_no_memory
from tierd_client._transport.session import Connection, Options
from tierd_client._transport.threads import cleaner
from tierd_client._transport.tls import Tls
from tierd_client._transport.windows import Window
from tierd_client.blocks import Blocks, Purged, as_unsupported, call_newer, purge
from tierd_client.errors import InvalidArgument, OutOfResources, Refused, Unavailable, Unsupported


class Client:
    """A thread-safe connection to the node's daemon. It connects when it is first used.

    `address` is `unix:///path`, a plain path, or `host:port`. Over TCP, bytes travel inside the
    messages, which is slow. `timeout` is in seconds, for each batch of a call. After one timeout,
    calls fail at once until the daemon answers again. With `transport="grpc"`, every call takes
    gRPC, and each slot of a transfer is a call of its own. `token_file` stands in for
    TIERD_TOKEN_FILE.

    A TCP connection has TLS if the address is `tls://host:port`, or if any of the last four
    options is set. `ca_file` has the CAs to trust in place of the public ones. `cert_file` and
    `key_file` are the client's own certificate and key. `server_name` is the name to look for in
    the daemon's certificate, in place of the host. They stand in for TIERD_CA_FILE and so on, and
    a Unix socket ignores them.
    """

    def __init__(
        self,
        address: str | os.PathLike[str] | None = None,
        pod: str | None = None,
        tenant: str | None = None,
        token: str | None = None,
        timeout: float = 5.0,
        transport: str | None = None,
        *,
        token_file: str | os.PathLike[str] | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        cert_file: str | os.PathLike[str] | None = None,
        key_file: str | os.PathLike[str] | None = None,
        server_name: str | None = None,
    ) -> None:
        options = Options(
            address=_address(os.fspath(address or _variable("ADDRESS") or wire.default_socket())),
            pod=pod or _variable("POD") or socket.gethostname(),
            tenant=tenant or _variable("TENANT") or wire.DEFAULT_TENANT,
            token=partial(_token, token, os.fspath(token_file or _variable("TOKEN_FILE"))),
            timeout=timeout,
            grpc_only=_is_grpc(transport or _variable("TRANSPORT") or "auto"),
        )
        if options.socket_path is None:
            files = Files(_file("cert", cert_file), _file("key", key_file), _file("ca", ca_file))
            name = (server_name or _variable("SERVER_NAME")).strip()
            if options.address.startswith(SCHEME) or any(files) or name:
                options = replace(options, tls=_tls(files, name))
        _check(options)
        self.address, self.pod, self.tenant = options.address, options.pod, options.tenant
        self._connection = Connection(options)
        self._staging = Staging(self._connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def connected(self) -> bool:
        """Whether the daemon was answering at the last contact. This never connects or waits."""
        session = self._connection.current
        if not session or session.closing or not session.responsive.is_set():
            return False
        return session.hello.done() and not session.hello.exception()

    def close(self) -> None:
        self._staging.close()

    def namespace(
        self,
        name: str,
        block_bytes: int,
        *,
        model: str = "",
        key_scheme: str = "",
        traits: Mapping[str, str] | None = None,
    ) -> Blocks:
        """Returns the blocks under `name`, which must change with anything that changes the bytes.

        `model` and `key_scheme` are only labels, for Status and the metrics. So are `traits`, which
        say what the name stands for, so that `tierd explain` can name what two engines differ in.
        """
        if not 0 < len(name.encode()) <= wire.MAX_NAME_BYTES:
            raise InvalidArgument(f"a namespace's name has 1 to {wire.MAX_NAME_BYTES} bytes")
        if not 0 < block_bytes <= wire.MAX_BLOCK_BYTES:
            raise InvalidArgument(f"block_bytes is {block_bytes}; it must be from 1 to 256Mi")
        namespace = pb.Namespace(
            name=name, block_bytes=block_bytes, model=model, key_scheme=key_scheme
        )
        if len((text := format_traits(traits or {})).encode()) > wire.MAX_TRAITS_BYTES:
            raise InvalidArgument(f"traits are over the limit of {wire.MAX_TRAITS_BYTES} bytes")
        return Blocks(self._connection, self._staging, namespace, text)

    @reports_no_memory
    def window(self, size: int) -> Window:
        """Returns shared memory that lives until it or the client is closed, whatever the daemon
        does.

        It also closes once nothing refers to it or to any view of its buffer.
        """
        window = self._staging.lend(size)
        try:
            with suppress(Unavailable):  # The window's first call will attach it.
                if (session := self._connection.session()).attach_socket:
                    window.attach(session)
        except BaseException:
            window.close()
            raise
        return window

    @reports_no_memory
    def status(self, *, fleet: bool = False, check_disk: bool = False) -> pb.StatusResponse:
        """`fleet` fills the answer's `nodes`, and `check_disk` its `disk_shortfall_bytes`."""
        need_message(wire.MAX_FRAME_BYTES // 2)  # The answer lists every namespace.
        request = pb.StatusRequest(fleet=fleet, check_disk=check_disk)
        return self._connection.session().call(rpcs.STATUS, request)

    @reports_no_memory
    def list_namespaces(self, name: str = "", model: str = "") -> pb.ListNamespacesResponse:
        """Lists what this node, the other nodes and the shared tier have. It may take long."""
        need_message(wire.MAX_FRAME_BYTES // 2)
        request = pb.ListNamespacesRequest(name=name, model=model)
        return call_newer(self._connection, rpcs.LIST_NAMESPACES, request)

    @reports_no_memory
    def purge_name(self, name: str) -> Purged:
        """Removes the namespaces with this name from every tier, whatever their block sizes.

        If some sizes cannot be known, it purges the known ones. It then says why in the result's
        `gaps` if this node held the namespace, and otherwise raises Refused. If no size is known at
        all, it raises InvalidArgument.
        """
        self.namespace(name, 1)  # This checks the name.
        status = self.status()
        here = [each.namespace for each in status.namespaces if each.tenant == self.tenant]
        try:
            listed = self.list_namespaces(name)
            gaps, is_old = list(listed.gaps), False
            known = [each.namespace for each in listed.namespaces if each.tenant == self.tenant]
        except Unsupported:
            known, is_old = here, True
            is_alone = all(each.tier < pb.TIER_PEER for each in status.tiers)
            gaps = [] if is_alone else ["this daemon is too old to ask other nodes and tiers"]
        sizes = [each for each in known if each.name == name]
        results, step = [], wire.MAX_NAMESPACES_PER_CALL
        for start in range(0, len(sizes) or not is_old, step):
            first, rest = sizes[start] if sizes else None, sizes[start + 1 : start + step]
            request = pb.PurgeRequest(namespace=first, also=rest, every_size_of=name)
            results.append(purge(self._connection, request))
        if gaps and not any(each.name == name for each in here):
            raise Refused(
                f"purged the block sizes {[each.block_bytes for each in sizes]} of {name!r}, but "
                f"others may remain, since {' and '.join(gaps)}: purge each by its block size",
                reason="sizes_unknown",
            )
        if not sizes:
            raise InvalidArgument(f"the namespace {name!r} holds no blocks on any node or tier")
        (purged := Purged(sum(results), results[-1].nodes_behind)).gaps = gaps
        return purged

    @reports_no_memory
    def purge_tenant(self) -> Purged:
        """Removes all of this tenant's blocks from every tier, for good."""
        return purge(self._connection, pb.PurgeRequest(whole_tenant=True))

    def watch(self, *namespaces: Blocks) -> Generator[pb.WatchResponse, None, None]:
        """Yields a snapshot of the index, then its changes. It ends only by raising."""
        request = pb.WatchRequest(namespaces=[blocks.namespace for blocks in namespaces])
        return self._stream(rpcs.WATCH, request)

    def drain(self) -> Generator[pb.Progress, None, None]:
        """Makes the node's blocks safe elsewhere, for as long as you iterate over the reports."""
        return self._stream(rpcs.DRAIN, pb.DrainRequest())

    def warm(self, model: str = "") -> Generator[pb.Progress, None, None]:
        """Fills the node with its peers' hottest chains, in the same way."""
        return self._stream(rpcs.WARM, pb.WarmRequest(model=model))

    def _stream(
        self, rpc: Rpc[Request, Response], request: Request
    ) -> Generator[Response, None, None]:
        try:
            session = self._connection.session()
            stream = session.stream(rpc, request)
            # Cancelling takes gRPC's locks, and the garbage collector may be what ends this frame.
            cleaner.when_dropped(responses := (each for each in stream), stream.cancel)
            try:
                yield from responses
            finally:
                del responses  # An exception's traceback would keep it.
        except grpc.RpcError as failure:
            raise as_unsupported(self._connection, session.explain(failure)[0]) from None
        except MemoryError:
            raise no_memory() from None


def _variable(name: str) -> str:
    return os.environ.get(f"TIERD_{name}", "").strip()


def _address(text: str) -> str:
    if not text.lower().startswith("tls:/"):
        return text.rstrip("/")
    if not (found := re.fullmatch(r"tls://([^/\s]+:\d+)/*", text, re.IGNORECASE)):
        raise InvalidArgument(f"the address is {text!r}; with TLS it must be {SCHEME}HOST:PORT")
    return SCHEME + found[1]


def _file(kind: str, given: str | os.PathLike[str] | None) -> File | None:
    if path := os.fspath(given or "").strip():
        return File(f"{kind}_file", os.path.abspath(os.path.expanduser(path)))
    if path := _variable(name := f"{kind.upper()}_FILE"):
        return File(f"TIERD_{name}", os.path.abspath(os.path.expanduser(path)))
    return None


def _tls(files: Files, server_name: str) -> Tls:
    if files.key and not files.cert:
        raise InvalidArgument(f"{files.key} is set but cert_file (TIERD_CERT_FILE) is not")
    tls = Tls(files, server_name)
    with suppress(OutOfResources):  # Each connection reads the files again.
        tls.read()
    return tls


def _is_grpc(transport: str) -> bool:
    if transport.lower() not in ("auto", "grpc"):
        raise InvalidArgument(f"transport (TIERD_TRANSPORT) is {transport!r}, not auto or grpc")
    return transport.lower() == "grpc"


def _token(token: str | None, path: str) -> str:
    try:
        if path and not token:  # The codec utf-8-sig would need a descriptor for its own import.
            token = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).decode()
    except (OSError, UnicodeError) as error:
        kind = OutOfResources if getattr(error, "errno", 0) in SHORTAGES else InvalidArgument
        raise kind(f"cannot read TIERD_TOKEN_FILE: {error}") from None
    return _printable("token", (token or "").strip())


def _printable(name: str, text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise InvalidArgument(f"the {name} must be printable ASCII: it travels as gRPC metadata")
    return text


def _check(options: Options) -> None:
    if not 0 < options.timeout <= 86_400:
        raise InvalidArgument(f"timeout must be above 0 and at most a day, not {options.timeout}")
    _printable("tenant", options.tenant)
    with suppress(OutOfResources):  # Each session reads the token again.
        options.token()
    for name, text in (("tenant", options.tenant), ("pod", options.pod)):
        if len(text.encode()) > wire.MAX_LABEL_BYTES:
            raise InvalidArgument(f"the {name} is over the limit of {wire.MAX_LABEL_BYTES} bytes")
