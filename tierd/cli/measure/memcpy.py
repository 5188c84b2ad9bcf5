"""Times memcpy with the daemon's advantages: its copy threads, glibc settings and huge pages.

The settings apply only from a process's start, so a child runs this module to do the copies.
"""

import ctypes
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tierd.cli.main import tuned_environment
from tierd.cli.measure.harness import Trial, check, timed
from tierd.tiers.ram.tier import Arena
from tierd.transfer.windows import default_threads

NAME = f"memcpy as the daemon, {default_threads()} threads"


@contextmanager
def tuned_memcpy(size: int) -> Iterator[Trial]:
    command, pipe = [sys.executable, "-m", __name__, str(size)], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, text=True, env=tuned_environment()
    ) as child:

        def trial() -> float:
            assert child.stdin and child.stdout
            print(file=child.stdin, flush=True)
            check(seconds := child.stdout.readline(), "the memcpy process answers")
            return float(seconds)

        yield trial


def _copy_for_each_line(size: int) -> None:
    source, target, count = Arena(size), Arena(size), default_threads()
    for arena in (source, target):
        ctypes.memset(arena.address, 1, size)

    def copy(share: int) -> None:
        start = share * (size // count)
        ctypes.memmove(target.address + start, source.address + start, size // count)

    with ThreadPoolExecutor(count) as threads:
        for _ in sys.stdin:
            print(timed(lambda: list(threads.map(copy, range(count)))), flush=True)


if __name__ == "__main__":
    _copy_for_each_line(int(sys.argv[1]))
