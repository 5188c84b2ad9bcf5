"""One look at a daemon: its status, and its metrics if they can be had."""

import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tierd.core.units import Address
from tierd.v1 import block_store_pb2 as pb
from tierd_client import Client

VIEWER_POD = "tierd top"  # no real pod has a space in its name

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_SECONDS = 2


@dataclass(frozen=True)
class Reading:
    status: pb.StatusResponse
    time: float
    samples: list[Sample]
    problem: str = ""  # why there are no samples

    def by(self, label: str, name: str, **labels: str) -> dict[str, float]:
        """The matching series of a metric, summed for each value of `label`."""
        sums: dict[str, float] = {}
        for sample in self.samples:
            if sample.name == f"tierd_{name}" and labels.items() <= sample.labels.items():
                value = sample.labels.get(label, "")
                sums[value] = sums.get(value, 0) + sample.value
        return sums


def read(client: Client, http: Address | None) -> Reading:
    status = client.status()
    if not http:
        return Reading(status, time.monotonic(), [], "no rates: http is off")
    try:
        samples = _scrape(http)
    except (OSError, HTTPException, ValueError) as error:
        return Reading(status, time.monotonic(), [], f"no rates from {http}, give --http: {error}")
    return Reading(status, time.monotonic(), samples)


def _scrape(http: Address) -> list[Sample]:
    connection = HTTPConnection(_LOOPBACK.get(http.host, http.host), http.port, _TIMEOUT_SECONDS)
    try:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    finally:
        connection.close()
    if "\ntierd_" not in text:
        raise ValueError("that is not a tierd")
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]
