"""Connects to a Valkey or Redis URL, whether a single server or a cluster answers there."""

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
    parts = urlsplit(url)
    try:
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
            if (await client.info("cluster")).get("cluster_enabled"):
                await client.aclose()
                # One shard that is down must not take the others with it.
                client = ValkeyCluster.from_url(
                    url, require_full_coverage=False, connection_error_retry_attempts=0, **options
                )
                await client.initialize()
    except BaseException:
        await client.aclose()
        raise
    return client


@contextmanager
def as_os_error() -> Iterator[None]:
    from valkey.exceptions import ValkeyClusterException, ValkeyError

    try:
        yield
    except (ValkeyError, ValkeyClusterException) as error:
        raise OSError(str(error) or type(error).__name__) from None


def _uses_tls(url: str) -> bool:
    return urlsplit(url).scheme in ("valkeys", "rediss")
