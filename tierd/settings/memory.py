"""Checks the settings against the memory that the process may use."""

import os
from pathlib import Path

from tierd.core.errors import StartError
from tierd.core.units import format_size
from tierd.settings.schema import Settings

BASE_BYTES = 150 << 20  # An empty daemon needs this much, besides its RAM tier.
BYTES_PER_BLOCK = 400
SEAL_BYTES = 50  # With keys, a block on disk takes this much more.
MAX_BLOCKS = 16_000_000


def cgroup_limit(root: Path = Path("/")) -> int | None:
    """The lowest memory limit of this process's cgroup and its ancestors, in v1 or v2."""
    limits = []
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = mount / folder / name
            if file.is_file() and (text := file.read_text().strip()).isdecimal():
                limits.append(int(text))
    return min(limits, default=None)


def index_capacity(settings: Settings) -> int:
    """How many blocks the index may hold. Refuses settings that would get the daemon killed."""
    limit, whose = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), "the machine's memory"
    if (container := cgroup_limit()) is not None and container < limit:
        limit, whose = container, "the container's limit"
    has_keys = bool(settings.encryption.key_file or settings.encryption.old_key_files)
    room = (limit - settings.ram.size - BASE_BYTES) // (BYTES_PER_BLOCK + SEAL_BYTES * has_keys)
    if room < 1024:
        raise StartError(
            f"ram.size is {format_size(settings.ram.size)} but {whose} is {format_size(limit)}, "
            f"and the daemon needs {format_size(BASE_BYTES)} more: lower one or raise the other"
        )
    if settings.index.max_blocks > room:
        raise StartError(
            f"index.max_blocks is {settings.index.max_blocks} but {whose} of {format_size(limit)} "
            f"leaves room for {room}: lower one or raise the other"
        )
    return settings.index.max_blocks or min(room, MAX_BLOCKS)
