"""The adapters' rule: a failure of the cache costs a recompute, never an exception."""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from tierd_client.errors import TierdError
from tierd_client.transfer import Transfer

log = logging.getLogger("tierd_client")

_LOG_SECONDS = 60
_last_logged: dict[str, float] = {}


def log_miss(error: BaseException) -> None:
    """Once a minute for each reason: a silent cache is a fault, and a line per request a flood."""
    reason, now = getattr(error, "reason", type(error).__name__), time.monotonic()
    if now > _last_logged.get(reason, -math.inf) + _LOG_SECONDS:
        _last_logged[reason] = now
        log.warning("tierd: %s; carrying on without the cache", error)


def count_or_miss(start: Callable[[], Future[int]], count: Transfer | None = None) -> Transfer:
    """A future of how many leading blocks a transfer did, however it ended."""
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
