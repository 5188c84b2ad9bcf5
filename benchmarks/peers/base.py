"""What the benchmark needs from a system, and how a system starts its servers."""

import socket
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.peers.rows import Shape

HOST = "127.0.0.1"
TIMEOUT_SECONDS = 60

Bytes = NDArray[np.uint8]


class Chain(NamedTuple):
    """The calls on one run of fresh keys. Each returns whether it succeeded for every key.

    Keys and arguments are built beforehand, so that only the system's own work is timed.
    """

    put: Callable[[], bool]
    lookup: Callable[[], bool]
    get: Callable[[], bool]


class Store(ABC):
    """A system's client, and the servers that hold its blocks in another process."""

    @abstractmethod
    def open(self, shape: Shape) -> tuple[Bytes, Bytes]:
        """The memory that puts read and gets write from now on, as `in_layers` arranges it."""

    @abstractmethod
    def chain(self, source_ids: list[int], target_ids: list[int]) -> Chain:
        """Ids are places in that memory. They are consecutive unless the shape is paged."""

    @abstractmethod
    def clear(self) -> None:
        """Removes every block."""


def in_layers(memory: Bytes, shape: Shape) -> Bytes:
    """A view of the start of `memory`, indexed by layer, block id and byte."""
    return memory[: shape.blocks * shape.block_bytes].reshape(shape.layers, shape.blocks, -1)


def check(right: bool, what: str) -> None:
    if not right:
        raise RuntimeError(f"the benchmark's check failed: {what}")


def serve(stack: ExitStack, port: int, *command: str | Path) -> None:
    """Runs a server until `stack` closes, and returns once it listens on `port`."""
    process = stack.enter_context(subprocess.Popen(command))
    stack.callback(process.kill)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.05)
    raise RuntimeError(f"{command[0]} did not start to listen on port {port}")
