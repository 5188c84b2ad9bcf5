"""Every metric. Each is there at zero from the start, and no label holds a key or a pod."""

import asyncio
import math
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import Any, TypeVar

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from tierd.core.blocks import Tier
from tierd.core.errors import Refusal

M = TypeVar("M", Counter, Gauge, Histogram)

disable_created_metrics()
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

MAX_MODELS = 32
_TICK_SECONDS = 0.02
_MODEL_IDLE_SECONDS = 600  # Many scrapes have seen a label's last count by then.
_MISS_REASONS = ("absent", "unknown_namespace", "partial", "tier_failed")
_TIERS = ("ram", "disk", "peer", "shared")
_RPCS = (
    *("put", "get", "lookup", "promote", "demote", "pin", "unpin", "purge", "report", "locate"),
    *("status", "explain", "listnamespaces"),
)
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10)
_BYTES = tuple(4096 * 4**step for step in range(10))
_MEMORY_BYTES = 1 << 30  # A meter's speed follows about this many of the latest bytes.


def _metric(
    kind: type[M], /, name: str, help: str, buckets: Iterable[float] = (), **labels: Iterable[str]
) -> M:
    extra: dict[str, Any] = {"buckets": buckets} if buckets else {}
    metric = kind(f"tierd_{name}", help, list(labels), registry=REGISTRY, **extra)
    if labels:
        for values in product(*labels.values()):
            metric.labels(*values)
    return metric


_counter = partial(_metric, Counter)
_gauge = partial(_metric, Gauge)
_histogram = partial(_metric, Histogram)

