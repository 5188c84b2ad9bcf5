"""The `tierd` command, with a timer on its event loop that reports through a shared file.

The lag metric ticks every 20 ms, which is too coarse to find the worst case.
"""

import asyncio
import gc
import os
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

from tierd.cli.main import main

# The longest time between two ticks; the most anonymous memory; a request to collect garbage.
WORST, PEAK, COLLECT = range(3)
_TICK_SECONDS = 0.002


def open_gauges(path: Path, mode: str = "w+") -> np.memmap:
    return np.memmap(path, np.float64, mode, shape=3)


def watch(loop: asyncio.AbstractEventLoop, gauges: np.memmap) -> asyncio.AbstractEventLoop:
    statm = os.open("/proc/self/statm", os.O_RDONLY)

    def tick(last: float) -> None:
        now = time.monotonic()
        _, resident, shared, *_ = map(int, os.pread(statm, 256, 0).split())
        gauges[WORST] = max(gauges[WORST], now - last)
        gauges[PEAK] = max(gauges[PEAK], (resident - shared) * os.sysconf("SC_PAGESIZE"))
        if gauges[COLLECT]:
            gc.collect()
            gauges[COLLECT] = 0
        loop.call_later(_TICK_SECONDS, tick, now)

    loop.call_soon(lambda: tick(time.monotonic()))
    return loop


if __name__ == "__main__":
    shared, new_loop = open_gauges(Path(sys.argv.pop(1)), "r+"), uvloop.new_event_loop
    uvloop.new_event_loop = lambda: watch(new_loop(), shared)
    sys.exit(main())
