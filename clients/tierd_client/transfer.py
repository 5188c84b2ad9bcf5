"""The future of a store or a load that runs on another thread."""

import threading
from concurrent.futures import Future

from tierd_client.errors import Unavailable
from tierd_client.pipeline import Stage
from tierd_client.slots import W


class Transfer(Future[int]):
    """How many leading blocks a transfer did.

    If an interrupt or another exception from a signal handler lands in `result`, the transfer stops
    using the caller's memory before that exception goes on. Its count may then be smaller.
    """

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # so that it cannot be cancelled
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
            except BaseException:  # Another interrupt. The first is on its way to the caller.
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
