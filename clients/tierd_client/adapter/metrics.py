"""Defines the metrics that every adapter adds to its engine's, and gathers their values."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection

from tierd.v1 import wire
from tierd_client._transport.threads import BackgroundThread, cleaner, weak_twin
from tierd_client.adapter.misses import log, log_miss
from tierd_client.client import Client
from tierd_client.errors import TierdError, Timeout

OPERATIONS = ("lookup", "load", "store", "promote", "pin")
GAUGES = {
    "connected": "1 while the tierd daemon answers.",
    "key_scheme_mismatch": "1 while another engine of this model names its blocks differently.",
}
# Each counter has its help text, its label, and that label's values.
COUNTERS = {
    "errors": ("Calls to tierd that failed.", "operation", OPERATIONS),
    "timeouts": ("Calls to tierd that missed their deadline.", "operation", OPERATIONS),
    "skipped_loads": (
        "Prompts that were computed although tierd may have had them.",
        "reason",
        ("unavailable", "slower", "weights"),
    ),
}

_TICK_SECONDS = 0.25
_COMPARE_SECONDS = 30
_RECENT_SECONDS = 3600  # A namespace unused for longer was left behind by an earlier setting.


def as_label(text: str) -> str:
    """Keeps the end of an engine's model name or request id, either of which can be too long."""
    return text.encode(errors="replace")[-wire.MAX_LABEL_BYTES :].decode(errors="ignore")


def failure(operation: str, error: BaseException | None) -> tuple[str, str]:
    """Returns the counter and the label under which this error counts."""
    return "timeouts" if isinstance(error, Timeout) else "errors", operation


class HealthMonitor:
    """Owns an engine's client, and counts its errors, timeouts and skipped loads.

    Its thread keeps the client connected. That thread also warns when another engine of the same
    model computes its keys differently, since the two then share no blocks.
    """

    def __init__(self, client: Client, model: str, key_schemes: Collection[str]) -> None:
        self.client, self.model = client, model
        self.fleet_id = ""  # This is the daemon's, once it has answered.
        self._key_schemes = set(key_schemes)
        self._other_schemes: set[str] = set()
        self._lock = threading.Lock()
        self._counts = Counter(
            {(name, label): 0 for name, (_, _, labels) in COUNTERS.items() for label in labels}
        )
        self._closed = threading.Event()
        self._thread = BackgroundThread("tierd-health")
        cleaner.when_dropped(self, self._closed.set)
        self._start()

    def count(self, name: str, label: str, times: int = 1) -> None:
        with self._lock:
            self._counts[name, label] += times

    def failed(self, operation: str, error: BaseException) -> None:
        log_miss(error)
        self.count(*failure(operation, error))

    def attempt(self, operation: str, call: Callable[[], object]) -> None:
        """Makes a call whose failure is only logged and counted."""
        try:
            call()
        except TierdError as error:
            self.failed(operation, error)

    def take_counts(self) -> Counter[tuple[str, str]]:
        """Returns the counts since the last call. The first call has every series, even at zero."""
        with self._lock:
            counts, self._counts = self._counts, Counter()
        return counts

    def gauges(self) -> dict[str, int]:
        self._start()
        return {
            "connected": int(self.client.connected),
            "key_scheme_mismatch": int(bool(self._other_schemes)),
        }

    def close(self) -> None:
        self._closed.set()
        self.client.close()

    def _start(self) -> None:
        if not self._closed.is_set():
            self._thread.start(weak_twin(self, HealthMonitor)._watch)

    def _watch(self) -> None:
        due = 0.0
        while not self._closed.is_set():
            if time.monotonic() >= due or not self.client.connected:
                try:
                    self._compare_key_schemes()
                    due = time.monotonic() + _COMPARE_SECONDS
                except TierdError as error:
                    due = 0.0
                    if not self._closed.is_set():
                        log_miss(error)
            self._closed.wait(_TICK_SECONDS)

    def _compare_key_schemes(self) -> None:
        status = self.client.status()
        self.fleet_id = status.fleet_id
        others = {
            each.namespace.key_scheme
            for each in status.namespaces
            if each.namespace.model == self.model and each.last_use > time.time() - _RECENT_SECONDS
        } - self._key_schemes
        if others - self._other_schemes:
            log.warning(
                "tierd: another engine of %s hashes prompts as %s and this one as %s, so they "
                "share no blocks: give them the same block size, chunk size and hash settings",
                *(self.model, ", ".join(sorted(others)), ", ".join(sorted(self._key_schemes))),
            )
        self._other_schemes = others
