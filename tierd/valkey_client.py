"""Connects to a Valkey or Redis URL, whether a single server or a cluster answers there."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from tierd.errors import StartError

_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_check_hostname")
_MAX_CONNECTIONS = 256


def check_url(setting: str, url: str) -> None:
    """Raises StartError. No message repeats the URL, which may hold a password."""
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
    """An asyncio client of either kind. Raises OSError."""
    from valkey.asyncio import Valkey, ValkeyCluster

    url = urlsplit(url).geturl()  # with the scheme in lower case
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
            if b"cluster" in await client.execute_command("HELLO"):  # its mode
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


@contextmanager
def as_os_error() -> Iterator[None]:
    """Of every kind: a connection that breaks at a bad moment fails deep inside the library."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from None


async def _connection_class(pool: Any) -> Any:
    """The library would load the system's certificates for each connection, on the event loop."""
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
