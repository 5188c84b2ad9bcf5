"""Keeps the adapters' rule: a failure of the cache costs a recompute, never an exception."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tierd_client._transport.resources import need_stack, no_thread
from tierd_client.errors import OutOfResources

log = logging.getLogger("tierd_client")

_LOG_SECONDS = 60
_last_logged: dict[str, float] = {}

T = TypeVar("T")


def log_miss(error: BaseException) -> None:
    """Logs each reason once a minute, so that a failing cache is seen but floods no log."""
    reason, now = getattr(error, "reason", type(error).__name__), time.monotonic()
    if now > _last_logged.get(reason, -math.inf) + _LOG_SECONDS:
        _last_logged[reason] = now
        log.warning("tierd: %s; carrying on without the cache", error)


def submit(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    """Runs `work` in the pool. If no thread can be had, it never runs, and the future fails."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    try:
        need_stack()
        pool.submit(run)
    except (OutOfResources, RuntimeError) as error:
        if future.cancel():  # The pool has queued the job all the same.
            failed: Future[T] = Future()
            failed.set_exception(no_thread(error) if isinstance(error, RuntimeError) else error)
            return failed
    return future
