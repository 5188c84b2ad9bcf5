"""What all benchmarks share: timing, checked transfers, and the rows of the report."""

import secrets
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tierd.core.errors import StartError
from tierd_client import Client

MIB = 1 << 20
ROUNDS = 7
_LINE = "{:<46}{:>14}  {:<34}{:>14}{:>8}  {}"
HEADER = _LINE.format("PATH", "", "BASELINE", "", "RATIO", "TARGET")

# A trial does its own setting up and checking, and returns the seconds of the part that counts.
Trial = Callable[[], float]


class Setup(NamedTuple):
    """What the flags of `tierd bench` ask of each measurement."""

    size: int
    folder: str | None
    model_name: str | None


class Row(NamedTuple):
    """One line of the report: a path's figure beside its baseline, and the target ratio."""

    path: str
    value: float
    baseline: str
    baseline_value: float
    unit: str
    ratio: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or self.ratio)

    def line(self) -> str:
        least, most = self.at_least, self.at_most
        target = f">= {least:g}" if least else f"<= {most:g}" if most else ""
        return _LINE.format(
            self.path,
            f"{self.value:.2f} {self.unit}",
            self.baseline,
            f"{self.baseline_value:.2f} {self.unit}",
            f"{self.ratio:.2f}",
            target + ("" if self.met else "  MISSED"),
        ).rstrip()


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(*trials: Trial, rounds: int = ROUNDS) -> list[float]:
    """Returns each trial's median after a warm-up. They take turns, so noise hits all alike."""
    seconds = [[trial() for trial in trials] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*seconds[1:])]


def speed(
    path: str,
    seconds: float,
    baseline: str,
    baseline_seconds: float,
    size: int,
    at_least: float | None,
) -> Row:
    speeds = size / seconds / 1e9, size / baseline_seconds / 1e9
    return Row(path, speeds[0], baseline, speeds[1], "GB/s", speeds[0] / speeds[1], at_least)


def sooner(
    path: str, seconds: float, baseline: str, baseline_seconds: float, at_least: float | None
) -> Row:
    times = seconds * 1e3, baseline_seconds * 1e3
    return Row(path, times[0], baseline, times[1], "ms", baseline_seconds / seconds, at_least)


def new_keys(count: int) -> list[bytes]:
    return [secrets.token_bytes(32) for _ in range(count)]


def check(right: object, what: str) -> None:
    if not right:
        raise StartError(f"the benchmark's check failed: {what}")


class Transfers:
    """Fills a client's window with random data, and times checked puts and gets of it."""

    def __init__(self, client: Client, size: int) -> None:
        self.client = client
        self.size = size
        self.source = np.frombuffer(client.window(size).buffer, np.uint8)
        self.target = np.frombuffer(client.window(size).buffer, np.uint8)
        self.source.view(np.uint64)[:] = np.random.SFC64().random_raw(size // 8)

    def put(self, block_bytes: int, per_call: int) -> float:
        """Stores all of the data as a new chain."""
        self.blocks = blocks = self.client.namespace("bench", block_bytes)
        self.keys = keys = new_keys(self.size // block_bytes)
        data = self.source.reshape(-1, block_bytes)

        def put_all() -> None:
            for at in range(0, len(keys), per_call):
                parent = keys[at - 1] if at else None
                blocks.put(keys[at : at + per_call], data[at : at + per_call], parent)

        return timed(put_all)

    def get(self, per_call: int) -> float:
        """Loads the last chain."""
        blocks, keys, out = self.blocks, self.keys, self.target.reshape(len(self.keys), -1)

        def get_all() -> None:
            for at in range(0, len(keys), per_call):
                part = keys[at : at + per_call]
                check(blocks.get(part, out[at : at + per_call]) == len(part), "every block hits")

        self.target.fill(0)
        seconds = timed(get_all)
        check(np.array_equal(self.target.view(np.uint64), self.source.view(np.uint64)), "the bytes")
        return seconds
