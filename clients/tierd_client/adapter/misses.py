"""The adapters' rule: a failure of the cache costs a recompute, never an exception."""

import logging
import math
import time

log = logging.getLogger("tierd_client")

_LOG_SECONDS = 60
_last_logged: dict[str, float] = {}


def log_miss(error: BaseException) -> None:
    """Once a minute for each reason: a silent cache is a fault, and a line per request a flood."""
    reason, now = getattr(error, "reason", type(error).__name__), time.monotonic()
    if now > _last_logged.get(reason, -math.inf) + _LOG_SECONDS:
        _last_logged[reason] = now
        log.warning("tierd: %s; carrying on without the cache", error)
