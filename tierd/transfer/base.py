"""A window is memory that a caller lends the daemon for transfers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from tierd.errors import Revoked
from tierd.tasks import Signal


class Move(NamedTuple):
    """One contiguous copy."""

    window: int  # offset
    arena: int  # offset
    length: int


class Window(ABC):
    kind: str

    def __init__(self, size: int) -> None:
        self.size = size
        self._closed = False
        self._copies = 0
        self._copy_ended = Signal()

    def check(self) -> None:
        """Raises if the caller has given up on this window, and may be reusing it."""
        if self._closed or self._revoked():
            raise Revoked("the window was revoked or released: attach a new one")

    async def copy(self, moves: Iterable[tuple[int, int, int]], to_arena: bool) -> None:
        """Returns, or raises, only when no thread touches either side any more."""
        self.check()
        self._copies += 1
        try:
            await self._copy([Move(*move) for move in moves], to_arena)
        finally:
            self._copies -= 1
            self._copy_ended.fire()
        self.check()

    async def close(self) -> None:
        self._closed = True
        while self._copies:
            await self._copy_ended.wait()
        await self._unmap()

    @abstractmethod
    def _revoked(self) -> bool:
        """Called from copy threads too."""

    @abstractmethod
    async def _copy(self, moves: list[Move], to_arena: bool) -> None: ...

    @abstractmethod
    async def _unmap(self) -> None: ...


class Span(NamedTuple):
    window: Window
    offset: int

    def after(self, size: int) -> "Span":
        return Span(self.window, self.offset + size)
