"""Where things lie on a shared volume. Every function that touches it blocks.

FORMAT              the version
usage               the byte count that all writers keep, and their lock
blocks/XX/NAME      an object; its modification time is its stamp
incoming/ID-BYTES/  a batch that is being written, and the room that it reserved
purges/SCOPE        a generation, raised under purges/lock
"""

import errno
import fcntl
import os
import re
import secrets
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from tierd.core.blocks import PAGE, padded
from tierd.core.errors import StartError
from tierd.runtime.files import identity, replacing

FORMAT = "tierd shared format 1"
BUCKETS = [f"{number:02x}" for number in range(256)]
FOLDER_BYTES = (len(BUCKETS) + 32) * PAGE
OURS = re.compile(r"[0-9a-f-]+")
_LOCK_SECONDS = 5
_ENTRY_BYTES = 512  # in a folder, with the room that folders leave


def charge(size: int) -> int:
    """What a file counts for against the limit."""
    return padded(size) + _ENTRY_BYTES


def regular(path: str) -> os.stat_result | None:
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


@contextmanager
def lock(path: Path) -> Iterator[int]:
    fd, deadline = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), time.monotonic() + _LOCK_SECONDS
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise OSError(
                    errno.EBUSY, f"another node has kept {path.name} locked for {_LOCK_SECONDS}s"
                )
            time.sleep(0.002)
        yield fd
    finally:
        os.close(fd)


class _Volume(NamedTuple):
    """What tells the volume from the folder that is left behind when it is unmounted."""

    root: tuple[int, int]  # device and inode
    parent: tuple[int, int]
    made: int  # when FORMAT was written, which stays the same when the volume is mounted again
    seen: int  # when this node saw all that


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.usage, self.blocks = root / "usage", root / "blocks"
        self.incoming, self.purges = root / "incoming", root / "purges"
        self._marker = root / "FORMAT"
        self._volume: _Volume | None = None

    def path(self, name: str) -> str:
        return f"{self.blocks}/{zlib.crc32(name.encode()) & 255:02x}/{name}"

    def check(self) -> None:
        """Raises unless the folder is still on the volume that `create` last saw."""
        if (volume := self._volume) and (marker := regular(str(self._marker))):
            if (marker.st_dev, marker.st_mtime_ns) == (volume.root[0], volume.made):
                return None
            if self._is_on(volume):
                return self._remember()
        raise OSError(errno.ENODEV, "its folder was unmounted, emptied or replaced")

    def create(self) -> None:
        if self._volume and not self._is_on(self._volume):
            raise OSError(
                errno.ENODEV,
                f"{self.root} is no longer on the volume that tierd opened: mount that again, "
                "or restart tierd if what is there now has replaced it for good",
            )
        if not self.root.parent.is_dir():
            raise StartError(
                f"shared.url is in {self.root.parent}, which is not a folder: is it mounted?"
            )
        marker = self._marker
        if marker.exists() and (found := marker.read_text(errors="replace").strip()) != FORMAT:
            raise StartError(
                f"shared.url {self.root} holds {found[:40]!r}, but this version reads {FORMAT!r}. "
                "It is left intact: run the tierd that wrote it, or choose another folder"
            )
        for folder in (self.root, self.blocks, self.incoming, self.purges):
            folder.mkdir(0o700, exist_ok=True)
        if not marker.exists():
            self.replace(marker, FORMAT)
        self._remember()

    def _remember(self) -> None:
        made, root, parent = self._marker.stat().st_mtime_ns, self.root, self.root.parent
        self._volume = _Volume(identity(root), identity(parent), made, time.time_ns())

    def _is_on(self, volume: _Volume) -> bool:
        """Whether the volume is there, though it may have been emptied or mounted again."""
        if not self.root.exists():
            was_mount_point, parent = volume.root[0] != volume.parent[0], self.root.parent
            return not was_mount_point and parent.exists() and identity(parent) == volume.parent
        if identity(self.root) == volume.root:
            return True
        if not (marker := regular(str(self._marker))):
            return False
        # Another node may have set it up anew. An older FORMAT was hidden under the mount.
        is_renewed = marker.st_dev == volume.root[0] and marker.st_mtime_ns > volume.seen
        return is_renewed or marker.st_mtime_ns == volume.made

    def replace(self, path: Path, line: str) -> None:
        """Atomic and durable."""
        draft = self.incoming / f"{secrets.token_hex(8)}-0"
        with replacing(path, draft, 0o666) as file:
            file.write(f"{line}\n".encode())
