"""Gives an engine its memory back by a deadline, whatever the daemon is doing."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from tierd_client.batch import Batch
from tierd_client.errors import TierdError, Timeout
from tierd_client.pipeline import Stage
from tierd_client.slots import W


class Fence:
    """Stands between some transfers and the memory that they gather from or scatter to."""

    def __init__(self) -> None:
        self.error: BaseException | None = None  # the first that ended a transfer
        self._changed = threading.Condition()
        self._uncopied: list[int] = []  # blocks, for each transfer
        self._copying = 0
        self._closed = False

    def start(
        self, move: Callable[[Batch, Stage[W]], Future[int]], batch: Batch, stage: Stage[W]
    ) -> Future[int]:
        with self._changed:
            number = len(self._uncopied)
            self._uncopied.append(len(batch.keys))

        def guarded(window: W, start: int, stop: int) -> None:
            with self._changed:
                if self._closed:
                    raise Timeout("the engine needed its memory back before a transfer was done")
                self._copying += 1
            try:
                stage(window, start, stop)
            finally:
                with self._changed:
                    self._copying -= 1
                    self._uncopied[number] -= stop - start
                    self._changed.notify_all()

        try:
            transfer = move(batch, guarded)
        except TierdError as error:
            self._ended(number, error)
            raise
        transfer.add_done_callback(lambda _: self._ended(number, transfer.exception()))
        return transfer

    def close(self, seconds: float) -> None:
        """Waits up to `seconds` for the copies, then forbids those that have not begun.

        A store that has been gathered carries on: it no longer needs the memory.
        """
        with self._changed:
            self._changed.wait_for(lambda: not any(self._uncopied), seconds)
            self._closed = True
            self._changed.wait_for(lambda: not self._copying)

    def _ended(self, number: int, error: BaseException | None) -> None:
        with self._changed:
            self._uncopied[number], self.error = 0, self.error or error
            self._changed.notify_all()
