"""Whether a lower tier works."""

import logging
import math
import time

from tierd.core.blocks import Tier
from tierd.runtime import metrics
from tierd.runtime.tasks import Signal

log = logging.getLogger(__name__)

_LOG_SECONDS = 60


class Health:
    def __init__(self, tier: Tier, changed: Signal) -> None:
        self.error = ""  # while set, nothing is written
        self.readable = True  # a full or read-only tier still serves what it has
        self._tier = tier
        self._changed = changed
        self._logged_at = -math.inf
        self._logged = False

    def fail(self, error: str, readable: bool) -> None:
        if not self.error and time.monotonic() > self._logged_at + _LOG_SECONDS:
            log.error("the %s tier is marked failed: %s", self._tier.label, error)
            self._logged_at, self._logged = time.monotonic(), True
        self._set(error, readable)

    def recover(self) -> None:
        if self._logged:
            log.info("the %s tier works again", self._tier.label)
            self._logged = False
        self._set("", True)

    def _set(self, error: str, readable: bool) -> None:
        self.error, self.readable = error, readable
        metrics.TIER_FAILED.labels(self._tier.label).set(bool(error))
        self._changed.fire()
