"""What is dropped without `close` is freed, in the client and in the daemon."""

import gc
import os
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.daemon import eventually, python
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.shortage import works
from tierd.index.events import MAX_WATCHERS
from tierd_client import Client, Timeout, Window, WindowRevoked
from tierd_client.adapter.gpu_reports import GpuReporter
from tierd_client.adapter.metrics import HealthMonitor


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    return start_shared_daemon()


def memfds(pid="self"):
    """The windows that a process has mapped or open, by inode."""
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = {int(line.split()[4]) for line in maps if "tierd-window" in line}
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "tierd-window" in os.readlink(fd):
                found.add(fd.stat().st_ino)
    return found


def test_dropped_windows_are_freed_on_both_sides_without_a_collection(daemon):
    before = memfds()
    with daemon.client() as client:
        gc.disable()
        try:
            for _ in range(300):  # more than a client may have
                client.window(64 * KI)
            Window(KI)
            eventually(lambda: memfds() <= before and not memfds(daemon.process.pid))
        finally:
            gc.enable()


@pytest.mark.parametrize("view_of", [lambda it: it, lambda it: it[:], np.frombuffer])
def test_window_lasts_as_long_as_any_view_of_it(daemon, view_of):
    with daemon.client() as client:
        blocks, keys = client.namespace("m", KI), chain("a", 2)
        put(blocks, keys)
        before = memfds()
        view = view_of(client.window(2 * KI).buffer)
        (kept,) = memfds() - before
        client.window(KI)  # Once this later one is freed, the first has had its turn.
        eventually(lambda: memfds() - before == {kept})
        assert kept in memfds(daemon.process.pid)
        assert blocks.get(keys, view) == 2
        assert bytes(view) == content(blocks, keys)
        del view
        eventually(lambda: kept not in memfds() | memfds(daemon.process.pid))


def test_view_of_a_dropped_window_is_still_revoked_by_a_timeout(daemon):
    with daemon.client(timeout=0.5) as client:
        blocks, view = client.namespace("m", KI), client.window(KI).buffer
        with daemon.frozen(), pytest.raises(Timeout):
            blocks.get(chain("a", 1), view)
        eventually(lambda: client.connected)
        with pytest.raises(WindowRevoked):
            blocks.put(chain("a", 1), view)


def test_dropping_waits_neither_for_a_lock_nor_for_a_frozen_daemon(daemon):
    before, client = memfds(), Client(daemon.address)
    blocks = client.namespace("m", KI)
    put(blocks, chain("a", 1))
    garbage = [client, client.window(KI), reporter := GpuReporter(blocks), watch := client.watch()]
    next(watch)
    garbage.append(garbage)
    connection = blocks.connection
    locks = connection._lock, connection.current.attach_socket._lock, reporter._state
    with daemon.frozen(), locks[0], locks[1], locks[2]:
        del client, blocks, reporter, watch, garbage
        gc.collect()
    eventually(lambda: memfds() <= before and daemon.metric("clients") == 0)


def test_dropped_client_leaves_no_window_thread_or_attachment(daemon):
    before, threads = memfds(), set(threading.enumerate())
    client = Client(daemon.address)
    blocks, monitor = client.namespace("large", MI), HealthMonitor(client, "m", [])
    put(blocks, keys := chain("a", 12))
    del client, monitor
    assert get(blocks, keys) == 12
    del blocks
    eventually(lambda: memfds() <= before and daemon.metric("clients") == 0)
    eventually(
        lambda: {each.name for each in {*threading.enumerate()} - threads} <= {"tierd-cleanup"}
    )


def test_dropped_reporter_takes_back_its_entries(daemon):
    with daemon.client() as client:
        blocks, keys = client.namespace("reported", KI), chain("a", 3)
        (reporter := GpuReporter(blocks)).holds(keys)
        eventually(lambda: blocks.locate(keys))
        del reporter
        eventually(lambda: not blocks.locate(keys))


def test_dropped_watches_end_in_the_daemon(daemon):
    with daemon.client() as client:
        for _ in range(MAX_WATCHERS + 10):
            eventually(lambda: works(lambda: next(client.watch())))


def test_forked_child_does_not_free_its_parents_window(daemon):
    script = """
        import os, sys
        from tests.support.daemon import eventually
        from tests.support.data import chain
        from tierd_client import Client
        client = Client(sys.argv[1], tenant="forks")
        blocks, window = client.namespace("m", 64), client.window(64)
        if not os.fork():
            del window
            client.window(64)
            eventually(lambda: "tierd-window" not in open("/proc/self/maps").read())
            os._exit(0)
        assert os.wait()[1] == 0
        windows = max(each.windows for each in client.status().clients)
        print(blocks.put(chain("a", 1), window.buffer), windows)
    """
    with python(script, daemon.address) as engine:
        assert engine.stdout.read() == "1 1\n"
