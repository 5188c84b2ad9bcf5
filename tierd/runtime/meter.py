"""Measures how fast a tier delivers, to estimate how long a load will take."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tierd.core.blocks import Tier
from tierd.runtime import metrics

_MEMORY_BYTES = 1 << 30  # older transfers fade


class Meter:
    """One tier's speed in one direction. Any thread may report a transfer."""

    def __init__(self, op: str, tier: Tier, guess: float) -> None:
        """`guess`, in bytes per second, stands until the first transfers outweigh it."""
        self.in_flight = 0
        self._sizes = metrics.TRANSFER_BYTES.labels(op, tier.label)
        self._times = metrics.TRANSFER_SECONDS.labels(op, tier.label)
        self._lock = threading.Lock()
        self._bytes = float(16 << 20)
        self._seconds = self._bytes / guess
        self._since = 0.0

    @property
    def seconds_per_byte(self) -> float:
        return self._seconds / self._bytes

    def estimate(self, size: int) -> float:
        """Seconds until `size` more bytes would have arrived."""
        return (self.in_flight + size) * self.seconds_per_byte if size else 0.0

    def begin(self, size: int) -> float:
        """Notes the start of a transfer, and returns the time to give `end`."""
        with self._lock:
            start = time.monotonic()
            if not self.in_flight:
                self._since = start
            self.in_flight += size
        return start

    def end(self, size: int, start: float) -> None:
        with self._lock:
            # Transfers overlap, so speed is bytes over the time in which any was running.
            now, keep = time.monotonic(), _MEMORY_BYTES / (_MEMORY_BYTES + size)
            self.in_flight -= size
            self._bytes = (self._bytes + size) * keep
            self._seconds = (self._seconds + now - self._since) * keep
            self._since = now
        self._sizes.observe(size)
        self._times.observe(now - start)

    @contextmanager
    def moving(self, size: int) -> Iterator[None]:
        start = self.begin(size)
        try:
            yield
        finally:
            self.end(size, start)
