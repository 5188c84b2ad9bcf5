"""What a bad drive, or a careless person, does to the tiers' files."""

import os
from contextlib import suppress


def damage(rng, disk, volume, running):
    """Harms a few files. The catalog is mapped, so it is only harmed while no daemon runs."""
    kind = rng.choices(("disk", "shared", "usage", "catalog"), (8, 8, 1, 0 if running else 1))[0]
    files = {
        "disk": lambda: sorted(disk.glob("blocks-*")) * 2,
        "shared": lambda: sorted(volume.glob(f"blocks/{rng.randrange(16):x}*/*"))[:16],
        "usage": lambda: [volume / "usage"],
        "catalog": lambda: sorted(disk.glob("*.mdb")),
    }[kind]()
    for path in files:
        harm = rng.choices((_flip, _zero, _misplace, _cut), (4, 3, 3, 1))[0]
        with suppress(FileNotFoundError), path.open("r+b", buffering=0) as file:
            if size := os.fstat(file.fileno()).st_size:
                harm(rng, file.fileno(), size)
    return kind


def _flip(rng, fd, size):
    for at in (rng.randrange(size) for _ in range(1 + size // 2**20)):
        os.pwrite(fd, bytes(byte ^ 1 << rng.randrange(8) for byte in os.pread(fd, 1, at)), at)


def _zero(rng, fd, size):
    at = rng.randrange(size)
    os.pwrite(fd, bytes(min(size - at, rng.randrange(1 << 18))), at)


def _misplace(rng, fd, size):
    """Good pages, in the wrong place."""
    source, target = (rng.randrange(0, size, 4096) for _ in range(2))
    os.pwrite(fd, os.pread(fd, min(size - target, 1 << 18), source), target)


def _cut(rng, fd, size):
    os.ftruncate(fd, rng.randrange(size // 2, size))