LOOKUP_BLOCKS = _counter(
    "lookup_blocks_total",
    'Blocks looked up, by the best tier that has them; "none" is a miss.',
    tier=(*_TIERS, "none"),
)
LOOKUP_MISSES = _counter(
    "lookup_misses_total",
    "Blocks looked up and missed. A model is labelled other if 32 models with labels of their "
    "own have had a miss in the last 10 minutes.",
    reason=_MISS_REASONS,
    model=("other",),
)
SERVED_BLOCKS = _counter(
    "served_blocks_total",
    "Blocks loaded. A promoted block's first get counts for the tier that it came from.",
    tier=_TIERS,
)
USED_BYTES = _gauge("used_bytes", "Bytes of blocks held.", tier=("gpu", *_TIERS))
CAPACITY_BYTES = _gauge("capacity_bytes", "The tier's size; 0 if it is off.", tier=("gpu", *_TIERS))
CORRUPT_BLOCKS = _counter(
    "corrupt_blocks_total", "Blocks found damaged or unreadable, and dropped.", tier=_TIERS
)
TIER_FAILED = _gauge(
    "tier_failed",
    "1 while the tier is marked failed. For peer, that means the fleet index.",
    tier=_TIERS,
)
CALL_SECONDS = _histogram("call_seconds", "Time to answer a call.", _SECONDS, op=_RPCS)
TRANSFER_SECONDS = _histogram(
    "transfer_seconds",
    "Time to move one batch out of a tier (read) or into it (write).",
    _SECONDS,
    op=("read", "write"),
    tier=_TIERS,
)
TRANSFER_BYTES = _histogram(
    "transfer_bytes",
    "Size of each batch moved out of a tier (read) or into it (write).",
    _BYTES,
    op=("read", "write"),
    tier=_TIERS,
)
PROMOTIONS = _counter(
    "promoted_blocks_total",
    "Blocks promoted to RAM, by the tier that they came from.",
    tier=_TIERS[1:],
)
DEMOTIONS = _counter(
    "demoted_blocks_total",
    "Blocks that left RAM and stay on a lower tier.",
    reason=("full", "quota", "requested"),
)
EVICTIONS = _counter(
    "evicted_blocks_total",
    "Blocks that left a tier, demoted or not.",
    tier=("ram", "disk", "shared"),
    reason=("full", "quota", "index_full", "requested", "purged", "damaged"),
)
REFUSALS = _counter(
    "refusals_total", "Calls refused.", reason=[kind.reason for kind in Refusal.__subclasses__()]
)
QUEUE_DEPTH = _gauge(
    "queue_depth",
    "Jobs waiting or running.",
    queue=("calls", "copy", "gpu_copy", "disk_read", "disk_write", "shared_read", "shared_write"),
)
UNWRITTEN_BYTES = _gauge(
    "unwritten_bytes",
    "Bytes that were put and are not yet written to the tier.",
    tier=("disk", "shared"),
)
UNWIPED_BYTES = _gauge(
    "unwiped_bytes", "What the disk has yet to wipe after a purge or a change of key."
)
OLD_KEY_BLOCKS = _gauge(
    "old_key_blocks",
    "Readable blocks that are under an old key, or in clear text on a node that has a key.",
    tier=("disk", "shared"),
)
SKIPPED_WRITES = _counter(
    "disk_skipped_blocks_total",
    "Blocks kept off the disk by disk.write_budget, or by disk.when_behind: skip.",
    reason=("budget", "behind"),
)
SHARED_DEFERRED = _counter(
    "shared_deferred_blocks_total",
    "Blocks that the shared tier could not take in time. They are written later, from RAM or disk.",
)
FLEET_BACKLOG = _gauge("fleet_backlog_blocks", "Changes waiting to be sent to the fleet index.")
FLEET_WRITES = _counter("fleet_writes_total", "Changes sent to the fleet index.")
FLEET_REBUILDS = _counter(
    "fleet_rebuilds_total",
    "Times that this node sent its whole list of blocks again, because the fleet index lost "
    "data or fell behind.",
)
PEER_ERRORS = _counter(
    "peer_errors_total",
    "Connections to or from peers that failed.",
    reason=("connection", "timeout", "secret", "protocol"),
)
PEER_SENT_BYTES = _counter("peer_sent_bytes_total", "Bytes of blocks sent to peers.")
PINNED_BYTES = _gauge("pinned_bytes", "RAM kept by pins.")
HELD_BYTES = _gauge("held_bytes", "RAM kept for promoted blocks until their get.")
INDEX_BLOCKS = _gauge("index_blocks", "Entries in the index.")
INDEX_MAX_BLOCKS = _gauge("index_max_blocks", "The most entries that the index may hold.")
CLIENTS = _gauge("clients", "Attached clients.")
WINDOWS = _gauge(
    "windows", "Windows of memory that clients have lent the daemon.", kind=("host", "cuda")
)
FALLBACK_REASONS = ("export", "daemon", "pattern", "memory", "other")
FALLBACK_WINDOWS = _gauge(
    "cuda_fallback_windows",
    "Windows of GPU clients that fell back from CUDA IPC to host memory.",
    reason=FALLBACK_REASONS,
)
PAGE_LOCKED_BYTES = _gauge(
    "page_locked_bytes", "RAM that is page-locked, so GPUs reach it at full speed."
)
SETTINGS_RELOADS = _counter("settings_reloads_total", "Reloads of the settings that were applied.")
SETTINGS_ERROR = _gauge("settings_error", "1 while the last reload of the settings was refused.")
SETTINGS_RESTART_NEEDED = _gauge(
    "settings_restart_needed", "Settings that have changed, and apply only after a restart."
)
REFILL_BYTES = _gauge("refill_bytes", "What RAM has yet to read back from disk since the start.")
LOOP_LAG = _histogram("event_loop_lag_seconds", "How late the event loop ran a timer.", _SECONDS)

