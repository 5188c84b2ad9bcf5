"""Runs every client call in a process that is short of something, under the kernel's own limits.

A call must give the right result or a TierdError, and all must work once the shortage ends. Each
case is a fork of one process that has its imports done and has never started gRPC's core.
"""

import faulthandler
import json
import logging
import os
import resource
import signal
import sys
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import numpy.random  # noqa: F401  After `leave_root`, Python's own files may be out of reach.

from tests.support.daemon import eventually, free_port, python
from tests.support.data import KI, MI, chain, content
from tierd_client import Client, TierdError
from tierd_client._transport.pipeline import host_pipeline
from tierd_client.adapter.gpu_reports import GpuReporter
from tierd_client.adapter.groups import shard_name
from tierd_client.adapter.metrics import HealthMonitor
from tierd_client.router import stored_models

TRANSPORTS = ("socket", "grpc", "tcp")
MOMENTS = ("new", "unused", "used", "reconnect", "after_fork", "at_fork")
_BLOCK_BYTES = 2 * MI + KI  # Two of them take two slots.


@contextmanager
def limited(kind, soft, pid=0):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


@contextmanager
def descriptors(left):
    with limited(resource.RLIMIT_NOFILE, 128):
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.eventfd(0))
        for _ in range(left):
            os.close(taken.pop())
        yield
        for fd in taken:
            os.close(fd)


def threads(left):
    """The limit counts all of a user's threads, so unless the user is ours alone, none are left."""
    return limited(resource.RLIMIT_NPROC, len(os.listdir("/proc/self/task")) + left)


def address_space(left_mib, pid=0):
    pages = int(Path(f"/proc/{pid or 'self'}/statm").read_text().split()[0])
    return limited(resource.RLIMIT_AS, pages * resource.getpagesize() + int(left_mib * MI), pid)


def no_new_threads():
    """A stand-in for the limit on threads, for tests that must stay root, which it spares."""
    refusal = RuntimeError("can't start new thread")
    return mock.patch.object(threading.Thread, "start", side_effect=refusal)


def leave_root():
    """The limit on threads does not bind root, so this process becomes a user of its own."""
    if os.getuid() == 0:
        os.setuid(1_000_000 + os.getpid())


def works(call):
    try:
        call()
    except TierdError:
        return False
    return True


class Engine:
    """Each of its calls checks its own result. It allocates its buffers beforehand."""

    CALLS = (
        *("put", "get", "lookup", "promote", "window", "status", "watch", "purge"),
        *("report", "route", "link", "load"),
    )

    def __init__(self, address, transport):
        self._options = {"address": address, "transport": transport, "pod": f"pod-{os.getpid()}"}
        self._keys = chain("a", 2)
        self._reporter = self._pipeline = self._monitor = None
        self.connect()
        self._data = bytearray(content(self._blocks, self._keys))
        self._out, self._zeros = bytearray(len(self._data)), memoryview(bytes(len(self._data)))

    def connect(self):
        self.client = Client(**self._options, timeout=10)
        name = shard_name("vllm/m", "full", 0, 0, 1)
        self._blocks = self.client.namespace(name, _BLOCK_BYTES, model="m")
        self._reporter = self._pipeline = self._monitor = None

    def put(self):
        assert self._blocks.put(self._keys, self._data) == 2

    def get(self):
        memoryview(self._out)[:] = self._zeros
        assert self._blocks.get(self._keys, self._out) == 2
        right_bytes = self._out == self._data
        assert right_bytes

    def lookup(self):
        assert self._blocks.lookup(self._keys).prefix == 2

    def promote(self):
        assert self._blocks.promote(self._keys) == 2

    def window(self):
        with self.client.window(_BLOCK_BYTES) as window:
            assert self._blocks.get(self._keys[:1], window.buffer) == 1
            assert self._data.startswith(window.buffer)

    def status(self):
        assert self.client.status().namespaces

    def watch(self):
        next(self.client.watch())

    def purge(self):
        assert self.client.namespace("empty", KI).purge() == 0

    def report(self):
        self._reporter = self._reporter or GpuReporter(self._blocks)
        self._reporter.holds(self._keys)

    def is_reported(self):
        return any(each.pod == self.client.pod and each.tier == "gpu" for each in self._holders())

    def route(self):
        assert [model.name for model in stored_models(self.client)] == ["m"]
        assert self._holders()

    def link(self):
        self._monitor = self._monitor or HealthMonitor(self.client, "m", [""])
        assert self._monitor.gauges()["key_scheme_mismatch"] == 0

    def load(self):
        """The adapters' way, on a thread of the pipeline's."""

        def check(window, start, stop):
            staged = window.buffer[: (stop - start) * _BLOCK_BYTES]
            assert self._data.startswith(staged, start * _BLOCK_BYTES)

        self._pipeline = self._pipeline or host_pipeline(self._blocks.connection, _BLOCK_BYTES)
        assert self._pipeline.load(self._blocks.batch(self._keys, None, None), check).result() == 2

    def _holders(self):
        return self._blocks.locate(self._keys)


