"""SGLang's /metrics shows whatever its processes record with prometheus_client."""

from functools import cache

from prometheus_client import Counter, Gauge

from tierd_client.adapter.metrics import COUNTERS, GAUGES, HealthMonitor

_PREFIX = "sglang:tierd_"
_LABELS = ("model_name", "dp_rank", "pp_rank", "tp_rank")


@cache
def _families() -> tuple[dict[str, Gauge], dict[str, Counter]]:
    """Made late, after SGLang has set its metrics folder, and once, however often it attaches."""
    gauges = {
        name: Gauge(_PREFIX + name, text, _LABELS, multiprocess_mode="mostrecent")
        for name, text in GAUGES.items()
    }
    counters = {
        name: Counter(_PREFIX + name, text, (*_LABELS, label))
        for name, (text, label, _) in COUNTERS.items()
    }
    return gauges, counters


class Metrics:
    def __init__(self, monitor: HealthMonitor, dp_rank: int, pp_rank: int, tp_rank: int) -> None:
        self._monitor, self._labels = monitor, (monitor.model, dp_rank, pp_rank, tp_rank)
        self._shown: dict[str, int] = {}

    def publish(self) -> None:
        gauges, counters = _families()
        for (name, label), times in self._monitor.take_counts().items():
            counters[name].labels(*self._labels, label).inc(times)
        if (values := self._monitor.gauges()) != self._shown:
            self._shown = values
            for name, value in values.items():
                gauges[name].labels(*self._labels).set(value)
