"""Measures PagedCache on a GPU, beside one page-locked copy of the same bytes."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from tierd.cli.child import ChildDaemon
from tierd.cli.measure.harness import (
    MIB,
    Row,
    Setup,
    Trial,
    check,
    interleaved,
    new_keys,
    sooner,
    speed,
    timed,
)
from tierd_client import Client
from tierd_client._transport.cuda import Mode
from tierd_client.torch import PagedCache

_LAYERS = 32
_PINNED = "one pinned copy"


def pinned_copy(size: int) -> tuple[Trial, Trial]:
    """Returns two trials: one cudaMemcpyAsync to the GPU, and one from it."""
    gpu = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True).copy_(gpu)
    return lambda: timed(lambda: gpu.copy_(host)), lambda: timed(lambda: host.copy_(gpu))


def wait_until_locked(client: Client) -> None:
    deadline = time.monotonic() + 300
    while (status := client.status()).page_locked_bytes < status.tiers[1].capacity_bytes:
        check(time.monotonic() < deadline, "the daemon page-locks its RAM")
        time.sleep(0.05)


class _Pool:
    """A paged KV cache of twice `size` bytes. One half is stored, and loaded into the other."""

    def __init__(self, client: Client, size: int, block_bytes: int, mode: Mode) -> None:
        count = size // block_bytes
        shape = (2 * count, block_bytes // _LAYERS)
        self._layers = [
            torch.randint(256, shape, dtype=torch.uint8, device="cuda") for _ in range(_LAYERS)
        ]
        bf16 = [layer.view(torch.bfloat16) for layer in self._layers]
        self.cache = PagedCache(client.namespace("bench", block_bytes), bf16, mode=mode)
        ids = torch.randperm(2 * count)
        self._source, self._target = ids[:count], ids[count:]

    def store(self) -> float:
        self.cache.blocks.purge()
        self._keys = new_keys(len(self._source))
        return timed(lambda: self._all(self.cache.store(self._keys, self._source).result()))

    def load(self) -> float:
        return timed(lambda: self._all(self.cache.load(self._keys, self._target).result()))

    def checked_load(self) -> float:
        source, target = self._source.cuda(), self._target.cuda()
        for layer in self._layers:
            layer[target] = 0
        torch.cuda.synchronize()
        seconds = self.load()
        check(all(torch.equal(layer[target], layer[source]) for layer in self._layers), "load")
        return seconds

    def _all(self, count: int) -> None:
        check(count == len(self._keys), "every block moves")


def paged(setup: Setup) -> Iterator[Row]:
    up, down = pinned_copy(setup.size)
    cases: list[tuple[str, int, Mode, float | None]] = [
        ("2 MiB", 2 * MIB, "ipc", 0.85),
        ("64 KiB", 64 << 10, "ipc", 0.6),
        ("2 MiB, mode host", 2 * MIB, "host", None),
    ]
    with ChildDaemon(setup.size * 9 // 8) as daemon, daemon.client() as client:
        for name, block_bytes, mode, target in cases:
            pool = _Pool(client, setup.size, block_bytes, mode)
            wait_until_locked(client)
            store, to_host, load, to_gpu = interleaved(pool.store, down, pool.checked_load, up)
            yield speed(f"paged store, {name}", store, _PINNED, to_host, setup.size, target)
            yield speed(f"paged load, {name}", load, _PINNED, to_gpu, setup.size, target)
            pool.cache.blocks.purge()
            pool.cache.close()


def beside_matmul(setup: Setup) -> Iterator[Row]:
    a, b, out = (torch.randn((8192, 8192), dtype=torch.bfloat16, device="cuda") for _ in range(3))

    def multiply() -> None:
        for _ in range(400):
            torch.mm(a, b, out=out)
        torch.cuda.current_stream().synchronize()

    with ChildDaemon(setup.size * 9 // 8) as daemon, daemon.client() as client:
        pool = _Pool(client, setup.size, 2 * MIB, "ipc")
        wait_until_locked(client)
        for name, transfer in (("stores", pool.store), ("loads", pool.load)):
            busy = _Beside(multiply, transfer)
            seconds, base, alone = interleaved(busy, lambda: timed(multiply), transfer, rounds=5)
            yield sooner(f"400 matmuls, during {name}", seconds, "alone", base, 0.95)
            during = statistics.median(busy.transfers)
            yield speed(f"{name}, during matmuls", during, "alone", alone, setup.size, None)


class _Beside:
    """A trial of `work` while `transfer` repeats on another thread."""

    def __init__(self, work: Callable[[], None], transfer: Trial) -> None:
        self.transfers: list[float] = []
        self._work, self._transfer = work, transfer

    def __call__(self) -> float:
        done = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            repeating = thread.submit(self._repeat, done)
            try:
                seconds = timed(self._work)
            finally:
                done.set()
            repeating.result()
        return seconds

    def _repeat(self, done: threading.Event) -> None:
        # A transfer is ordered after its caller's stream, so on the default one it would wait
        # for all the queued work instead of running beside it.
        with torch.cuda.stream(torch.cuda.Stream()):
            while not done.is_set():
                self.transfers.append(self._transfer())
