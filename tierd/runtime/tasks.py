"""Small asyncio tools."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tierd.core.errors import Refusal

T = TypeVar("T")
log = logging.getLogger(__name__)

_REST_SECONDS = 3.0
_running: set[asyncio.Task[Any]] = set()
_turn = asyncio.Lock()
KEYS_PER_TURN = 8192  # Looking up this many takes about a millisecond.
_NAMESPACE_KEYS = 256  # The fixed cost of a namespace, in keys.

deaths: list[str] = []  # Why vital tasks ended. The daemon needs a restart once there is one.


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that runs to its end even if nobody waits for it, and logs its bugs."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_ended)
    return task


def spawn_vital(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task that the daemon cannot do without. If it fails, so does /healthz."""

    name = getattr(work, "__qualname__", "a task")

    def ended(task: asyncio.Task[T]) -> None:
        if not task.cancelling() and (task.cancelled() or task.exception()):
            cause = "it was cancelled" if task.cancelled() else repr(task.exception())
            deaths[:] = deaths or [f"{name} has stopped: {cause}"]

    task = spawn(work)
    task.add_done_callback(ended)
    return task


async def pause() -> None:
    """Between the steps of a long job. However many there are, the loop runs after each step."""
    async with _turn:
        await asyncio.sleep(0)


def per_turn(keys: int) -> int:
    """How many namespaces one step of a call with so many keys may take."""
    return max(1, KEYS_PER_TURN // (keys + _NAMESPACE_KEYS))


async def paced(namespaces: Iterable[T], keys: int) -> AsyncIterator[T]:
    """Goes through a call's namespaces, and pauses between steps. A short call never pauses."""
    step = per_turn(keys)
    for at, each in enumerate(namespaces):
        if at and not at % step:
            await pause()
        yield each


def _ended(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, Refusal):
        log.error("internal error", exc_info=error)


async def wait_until(task: asyncio.Task[Any], deadline: float) -> None:
    """Past the monotonic `deadline`, the task runs on alone."""
    await asyncio.wait([task], timeout=max(0, deadline - time.monotonic()))


async def answer_by(question: Awaitable[T], deadline: float) -> T:
    """Raises only OSError. At the monotonic `deadline` the question is left to run on alone."""

    async def ask() -> T | OSError:
        try:
            return await question
        except OSError as error:
            return error
        except Exception as error:  # Whatever another party does, it only costs a miss.
            log.error("internal error", exc_info=error)
            return OSError(repr(error))

    await wait_until(task := spawn(ask()), deadline)
    if not task.done():
        raise TimeoutError
    if isinstance(answer := task.result(), OSError):
        raise answer
    return answer


async def until_ready(connection: socket.socket, writing: bool = False) -> None:
    loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), connection.fileno()
    (loop.add_writer if writing else loop.add_reader)(fd, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(fd)


class Waits:
    """The calls that are waiting for some other party."""

    def __init__(self) -> None:
        self._since: dict[object, float] = {}  # oldest first

    def __len__(self) -> int:
        return len(self._since)

    @property
    def longest(self) -> float:
        now = time.monotonic()
        return now - next(iter(self._since.values()), now)

    @contextmanager
    def one(self) -> Iterator[None]:
        self._since[token := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._since[token]


class Patience(Waits):
    """Tells calls when not to wait for a party: while it hangs, and for a while if it is slow."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds
        self._was_late = False
        self._resting_until = 0.0

    @property
    def lasts(self) -> bool:
        return self.longest < self._seconds and time.monotonic() >= self._resting_until

    @contextmanager
    def one(self) -> Iterator[None]:
        started = time.monotonic()
        with super().one():
            yield
        is_late = time.monotonic() > started + self._seconds
        if is_late and self._was_late:  # once may have been this process's own pause
            self._resting_until = time.monotonic() + _REST_SECONDS
        self._was_late = is_late


class Signal:
    """Wakes whoever waits for some state to change. A waiter checks the state again itself."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], None] = {}

    def fire(self) -> None:
        for waiter in self._waiters:
            _wake(waiter)

    async def wait(self, deadline: float = math.inf) -> bool:
        """False, at once, if the monotonic `deadline` has passed."""
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        loop = asyncio.get_running_loop()
        waiter = loop.create_future()
        timer = loop.call_later(min(left, 3600), _wake, waiter)
        self._waiters[waiter] = None
        try:
            await waiter
        finally:
            timer.cancel()
            del self._waiters[waiter]
        return True


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
