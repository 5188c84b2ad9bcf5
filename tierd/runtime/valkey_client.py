"""Connects to a Valkey or Redis URL, whether a single server or a cluster answers there."""

import asyncio
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tierd.core.errors import StartError

_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname")
_MAX_CONNECTIONS = 256
_SLOW_SECONDS = 0.25
_SENTINEL_PORT = 26379  # A Sentinel that refuses the password shows only by its port.
_SENTINEL = (
    "that port is a Sentinel's, which stores nothing and which tierd does not follow: "
    "give an address that leads to the primary"
)


def check_url(setting: str, url: str) -> None:
    """Raises StartError for an unusable URL. No message repeats it, as it may hold a password."""
    try:
        import valkey  # noqa: F401
    except ImportError:
        raise StartError(f"{setting} needs the valkey extra: install tierd[valkey]") from None
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.fragment or not (parts.path.strip("/") or "0").isdecimal():
        raise StartError(
            f"{setting} must look like valkey://USER:PASSWORD@HOST:PORT/DATABASE, where only the "
            "host is needed; percent-encode any of @ / ? # in the password"
        )
    allowed = _OPTIONS if _uses_tls(url) else ()
    if any(name not in allowed for name, _ in parse_qsl(parts.query)):
        raise StartError(f"{setting} takes options only with valkeys://: {', '.join(_OPTIONS)}")


async def connect(url: str, timeout: float) -> Any:
    """Returns an asyncio client for the server or the cluster at `url`, or raises OSError.

    A port of the wrong kind, such as a TLS port for a plain URL, only resets the connection or
    stays silent. So if the attempt fails or is slow, this probes the port and names the mistake,
    without waiting for the timeout.
    """
    url = urlsplit(url).geturl()  # This puts the scheme in lower case.
    attempt = asyncio.create_task(_connect(url, timeout))
    try:
        await asyncio.wait([attempt], timeout=min(_SLOW_SECONDS, timeout / 2))
        if not attempt.done() or attempt.exception():
            mistake = await _diagnose_port(url, min(timeout / 2, 2))
            if mistake and (not attempt.done() or attempt.exception()):
                raise OSError(mistake)
        return await attempt
    except OSError as error:
        if "unknown command 'SELECT'" in str(error):
            raise OSError(_SENTINEL) from None
        if "DB index" in str(error):
            raise OSError(f"{error}: take it off the URL; a cluster has only database 0") from None
        if urlsplit(url).port == _SENTINEL_PORT and str(error) != _SENTINEL:
            raise OSError(
                f"{error} (that port is usually a Sentinel's: give the primary's)"
            ) from None
        raise
    finally:
        attempt.cancel()
        attempt.add_done_callback(lambda _: attempt.cancelled() or attempt.exception())


async def _connect(url: str, timeout: float) -> Any:
    from valkey.asyncio import Valkey, ValkeyCluster

    for name, path in parse_qsl(urlsplit(url).query):
        if name != "ssl_check_hostname" and not os.access(path, os.R_OK):
            raise OSError(f"cannot read its {name}, {path}")
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "max_connections": _MAX_CONNECTIONS,
        **({"ssl_check_hostname": True} if _uses_tls(url) else {}),
    }
    client: Any = Valkey.from_url(url, **options)
    try:
        with as_os_error():
            kind = await _connection_class(client.connection_pool)
            client.connection_pool.connection_class = kind
            hello = await client.execute_command("HELLO")  # The reply names the server's mode.
            if b"sentinel" in hello:
                raise OSError(_SENTINEL)
            if b"cluster" in hello:
                if not await client.execute_command("CLUSTER", "SLOTS"):
                    raise OSError("it is in cluster mode but has no slots: create the cluster")
                await client.aclose()
                client = ValkeyCluster.from_url(
                    url, require_full_coverage=False, connection_error_retry_attempts=0, **options
                )
                client.connection_kwargs["connection_class"] = kind
                for node in client.nodes_manager.startup_nodes.values():
                    node.connection_class = kind
                await client.initialize()
    except BaseException:
        await client.aclose()
        raise
    return client


async def _diagnose_port(url: str, timeout: float) -> str:
    """Says what is wrong with the URL's port, or returns "" if the probe finds nothing."""
    parts, tls = urlsplit(url), _uses_tls(url)
    replies = await _probe(parts.hostname, parts.port or 6379, timeout)
    if any(reply.startswith(b"-ERR unknown command") for reply in replies.values()):
        return _SENTINEL
    if not replies or tls in replies:
        return ""
    if tls:
        return f"that port does not speak TLS: write {parts.scheme[:-1]}://, or give the TLS port"
    return f"that port speaks TLS: write {parts.scheme}s://, or give the plain port"


async def _probe(host: str | None, port: int, timeout: float) -> dict[bool, bytes]:
    """Sends a GET with TLS and one without. Returns the replies, keyed by whether TLS was used.

    It sends no password, so it need not check the certificate.
    """
    replies: dict[bool, bytes] = {}
    now = asyncio.get_running_loop().time
    context, start = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), now()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    async def ask(tls: bool) -> None:
        try:
            reader, writer = await asyncio.open_connection(host, port, ssl=context if tls else None)
            try:
                if tls:
                    replies[tls] = b""  # The handshake proves that the port speaks TLS.
                writer.write(b"*2\r\n$3\r\nGET\r\n$11\r\ntierd:probe\r\n")
                if (reply := await reader.read(256)).startswith((b"$", b"-")):
                    replies[tls] = reply
            finally:
                writer.transport.abort()
        except (OSError, ValueError) as error:
            if "_ALERT_" in str(error):  # The server speaks TLS and wants a client certificate.
                replies[tls] = b""
        if tls in replies and not limit.expired():  # The other attempt may never get an answer.
            grace = max(_SLOW_SECONDS, 4 * (now() - start))
            limit.reschedule(min(start + timeout, now() + grace))

    with suppress(TimeoutError):
        async with asyncio.timeout(timeout) as limit:
            await asyncio.gather(ask(False), ask(True))
    return replies


@contextmanager
def as_os_error() -> Iterator[None]:
    """Turns every exception into an OSError.

    A connection that breaks at a bad moment can raise anything from deep inside the library.
    """
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from None


async def _connection_class(pool: Any) -> Any:
    """Returns a connection factory whose connections all share one TLS context.

    Otherwise the library would load the system's certificates for each connection, on the event
    loop.
    """
    if not (tls := getattr(pool.make_connection(), "ssl_context", None)):
        return pool.connection_class
    await asyncio.to_thread(tls.get)

    def connection(kind: Any = pool.connection_class, **options: Any) -> Any:
        made = kind(**options)
        made.ssl_context = tls
        return made

    return connection


def _uses_tls(url: str) -> bool:
    return urlsplit(url).scheme in ("valkeys", "rediss")
