"""The daemon, when clients die or give up."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually, python
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.raw import Raw
from tierd_client import Refused


def test_killed_clients_leave_nothing_and_an_idle_one_still_works(start_daemon):
    daemon = start_daemon()
    idle = daemon.client().namespace("m", KI)
    put(idle, keys := chain("a", 3))

    def resources():
        descriptors = len(list(daemon.proc("fd").iterdir()))
        return descriptors, daemon.proc("maps").read_text().count("memfd:")

    descriptors, mappings = resources()
    script = """
        import sys
        from tests.support.data import chain
        from tierd_client import Client
        clients = [Client(sys.argv[1]) for _ in range(50)]
        windows = [client.window(1 << 16) for client in clients]
        for client in clients:
            client.namespace("m", 1024).report("holds", chain("a", 3))
            client.namespace("m", 1024).promote(chain("a", 3))
        print(flush=True)
        input()
    """
    with python(script, daemon.address) as engines:
        engines.stdout.readline()
        assert resources()[1] == mappings + 50
        engines.kill()
    eventually(lambda: resources()[0] <= descriptors and resources()[1] == mappings, 2)
    eventually(
        lambda: daemon.metric("used_bytes", tier="gpu") == daemon.metric("held_bytes") == 0, 2
    )
    assert daemon.metric("clients") == 1
    assert get(idle, keys) == 3


def test_put_of_a_killed_client_leaves_each_block_whole_or_absent(start_faulty_daemon):
    daemon = start_faulty_daemon()
    script = """
        import sys
        from tests.support.data import chain, put
        from tierd_client import Client
        blocks = Client(sys.argv[1]).namespace("m", 1 << 20)
        put(blocks, chain("a", 4))
        print(flush=True)
        input()
        put(blocks, chain("a", 24))
    """
    with python(script, daemon.address) as engine:
        engine.stdout.readline()
        with daemon.fault("hung_copy"):
            print(file=engine.stdin, flush=True)
            daemon.wait_until_hanging()
            engine.kill()
            eventually(lambda: daemon.metric("clients") == 0)
    eventually(lambda: daemon.metric("queue_depth") == 0)
    blocks, keys = daemon.client().namespace("m", MI), chain("a", 24)
    assert [get(blocks, [key]) for key in keys] == [1] * 4 + [0] * 20
    put(blocks, keys := chain("b", 32))
    assert get(blocks, keys) == 32  # all of RAM, so no reservation is left


def test_cancel_evict_and_purge_during_a_copy_do_not_free_its_memory(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="4Mi")
    client = daemon.client()
    blocks, keys = client.namespace("m", MI), chain("a", 4)
    put(blocks, keys)
    other, other_keys = client.namespace("other", MI), chain("b", 4)
    with Raw(daemon) as raw, ThreadPoolExecutor() as threads:
        fields, memory = raw.window(4 * MI)
        with daemon.fault("hung_copy"):
            load = raw.send("Get", namespace=blocks.namespace, keys=keys, **fields)
            daemon.wait_until_hanging()
            load.cancel()
            hasty = daemon.client(timeout=1)
            assert hasty.namespace("m", MI).purge() == 4
            with pytest.raises(Refused, match="in use"):
                put(hasty.namespace("other", MI), other_keys)
            waiting = threads.submit(put, other, other_keys)
        waiting.result()
        assert memory[:] == content(blocks, keys)
    assert get(blocks, keys) == 0
    assert get(other, other_keys) == 4
