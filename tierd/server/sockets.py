"""Claims the Unix socket's path. gRPC would take it from a live daemon without a word."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tierd.errors import StartError
from tierd.v1 import wire

MAX_PATH_BYTES = 107 - len(wire.ATTACH_SUFFIX)


@contextmanager
def claim(path: Path) -> Iterator[None]:
    if (length := len(os.fsencode(path))) > MAX_PATH_BYTES:
        raise StartError(
            f"socket has {length} characters, but Unix socket paths end at 107, which leaves "
            f"{MAX_PATH_BYTES} beside the suffix {wire.ATTACH_SUFFIX}: choose a shorter path"
        )
    sockets = (path, Path(f"{path}{wire.ATTACH_SUFFIX}"))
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
    for each in (path, f"{path}{wire.ATTACH_SUFFIX}"):
        os.chmod(each, 0o666)
