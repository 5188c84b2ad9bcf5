"""The disk tier's folder: its lock, its format version, and how its size is shared out."""

import fcntl
import os
from pathlib import Path

from tierd.blocks import PAGE
from tierd.errors import StartError

FORMAT = 1
_RECORD_BYTES = 600  # in LMDB, with half-empty pages and the copies that a commit makes
_FIXED_BYTES = 256 << 10


def data_bytes(size: int, max_blocks: int) -> int:
    """The part of `size` for blocks. The rest is for the catalog, even if all blocks are small."""
    catalog = min(size * _RECORD_BYTES // (PAGE + _RECORD_BYTES), max_blocks * _RECORD_BYTES)
    return (size - catalog - _FIXED_BYTES) // PAGE * PAGE


def claim(path: Path) -> int:
    """Creates and locks the folder, and checks its format. Returns the lock's descriptor."""
    if not path.parent.is_dir():
        raise StartError(f"disk.path is {path}, but {path.parent} is not a folder: is it mounted?")
    path.mkdir(mode=0o700, exist_ok=True)
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StartError(
            f"disk.path {path} is locked by another tierd: give each its own"
        ) from None
    marker, expected = path / "FORMAT", f"tierd disk format {FORMAT}"
    found = marker.read_text(errors="replace").strip() if marker.exists() else ""
    if not found:
        with marker.open("w") as file:
            print(expected, file=file, flush=True)
            os.fsync(file.fileno())
    elif found != expected:
        raise StartError(
            f"disk.path {path} holds {found[:40]!r}, but this version reads {expected!r}. "
            "It is left intact: run the tierd that wrote it, or choose another folder"
        )
    return lock
