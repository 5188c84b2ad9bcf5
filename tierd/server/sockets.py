"""The daemon's Unix sockets. It locks their path, which gRPC would take from a live daemon."""

import asyncio
import fcntl
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tierd.errors import StartError
from tierd.tasks import spawn, until_ready
from tierd.v1 import wire

log = logging.getLogger(__name__)

MAX_PATH_BYTES = 107 - len(wire.ATTACH_SUFFIX)


@contextmanager
def claim(path: Path) -> Iterator[None]:
    if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
        raise StartError(
            f"socket has {length} characters, but Unix socket paths end at 107, which leaves "
            f"{MAX_PATH_BYTES} beside the suffix {wire.ATTACH_SUFFIX}: choose a shorter path"
        )
    sockets = _all(path)
    try:
        lock = _lock(path)
        for each in sockets:
            if each.exists() and not each.is_socket():
                raise StartError(f"socket: {each} exists and is not a socket")
            each.unlink(missing_ok=True)  # left by a crash
    except BlockingIOError:
        raise StartError(f"another tierd is running on the socket {path}") from None
    except OSError as error:
        raise StartError(f"cannot use socket {path}: {error}") from None
    try:
        yield
    finally:
        for each in sockets:
            each.unlink(missing_ok=True)
        os.close(lock)


def _lock(path: Path) -> int:
    is_default = str(path) == wire.default_socket()
    path.parent.mkdir(mode=0o700 if is_default else 0o755, parents=True, exist_ok=True)
    if is_default and path.parent.lstat().st_uid != os.getuid():
        raise StartError(f"{path.parent} belongs to another user: remove it, or set socket")
    lock = os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT, 0o644)
    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return lock


def open_to_all(path: Path) -> None:
    """Engines run as other users. The folder's mode, and who mounts it, decide who gets in."""
    for each in _all(path):
        os.chmod(each, 0o666)


def _all(path: Path) -> list[Path]:
    return [Path(f"{path}{suffix}") for suffix in ("", wire.ATTACH_SUFFIX, wire.CALLS_SUFFIX)]


class Listener:
    """A Unix socket that hands each new connection, non-blocking, to `on_connection`."""

    def __init__(
        self, path: str, kind: int, on_connection: Callable[[socket.socket], None]
    ) -> None:
        self._on_connection = on_connection
        self._socket = socket.socket(socket.AF_UNIX, kind)
        self._socket.setblocking(False)
        self._socket.bind(path)
        self._socket.listen(256)
        self._accepting = spawn(self._accept())

    async def close(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            await until_ready(self._socket)
            try:
                connection, _ = self._socket.accept()
            except OSError as error:
                log.warning("cannot accept a client: %s", error)
                await asyncio.sleep(1)
            else:
                connection.setblocking(False)
                self._on_connection(connection)
