"""Keeps the volume within its limit, whoever else writes to it. Every method blocks."""

import errno
import heapq
import os
import random
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tierd.tiers.shared.file import layout, usage
from tierd.tiers.shared.file.layout import Layout, charge, regular
from tierd.tiers.shared.file.usage import Usage

_SURVEY_SECONDS = 2  # a volume that takes longer is sampled
_GLANCE_SECONDS = 0.1
_RESERVE_SECONDS = 8
_ABANDONED_SECONDS = 600
_DELETES_PER_LOCK = 64


class Room:
    def __init__(self, folders: Layout, size: int) -> None:
        self._layout = folders
        self._limit = size - layout.FOLDER_BYTES
        self._victims: list[tuple[int, str]] = []  # stamp and path, oldest last

    def reserve(self, size: int) -> tuple[Path, int]:
        """A folder to write `size` bytes in, and how many files were evicted for them."""
        evicted, deadline = 0, time.monotonic() + _RESERVE_SECONDS
        while True:
            with usage.locked(self._layout.usage) as count:
                while count.known and count.used + size > self._limit and self._victims:
                    evicted += self._delete(count, *self._victims.pop())
                if count.known and count.used + size <= self._limit:
                    folder = self._layout.incoming / f"{secrets.token_hex(8)}-{size}"
                    folder.mkdir(0o700)
                    count.added += size
                    return folder, evicted
            if time.monotonic() > deadline:
                raise OSError(errno.ENOSPC, "other writers have reserved all of shared.size")
            self.survey()
            if not self._victims:
                time.sleep(0.01)

    def finish(self, folder: Path, unused: int) -> None:
        with usage.locked(self._layout.usage) as count:
            shutil.rmtree(folder)
            count.freed += unused

    def delete(self, paths: list[str]) -> None:
        for start in range(0, len(paths), _DELETES_PER_LOCK):
            with usage.locked(self._layout.usage) as count:
                for path in paths[start : start + _DELETES_PER_LOCK]:
                    self._delete(count, None, path)

    def files(self, bucket: str) -> Iterator[str]:
        """Files that tierd did not name are neither counted nor deleted."""
        folder = f"{self._layout.blocks}/{bucket}"
        with suppress(FileNotFoundError, NotADirectoryError):
            yield from (
                f"{folder}/{name}" for name in os.listdir(folder) if layout.OURS.fullmatch(name)
            )

    def newest_stamp(self) -> int:
        """Among the files that a moment's look finds."""
        newest, deadline = 0, time.monotonic() + _GLANCE_SECONDS
        for path in chain.from_iterable(map(self.files, layout.BUCKETS)):
            if file := regular(path):
                newest = max(newest, file.st_mtime_ns // 1000)
            if time.monotonic() > deadline:
                break
        return newest

    def survey(self) -> None:
        """Finds the oldest tenth of the files, and corrects the count if it saw them all."""
        with usage.locked(self._layout.usage) as count:
            before, reserved = replace(count), self._reserved()
        found: list[tuple[int, str]] = []
        seen, deadline = 0, time.monotonic() + _SURVEY_SECONDS
        buckets = random.sample(layout.BUCKETS, len(layout.BUCKETS))
        while buckets and not (before.known and found and time.monotonic() > deadline):
            for path in self.files(buckets.pop()):
                if file := regular(path):
                    seen += charge(file.st_size)
                    if time.monotonic() < deadline or len(found) < 10_000:
                        found.append((file.st_mtime_ns, path))
        self._victims = heapq.nsmallest(len(found) // 10 + 1, found)[::-1]
        if not buckets:
            with usage.locked(self._layout.usage) as count:
                _correct(count, before, seen, reserved)

    def _reserved(self) -> int:
        total = 0
        for entry in os.scandir(self._layout.incoming):
            with suppress(FileNotFoundError, ValueError):
                size = int(entry.name.rpartition("-")[2])
                if time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS:
                    total += size
                else:
                    (shutil.rmtree if entry.is_dir() else os.unlink)(entry.path)
        return total

    def _delete(self, count: Usage, stamp: int | None, path: str) -> bool:
        """With a stamp, only if nobody has used the file since."""
        file = regular(path)
        if not file or stamp not in (None, file.st_mtime_ns):
            return False
        os.unlink(path)
        count.freed += charge(file.st_size)
        return True


def _correct(count: Usage, before: Usage, seen: int, reserved: int) -> None:
    if not count.known:
        count.added, count.freed, count.known = seen + reserved, 0, True
    elif before.known:
        most = seen + reserved + count.added - before.added
        least = seen - (count.freed - before.freed)
        used = count.added - count.freed
        count.freed += max(0, used - most)
        count.added += max(0, least - used)
