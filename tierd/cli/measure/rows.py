"""How the benchmarks time things, and what they report."""

import secrets
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from tierd.core.errors import StartError

ROUNDS = 7
_LINE = "{:<46}{:>14}  {:<34}{:>14}{:>8}  {}"
HEADER = _LINE.format("PATH", "", "BASELINE", "", "RATIO", "TARGET")

# Does any setting up and checking itself, and returns the seconds of the part that counts.
Trial = Callable[[], float]


class Row(NamedTuple):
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
    """Each trial's median, after a warm-up. They take turns, so that noise hits all alike."""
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
    return Row(
        path,
        seconds * 1e3,
        baseline,
        baseline_seconds * 1e3,
        "ms",
        baseline_seconds / seconds,
        at_least,
    )


def new_keys(count: int) -> list[bytes]:
    return [secrets.token_bytes(32) for _ in range(count)]


def check(right: object, what: str) -> None:
    if not right:
        raise StartError(f"the benchmark's check failed: {what}")
