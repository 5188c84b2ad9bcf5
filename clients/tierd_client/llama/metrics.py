"""Adds the adapter's metrics to llama-server's own page of them."""

import re
from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tierd_client.adapter.metrics import COUNTERS, GAUGES, HealthMonitor

_PREFIX = "llamacpp:tierd_"
_DEFERRED = re.compile(rb"^(llamacpp:requests_deferred) (\d+)$", re.MULTILINE)


class Metrics(Collector):
    """Has the metrics of every adapter, and counts the tokens that were restored and stored."""

    def __init__(self, monitor: HealthMonitor) -> None:
        self.monitor = monitor
        self.restored_tokens = self.stored_tokens = 0
        self._counts: Counter[tuple[str, str]] = Counter()

    def collect(self) -> Iterator[Metric]:
        for name, value in self.monitor.gauges().items():
            yield GaugeMetricFamily(_PREFIX + name, GAUGES[name], value)
        self._counts.update(self.monitor.take_counts())
        for name, (text, label, values) in COUNTERS.items():
            family = CounterMetricFamily(_PREFIX + name, text, labels=[label])
            for each in values:
                family.add_metric([each], self._counts[name, each])
            yield family
        yield CounterMetricFamily(
            f"{_PREFIX}restored_tokens", "Tokens restored from tierd.", self.restored_tokens
        )
        yield CounterMetricFamily(
            f"{_PREFIX}stored_tokens", "Tokens stored in tierd as whole blocks.", self.stored_tokens
        )

    def added_to(self, page: bytes, waiting: int) -> bytes:
        """Requests `waiting` for a slot in the proxy count among the server's deferred ones."""
        page = _DEFERRED.sub(lambda line: b"%s %d" % (line[1], int(line[2]) + waiting), page)
        registry = CollectorRegistry()
        registry.register(self)
        return page + generate_latest(registry)