UNLISTED = "(unlisted)"  # All tenants that the settings do not list share this label.
TENANT_USED_BYTES = _gauge(
    "tenant_used_bytes", "Bytes of a tenant's blocks.", tenant=[UNLISTED], tier=_TIERS[:2]
)
TENANT_QUOTA_BYTES = _gauge(
    "tenant_quota_bytes", "A tenant's quota; 0 if it has none.", tenant=[UNLISTED], tier=_TIERS[:2]
)
TENANT_LOOKUP_BLOCKS = _counter(
    "tenant_lookup_blocks_total",
    "Blocks that a tenant looked up.",
    tenant=[UNLISTED],
    result=("hit", "miss"),
)
TENANT_REFUSALS = _counter(
    "tenant_refusals_total", "A tenant's calls that were refused.", tenant=[UNLISTED]
)
RECORDED_REQUESTS = _counter(
    "recorded_requests_total",
    "Requests written to record.path, or dropped because the file is full, has failed or is "
    "too slow.",
    result=("written", "dropped"),
)

_tenants: set[str] = set()
_models: dict[str, float] = {}  # This has the time of each model's last miss, oldest first.


@cache
def series(counter: Counter, *labels: str) -> Counter:
    """Caches `counter.labels`, which takes longer than a short call can spare."""
    return counter.labels(*labels)


def add_tenant(name: str, *quotas: int | None) -> None:
    """Starts a listed tenant's series. The quotas are those for RAM and for disk."""
    _tenants.add(name)
    for tier, quota in zip(_TIERS, quotas):
        TENANT_USED_BYTES.labels(name, tier)
        TENANT_QUOTA_BYTES.labels(name, tier).set(quota or 0)
    TENANT_REFUSALS.labels(name)
    for result in ("hit", "miss"):
        TENANT_LOOKUP_BLOCKS.labels(name, result)


def keep_tenants(names: Collection[str]) -> None:
    """Ends the series of all other listed tenants."""
    for name in _tenants.difference(names):
        _tenants.remove(name)
        for tier in _TIERS[:2]:
            TENANT_USED_BYTES.remove(name, tier)
            TENANT_QUOTA_BYTES.remove(name, tier)
        TENANT_REFUSALS.remove(name)
        for result in ("hit", "miss"):
            TENANT_LOOKUP_BLOCKS.remove(name, result)
        series.cache_clear()


def tenant_label(name: str) -> str:
    return name if name in _tenants else UNLISTED


def model_label(model: str) -> str:
    """A new model takes the place of one that has gone quiet, whose series then end."""
    now = time.monotonic()
    if model in ("", "other"):
        return "other"
    if _models.pop(model, None) is None and len(_models) >= MAX_MODELS:
        stalest, last_miss = next(iter(_models.items()))
        if now < last_miss + _MODEL_IDLE_SECONDS:
            return "other"
        del _models[stalest]
        for reason in _MISS_REASONS:
            LOOKUP_MISSES.labels(reason, stalest)  # An absent series cannot be removed.
            LOOKUP_MISSES.remove(reason, stalest)
        series.cache_clear()
    _models[model] = now
    return model


class Meter:
    """One tier's speed in one direction. Any thread may report a transfer."""

    def __init__(self, op: str, tier: Tier, guess: float) -> None:
        """`guess`, in bytes per second, stands until the first transfers outweigh it."""
        self.in_flight = 0
        self._sizes = TRANSFER_BYTES.labels(op, tier.label)
        self._times = TRANSFER_SECONDS.labels(op, tier.label)
        self._lock = threading.Lock()
        self._bytes = float(16 << 20)
        self._seconds = self._bytes / guess
        self._since = 0.0

    @property
    def seconds_per_byte(self) -> float:
        return self._seconds / self._bytes

    def estimate(self, size: int) -> float:
        """Returns the seconds until `size` more bytes would have arrived."""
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


class LoopLag:
    """Measures how late the event loop runs a timer."""

    last_tick = math.inf  # This is when the timer last ran, once it has started.

    async def watch(self) -> None:
        while True:
            self.last_tick = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            LOOP_LAG.observe(max(0, time.monotonic() - self.last_tick - _TICK_SECONDS))
