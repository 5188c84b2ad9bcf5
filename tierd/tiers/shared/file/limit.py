"""Keeps a volume within shared.size while many nodes write to it. Every method blocks.

All writers keep one byte count in the `usage` file, under that file's lock. A file is added to the
count before it is written and subtracted after it is deleted, so a crash leaves the count too high,
never too low. A scan that sees the whole volume corrects the count.
"""

import heapq
import os
import random
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from tierd.tiers.shared import remote
from tierd.tiers.shared.file import layout
from tierd.tiers.shared.file.layout import Layout, charge, stat_file

_SCAN_SECONDS = 2  # A volume that takes longer to scan is only sampled.
_NEWEST_STAMP_SECONDS = 0.1
_ABANDONED_SECONDS = 600  # After this long, a reservation counts as left by a dead writer.
_DELETES_PER_LOCK = 64


@dataclass
class Usage:
    """The volume's byte count. It is not `known` while the usage file is missing or damaged.

    It is kept as two running totals, so that a scan can tell how much changed while it ran.
    """

    added: int = 0
    freed: int = 0
    known: bool = False

    @property
    def used(self) -> int:
        return max(0, self.added - self.freed)


class SizeLimit:
    """Reserves room on the volume, and evicts the files with the lowest stamps to make it."""

    def __init__(self, folders: Layout, size: int) -> None:
        self._layout = folders
        self._max_bytes = size - layout.FOLDER_BYTES
        self._victims: list[tuple[int, str]] = []  # Each is a stamp and a path. The oldest is last.

    def reserve(self, size: int) -> tuple[Path, int]:
        """Reserves `size` bytes. Returns a folder to write in, and how many files it evicted."""
        evicted, deadline = 0, time.monotonic() + remote.RESERVE_SECONDS
        while True:
            with self._locked_usage() as usage:
                while usage.known and usage.used + size > self._max_bytes and self._victims:
                    evicted += self._delete(usage, *self._victims.pop())
                if usage.known and usage.used + size <= self._max_bytes:
                    folder = self._layout.incoming / f"{secrets.token_hex(8)}-{size}"
                    folder.mkdir(0o700)
                    usage.added += size
                    return folder, evicted
            if time.monotonic() > deadline:
                raise remote.no_room()
            self._scan()
            if not self._victims:
                time.sleep(0.01)

    def finish(self, folder: Path, unused: int) -> None:
        """Ends a reservation, and gives back the bytes that it did not use."""
        with self._locked_usage() as usage:
            shutil.rmtree(folder)
            usage.freed += unused

    def delete(self, paths: list[str]) -> None:
        for start in range(0, len(paths), _DELETES_PER_LOCK):
            with self._locked_usage() as usage:
                for path in paths[start : start + _DELETES_PER_LOCK]:
                    self._delete(usage, None, path)

    def files(self, bucket: str) -> Iterator[str]:
        """Lists a bucket's objects. Files with other names are never counted or deleted."""
        folder = f"{self._layout.blocks}/{bucket}"
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in filter(layout.OBJECT_NAME.fullmatch, os.listdir(folder)):
                yield f"{folder}/{name}"

    def used_bytes(self) -> int:
        """Reads the count without taking its lock."""
        try:
            return _parse(self._layout.usage.read_bytes()).used
        except FileNotFoundError:
            return 0

    def newest_stamp(self) -> int:
        """Returns the highest stamp among the files that a short scan reaches."""
        newest, deadline = 0, time.monotonic() + _NEWEST_STAMP_SECONDS
        for path in chain.from_iterable(map(self.files, layout.BUCKETS)):
            if file := stat_file(path):
                newest = max(newest, file.st_mtime_ns // 1000)
            if time.monotonic() > deadline:
                break
        return newest

    def _scan(self) -> None:
        """Finds the oldest tenth of the files, and corrects the count if it saw them all."""
        with self._locked_usage() as usage:
            before, reserved = replace(usage), self._reserved()
        found: list[tuple[int, str]] = []
        seen, deadline = 0, time.monotonic() + _SCAN_SECONDS
        buckets = random.sample(layout.BUCKETS, len(layout.BUCKETS))
        while buckets and not (before.known and found and time.monotonic() > deadline):
            for path in self.files(buckets.pop()):
                if file := stat_file(path):
                    seen += charge(file.st_size)
                    if time.monotonic() < deadline or len(found) < 10_000:
                        found.append((file.st_mtime_ns, path))
        self._victims = heapq.nsmallest(len(found) // 10 + 1, found)[::-1]
        if not buckets:
            with self._locked_usage() as usage:
                _correct(usage, before, seen, reserved)

    @contextmanager
    def _locked_usage(self) -> Iterator[Usage]:
        """Yields the count under the lock that all nodes share, and writes it back afterwards."""
        with layout.lock(self._layout.usage) as fd:
            usage = _parse(os.pread(fd, 64, 0))
            try:
                yield usage
            finally:
                if usage.known:
                    os.pwrite(fd, f"{usage.added:31} {usage.freed:31}\n".encode(), 0)

    def _reserved(self) -> int:
        """Returns how many bytes writers have reserved, and deletes abandoned reservations."""
        total = 0
        for entry in os.scandir(self._layout.incoming):
            with suppress(FileNotFoundError, ValueError):
                size = int(entry.name.rpartition("-")[2])
                if time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS:
                    total += size
                else:
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)
        return total

    def _delete(self, usage: Usage, stamp: int | None, path: str) -> bool:
        """Deletes a file and says whether it did. Given a `stamp`, it spares a file used since."""
        file = stat_file(path)
        if not file or stamp not in (None, file.st_mtime_ns):
            return False
        os.unlink(path)
        usage.freed += charge(file.st_size)
        return True


def _correct(usage: Usage, before: Usage, seen: int, reserved: int) -> None:
    """Brings the count within the range that a full scan allows, given what changed meanwhile."""
    if not usage.known:
        usage.added, usage.freed, usage.known = seen + reserved, 0, True
    elif before.known:
        most = seen + reserved + usage.added - before.added
        least = seen - (usage.freed - before.freed)
        used = usage.added - usage.freed
        usage.freed += max(0, used - most)
        usage.added += max(0, least - used)


def _parse(content: bytes) -> Usage:
    match content[:64].split():
        case [added, freed] if (added + freed).isdigit() and int(freed) <= int(added) < 1 << 63:
            return Usage(int(added), int(freed), known=True)
    return Usage()
