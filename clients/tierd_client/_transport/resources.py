"""Checks for descriptors, threads and address space, so that a shortage is a clean error.

The client raises OutOfResources, and tries again at the next call. Some code cannot fail that
cleanly: gRPC's core aborts, protobuf crashes, and a Python thread that gets a stack and nothing
more hangs. Before such a step a `need_` function takes what the step needs and gives it back, to
see that it is there.
"""

import errno
import mmap
import os
import resource
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import ParamSpec, TypeVar

from tierd_client.errors import OutOfResources

P = ParamSpec("P")
T = TypeVar("T")

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_SPARE_BYTES = 4 << 20  # This leaves room for the small allocations that follow a check.
_COPIES = 5  # A message is copied this often between the caller's buffer and the socket.
_STACK_BYTES = max(8 << 20, resource.getrlimit(resource.RLIMIT_STACK)[0])


def reports_no_memory(function: Callable[P, T]) -> Callable[P, T]:
    """Turns a MemoryError into OutOfResources."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except MemoryError:
            raise no_memory() from None

    return call


def need_memory(size: int) -> None:
    limits = resource.getrlimit(resource.RLIMIT_AS)[0], resource.getrlimit(resource.RLIMIT_DATA)[0]
    if limits != (resource.RLIM_INFINITY, resource.RLIM_INFINITY):
        size += _SPARE_BYTES
        try:
            mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
        except OSError as error:
            if error.errno not in SHORTAGES:  # A signal handler has raised it.
                raise
            raise OutOfResources(
                f"this process has less than {size >> 20} MiB of address space left (ulimit -v)"
            ) from None


def need_message(size: int) -> None:
    """Checks the address space for building, sending or receiving a message."""
    need_memory(_COPIES * size)


def need_stack() -> None:
    """Checks the address space for one more thread."""
    need_memory(_STACK_BYTES)


def need_descriptors(count: int) -> None:
    with ExitStack() as taken:
        try:
            for _ in range(count):
                taken.callback(os.close, os.eventfd(0))
        except OSError as error:
            raise OutOfResources(
                f"this process has fewer than {count} descriptors left (ulimit -n): {error}"
            ) from None


def need_threads(count: int) -> None:
    done, threads = threading.Event(), []
    try:
        for _ in range(count):
            threads.append(start_thread("tierd-check", done.wait))
    finally:
        done.set()
        for thread in threads:
            thread.join()


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread. Call it, `need_threads` and `need_descriptors` only if shielded."""
    if sys.is_finalizing():  # `Thread.start` would never return.
        raise OutOfResources("no thread can start while the interpreter exits")
    need_stack()
    thread = threading.Thread(target=work, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise no_thread(error) from None
    return thread


def no_memory() -> OutOfResources:
    return OutOfResources("this process is out of memory or address space")


def no_thread(error: RuntimeError) -> OutOfResources:
    return OutOfResources(f"this process has no threads left (ulimit -u, or pids.max): {error}")
