"""Timeouts, limits and buffer helpers that the built-in backends share."""

import asyncio
import errno
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar

import numpy as np

T = TypeVar("T")

REQUEST_SECONDS = 10
WRITE_SECONDS = 60  # After this long a writer counts as dead, and its reserved room is freed.
RESERVE_SECONDS = 8  # A writer waits this long for room that other writers have reserved.


def no_room() -> OSError:
    return OSError(errno.ENOSPC, "other writers have reserved all of shared.size")


class RequestLimit:
    """Bounds the requests in flight. When one fails, so do those that are waiting for a turn.

    On a silent server they would otherwise time out a few at a time, and delay the recovery for
    minutes.
    """

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._failure: OSError | None = None

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        before = self._failure
        async with self._free:
            if self._failure is not before:
                raise OSError(str(self._failure))
            try:
                yield
            except OSError as error:
                self._failure = OSError(str(error))  # The original's traceback holds buffers.
                raise


async def all_of(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Runs the jobs at once. Raises only after all have ended, as they use the caller's buffers."""
    results = []
    for result in await asyncio.gather(*jobs, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def split(buffers: Sequence[memoryview], size: int) -> list[list[memoryview]]:
    """Regroups the buffers into pieces of `size` bytes and a remainder, without copying."""
    pieces: list[list[memoryview]] = []
    room = 0
    for buffer in buffers:
        while buffer:
            if not room:
                pieces.append([])
                room = size
            pieces[-1].append(part := buffer[:room])
            buffer, room = buffer[room:], room - len(part)
    return pieces


def joined(buffers: Sequence[memoryview]) -> memoryview:
    """Copies the buffers into one, which a library may safely keep after a failed request.

    Unlike bytes.join, it releases the GIL.
    """
    return np.concatenate([np.frombuffer(each, np.uint8) for each in buffers]).data


def fill(rest: list[memoryview], data: memoryview) -> int:
    """Copies as much of `data` as fits into the buffers `rest`, and returns how much that was.

    The filled part is removed from the front of `rest`.
    """
    done = 0
    while rest and (count := min(len(rest[0]), len(data) - done)):
        rest[0][:count] = data[done : done + count]
        rest[:1] = [rest[0][count:]] if count < len(rest[0]) else []
        done += count
    return done