def _failures(engine, first):
    """Makes every call, from the `first` on, and returns the errors."""
    errors, at = [], Engine.CALLS.index(first)
    for name in Engine.CALLS[at:] + Engine.CALLS[:at]:
        try:
            getattr(engine, name)()
        except TierdError as error:
            errors.append(error.reason)
    return errors


def _case(addresses, shortage, left, transport, moment, first):
    if shortage == "threads":
        leave_root()
    engine = Engine(addresses[transport == "tcp"], "grpc" if transport == "grpc" else "auto")
    if moment not in ("new", "unused"):
        engine.put()
    if moment == "at_fork":
        with globals()[shortage](left), suppress(BlockingIOError):  # A fork counts as a thread.
            _in_child(lambda: _failures(engine, first))
    if moment == "after_fork":
        _in_child(lambda: _endure(engine, shortage, left, transport, moment, first))
    else:
        _endure(engine, shortage, left, transport, moment, first)


def _endure(engine, shortage, left, transport, moment, first):
    with ExitStack() as short:
        short.enter_context(globals()[shortage](left))
        if moment == "new":
            engine.connect()
        if moment == "reconnect":  # This is what the client does when the daemon hangs up.
            engine.client._connection.current.close()
        reasons = _failures(engine, first)
    assert set(reasons) <= {"resources", "unavailable"}, reasons
    if (left, moment) == (0, "new") and shortage != "address_space":
        assert "resources" in reasons  # or the limit was not real
    eventually(lambda: not _failures(engine, "put"), 5)
    if transport != "tcp":
        eventually(engine.is_reported, 5)
    with globals()[shortage](left):
        engine.client.close()


def _in_child(work):
    if not (pid := os.fork()):
        try:
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(20)  # A hang prints the stacks, and ends the process.
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == 0, f"the process ended with {code}"


def main():
    logging.disable(logging.WARNING)
    addresses, cases = json.load(sys.stdin)
    for case in cases:
        try:
            _in_child(partial(_case, addresses, *case))
        except AssertionError as error:
            print(case, error, flush=True)
            print("^^^", case, file=sys.stderr, flush=True)


def start_daemon_for_cases(start_daemon):
    daemon = start_daemon(grpc=f"127.0.0.1:{free_port()}")
    daemon.folder.chmod(0o755)  # for `leave_root`
    engine = Engine(daemon.address, "auto")
    engine.put()
    engine.client.close()
    return daemon


def failed_cases(daemon, cases):
    """A case is (shortage, how much is left, transport, moment, the first call)."""
    with python("from tests.support.shortage import main; main()") as process:
        addresses = daemon.address, daemon.settings["grpc"]
        output, _ = process.communicate(json.dumps([addresses, cases]))
    assert process.returncode == 0
    return output.splitlines()
