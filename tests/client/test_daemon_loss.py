"""The client, when the daemon dies, freezes or comes late."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.daemon import eventually, python
from tests.support.data import KI, MI, chain, content, get, put
from tierd_client import TierdError, Timeout, Unavailable, WindowRevoked


def answers(client):
    try:
        return client.status()
    except Unavailable:
        return None


def test_idle_client_attaches_within_two_seconds_of_each_start(start_daemon):
    daemon = start_daemon(started=False)
    client = daemon.client()
    blocks, keys, window = client.namespace("m", KI), chain("a", 2), client.window(2 * KI)
    window.buffer[:] = content(blocks, keys)
    for _ in range(2):
        with pytest.raises(Unavailable):
            blocks.put(keys, window.buffer)
        daemon.start()
        eventually(lambda: daemon.metric("clients") == 1, 2)
        assert blocks.put(keys, window.buffer) == get(blocks, keys) == 2
        daemon.kill()


def test_kill_during_a_load_raises_and_hits_return_in_the_same_window(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="64Mi")
    client = daemon.client()
    blocks, keys, window = client.namespace("m", MI), chain("a", 4), client.window(4 * MI)
    put(blocks, keys)
    assert blocks.demote(keys) == 4
    with daemon.fault("hung_copy"), ThreadPoolExecutor() as threads:
        load = threads.submit(blocks.get, keys, window.buffer)
        daemon.wait_until_hanging()
        daemon.kill()
        assert isinstance(load.exception(), Unavailable)
    old = client._connection.current
    daemon.start()
    assert blocks.get(keys, window.buffer) == 4
    assert window.buffer == content(blocks, keys)
    with pytest.raises(Unavailable):  # as a thread would that began its call before the crash
        window.attach(old)
    assert blocks.get(keys, window.buffer) == 4


def test_frozen_daemon_costs_one_timeout_and_later_calls_do_not_wait(start_daemon):
    daemon = start_daemon()
    client = daemon.client(timeout=1)
    blocks, keys = client.namespace("m", MI), chain("a", 20)
    put(blocks, keys)
    with daemon.frozen():
        with pytest.raises(Timeout):
            get(blocks, keys)
        for call in (blocks.lookup, blocks.promote, lambda keys: put(blocks, keys)):
            with pytest.raises(Unavailable, match="since a timeout"):
                call(keys)
    eventually(lambda: answers(client), 2)
    assert get(blocks, keys) == 20


def test_no_late_write_reaches_memory_after_a_get_timed_out(start_faulty_daemon):
    daemon = start_faulty_daemon()
    client = daemon.client(timeout=1)
    blocks, keys, out = client.namespace("m", MI), chain("a", 4), bytearray(4 * MI)
    put(blocks, keys)
    with daemon.fault("hung_copy"), pytest.raises(Timeout):
        blocks.get(keys, out)
    eventually(lambda: answers(client))
    put(blocks, others := chain("b", 4))
    assert get(blocks, others) == get(blocks, keys) == 4
    assert not any(out)
    eventually(lambda: daemon.metric("windows") == 1)


def test_window_refilled_after_a_put_timed_out_stores_no_wrong_bytes(start_faulty_daemon):
    daemon = start_faulty_daemon()
    client = daemon.client(timeout=1)
    blocks = client.namespace("m", MI)
    for name, stall in (("a", daemon.frozen()), ("b", daemon.fault("hung_copy"))):
        keys, window = chain(name, 4), client.window(4 * MI)
        window.buffer[:] = content(blocks, keys)
        with stall:
            with pytest.raises(Timeout):
                blocks.put(keys, window.buffer)
            window.buffer[:] = bytes(4 * MI)
        eventually(lambda: answers(client) and not daemon.metric("queue_depth"))
        assert get(blocks, keys) == 0
        with pytest.raises(WindowRevoked):
            blocks.put(keys, window.buffer)
    assert client.status().index_blocks == 0


def test_windows_of_timed_out_calls_are_capped_until_the_daemon_lets_go(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="64Mi")
    client = daemon.client(timeout=1)
    blocks, keys = client.namespace("m", 9 * MI), chain("a", 2)
    put(blocks, keys)
    with daemon.fault("hung_copy"):
        with pytest.raises(Timeout):
            get(blocks, keys)
        eventually(lambda: answers(client))
        with pytest.raises(Unavailable, match="yet to let go"):
            get(blocks, keys)

    def loads():
        try:
            return get(blocks, keys)
        except TierdError:
            return 0

    eventually(loads)


@pytest.mark.parametrize("freeze", [False, True])
def test_script_exits_without_closing_its_client(start_daemon, freeze):
    daemon = start_daemon()
    script = """
        import contextlib, sys
        from tierd_client import Client, TierdError, block_keys
        client = Client(sys.argv[1], timeout=1)
        blocks, window = client.namespace("m", 1 << 20), client.window(1 << 20)
        print(blocks.put(block_keys(range(20), 1), bytes(20 << 20)), flush=True)
        input()
        with contextlib.suppress(TierdError):
            blocks.put(block_keys(range(40), 1), bytes(40 << 20))
    """
    with python(script, daemon.address) as engine:
        assert engine.stdout.readline() == "20\n"
        if freeze:
            with daemon.frozen():
                engine.communicate("\n", timeout=10)
        else:
            engine.communicate("\n", timeout=10)
    assert engine.returncode == 0


def test_forked_child_neither_keeps_its_parent_attached_nor_shares_its_windows(start_daemon):
    daemon = start_daemon()
    script = """
        import os, sys
        from tests.support.data import chain, get, put
        from tierd_client import Client
        blocks = Client(sys.argv[1]).namespace("m", 4096)
        put(blocks, chain("parent", 3))
        if not os.fork():
            put(blocks, chain("child", 2))
            print(get(blocks, chain("parent", 3)), flush=True)
            os._exit(0)
        os.wait()
        print(get(blocks, chain("child", 2)), flush=True)
        if not os.fork():
            sys.stdin.read()
        os._exit(0)
    """
    with python(script, daemon.address) as engine:
        assert [engine.stdout.readline() for _ in range(2)] == ["3\n", "2\n"]
        engine.wait()
        eventually(lambda: daemon.metric("clients") == 0, 2)


def test_transfers_that_outnumber_the_slots_all_finish(client):
    blocks, keys = client.namespace("m", MI), chain("a", 24)
    put(blocks, keys)
    with ExitStack() as borrowed, ThreadPoolExecutor(4) as threads:
        for _ in range(30):  # of 32
            borrowed.enter_context(blocks._staging.pipeline(MI).slots.borrow())
        assert list(threads.map(get, [blocks] * 4, [keys] * 4)) == [24] * 4


def test_client_that_is_closed_while_the_interpreter_exits_does_not_hang(roomy_daemon):
    script = """
        import sys
        from tierd_client import Client

        class Engine:
            def __init__(self):
                self.client = Client(sys.argv[1])
                self.window = self.client.window(4096)

            def __del__(self):
                self.client.close()

        engine = Engine()
    """
    with python(script, roomy_daemon.address) as engine:
        try:
            assert engine.wait(30) == 0
        finally:
            engine.kill()
