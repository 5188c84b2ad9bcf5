"""Follows stores and loads on other threads, and can stop them from touching engine memory."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from tierd_client._transport.calls import Batch
from tierd_client._transport.pipeline import Stage
from tierd_client._transport.windows import W
from tierd_client.adapter.misses import log_miss
from tierd_client.errors import TierdError, Timeout, Unavailable


class Transfer(Future[int]):
    """The future of a store or a load. Its result is how many leading blocks were moved.

    If an interrupt or another exception from a signal handler lands in `result`, the transfer stops
    using the caller's memory before that exception goes on. Its count may then be smaller.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # A running future cannot be cancelled.
        self._stopped = self._ended = False
        self._copying, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()

    def guard(self, stage: Stage[W]) -> Stage[W]:
        def guarded(window: W, start: int, stop: int) -> None:
            with self._copying:
                if self._stopped:
                    raise Unavailable("a transfer's caller was interrupted", reason="interrupted")
                stage(window, start, stop)

        return guarded

    def stop(self) -> None:
        """Waits for the copy of one slot, if one is running, and forbids the others."""
        self._stopped = True
        while True:
            try:
                with self._copying:
                    return
            except BaseException:  # A second interrupt is dropped. The caller gets the first.
                continue

    def set_result(self, result: int) -> None:
        self._ended = True
        super().set_result(result)
        self._running.release()

    def result(self, timeout: float | None = None) -> int:
        try:
            seconds = -1 if timeout is None else min(max(0, timeout), threading.TIMEOUT_MAX)
            if not self._ended and self._running.acquire(timeout=seconds):
                self._running.release()
        except BaseException:
            self.stop()
            raise
        return super().result(None if self._ended else 0)


class TransferFence:
    """Gives an engine its memory back by a deadline, whatever the daemon is doing.

    Transfers that start through the fence may gather or scatter only until it is closed. `error` is
    the first error that ended one of them.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._changed = threading.Condition()
        self._uncopied: list[int] = []  # Each transfer has this many blocks left to copy.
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


def count_or_miss(start: Callable[[], Future[int]], count: Transfer | None = None) -> Transfer:
    """Starts a transfer, and returns a future of its count that never fails. Errors are logged."""
    count = count or Transfer()

    def failed(error: BaseException) -> None:
        log_miss(error)
        count.set_result(error.count if isinstance(error, TierdError) else 0)

    def ended(transfer: Future[int]) -> None:
        if error := transfer.exception():
            failed(error)
        else:
            count.set_result(transfer.result())

    try:
        start().add_done_callback(ended)
    except TierdError as error:
        failed(error)
    return count
