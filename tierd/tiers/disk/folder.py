"""A drive's folder: its lock, its format version, and how its size is shared out."""

import fcntl
import os
import re
from pathlib import Path

from tierd.core.blocks import PAGE
from tierd.core.errors import StartError
from tierd.runtime.files import identity, replacing, sync_folder

FORMAT = "tierd disk format 1"
_RECORD_BYTES = 600  # in LMDB, with half-empty pages and the copies that a commit makes
_FIXED_BYTES = 256 << 10


class Unusable(StartError):
    """A wrong setting or a broken drive. It stops the daemon only if no other drive works."""


def data_bytes(size: int, max_blocks: int) -> int:
    """The part of `size` for blocks. The rest is for the catalog, even if all blocks are small."""
    catalog = min(size * _RECORD_BYTES // (PAGE + _RECORD_BYTES), max_blocks * _RECORD_BYTES)
    return (size - catalog - _FIXED_BYTES) // PAGE * PAGE


def claim(path: Path, claimed: dict[tuple[int, int], Path]) -> int:
    """Creates and locks the folder, and checks its format. Returns the lock's descriptor."""
    if not path.parent.is_dir():
        raise Unusable(f"disk.path is {path}, but {path.parent} is not a folder: is it mounted?")
    if not path.is_dir():
        path.mkdir(mode=0o700, exist_ok=True)
        sync_folder(path.parent)
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    if (other := claimed.setdefault(identity(lock), path)) != path:
        raise StartError(f"disk.path lists one folder twice, as {other} and {path}: remove one")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(
            f"disk.path {path} is locked by another tierd: give each its own"
        ) from None
    marker = path / "FORMAT"
    found = marker.read_text(errors="replace").strip() if marker.exists() else ""
    if not found:
        mark(path)
    elif found != FORMAT:
        raise (StartError if re.fullmatch(r"tierd disk format \d+", found) else Unusable)(
            f"disk.path {path} holds {found[:40]!r}, but this version reads {FORMAT!r}. "
            "It is left intact: run the tierd that wrote it, or choose another folder"
        )
    return lock


def mark(path: Path) -> None:
    with replacing(path / "FORMAT") as file:
        file.write(f"{FORMAT}\n".encode())
