"""The files and folders of a shared volume. Every function that touches the volume blocks.

FORMAT              the version of this layout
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
BUCKETS = [f"{number:02x}" for number in range(256)]  # These are the folders under blocks/.
FOLDER_BYTES = (len(BUCKETS) + 32) * PAGE
OBJECT_NAME = re.compile(r"[0-9a-f-]+")
_LOCK_SECONDS = 5
_ENTRY_BYTES = 512  # A file's entry takes this much of its folder, unused space included.


def charge(size: int) -> int:
    """Returns how many bytes a file of this size counts for against shared.size."""
    return padded(size) + _ENTRY_BYTES


def stat_file(path: str) -> os.stat_result | None:
    """Returns the status of a regular file, or None if anything else or nothing is there."""
    try:
        found = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if stat.S_ISREG(found.st_mode) else None


@contextmanager
def lock(path: Path) -> Iterator[int]:
    """Opens a file under an exclusive flock, and yields its descriptor. Raises on a timeout."""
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
    """The facts that tell a volume from the folder that remains when it is unmounted."""

    root: tuple[int, int]  # This and `parent` are each a device and an inode.
    parent: tuple[int, int]
    made: int  # FORMAT's modification time, which stays the same when the volume is remounted.
    seen: int  # The time at which this node recorded the other fields.


class Layout:
    """Knows the paths on the volume, creates them, and notices when the volume is unmounted."""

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
        if (volume := self._volume) and (marker := stat_file(str(self._marker))):
            if (marker.st_dev, marker.st_mtime_ns) == (volume.root[0], volume.made):
                return None
            if self._is_on(volume):
                return self._remember()
        raise OSError(errno.ENODEV, "its folder was unmounted, emptied or replaced")

    def create(self) -> None:
        """Checks the volume's format, and creates any folders that are missing."""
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
        """Says whether the volume is still there, even if it was emptied or mounted again."""
        if not self.root.exists():
            was_mount_point, parent = volume.root[0] != volume.parent[0], self.root.parent
            return not was_mount_point and parent.exists() and identity(parent) == volume.parent
        if identity(self.root) == volume.root:
            return True
        if not (marker := stat_file(str(self._marker))):
            return False
        # A newer FORMAT means that another node has set the volume up again. An older one is from
        # the folder that the mount was hiding.
        is_renewed = marker.st_dev == volume.root[0] and marker.st_mtime_ns > volume.seen
        return is_renewed or marker.st_mtime_ns == volume.made

    def replace(self, path: Path, line: str) -> None:
        """Replaces a file with one line of text, atomically and durably."""
        draft = self.incoming / f"{secrets.token_hex(8)}-0"
        with replacing(path, draft, 0o666) as file:
            file.write(f"{line}\n".encode())
