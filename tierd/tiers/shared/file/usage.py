"""The volume's byte count, which every writer keeps under one lock.

Room is counted before it is written and after it is deleted, so a crash leaves the count too high,
never too low. A survey that sees the whole volume corrects it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tierd.tiers.shared.file.layout import lock


@dataclass
class Usage:
    # Running totals, so that a survey can tell how much changed while it looked.
    added: int = 0
    freed: int = 0
    known: bool = False

    @property
    def used(self) -> int:
        return max(0, self.added - self.freed)


def peek(path: Path) -> Usage:
    try:
        return _parse(path.read_bytes())
    except FileNotFoundError:
        return Usage()


@contextmanager
def locked(path: Path) -> Iterator[Usage]:
    with lock(path) as fd:
        usage = _parse(os.pread(fd, 64, 0))
        try:
            yield usage
        finally:
            if usage.known:
                os.pwrite(fd, f"{usage.added:31} {usage.freed:31}\n".encode(), 0)


def _parse(content: bytes) -> Usage:
    match content[:64].split():
        case [added, freed] if (added + freed).isdigit() and int(freed) <= int(added) < 1 << 63:
            return Usage(int(added), int(freed), known=True)
    return Usage()
