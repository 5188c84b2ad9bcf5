from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tierd_client import Refused


def test_purge_removes_blocks_in_ram_on_disk_and_in_flight_for_good(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="64Mi")
    client, keys = daemon.client(), chain("a", 12)
    doomed, spared = client.namespace("m", 64 * KI), client.namespace("other", 64 * KI)
    put(spared, keys)
    put(doomed, keys[:8])
    assert spared.demote(keys) + doomed.demote(keys[:4]) + doomed.pin(keys[4:6]) == 18
    daemon.wait_until_written()
    with ThreadPoolExecutor() as threads:
        with daemon.fault("hung"):
            put(doomed, keys[8:])
            daemon.wait_until_hanging()
            doomed.promote(keys[:4], wait=False)
            purge = threads.submit(doomed.purge)
            eventually(lambda: not any(doomed.lookup(keys).tiers))
        assert purge.result() == 12
    assert client.status().pinned_bytes == 0
    put(doomed, keys[:1])
    assert doomed.demote(keys) == 1
    daemon.crash_and_restart()
    assert doomed.lookup(keys).tiers == ["disk"] + [None] * 11
    assert get(spared, keys) == 12


def test_put_that_a_purge_overtakes_is_refused_and_keeps_nothing(start_faulty_daemon):
    daemon = start_faulty_daemon()
    client = daemon.client()
    blocks, keys = client.namespace("m", MI), chain("a", 4)
    with ThreadPoolExecutor() as threads:
        with daemon.fault("hung_copy"):
            writer = threads.submit(put, blocks, keys)
            daemon.wait_until_hanging()
            blocks.purge()
        assert (writer.exception().reason, writer.exception().count) == ("purged", 0)
    assert client.status().index_blocks == daemon.metric("used_bytes") == 0


def test_purge_fails_until_the_disk_has_recorded_it_even_for_evicted_blocks(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="16Mi", index_max_blocks=64, disk_timeout="500ms")
    client = daemon.client()
    blocks, keys = client.namespace("m", KI), chain("a", 2)
    put(blocks, keys)
    assert blocks.demote(keys) == 2
    with daemon.fault("hung"):
        put(other := client.namespace("other", KI), chain("b", 1))
        daemon.wait_until_hanging()
        put(other, chain("b", 100))
        assert blocks.lookup(keys).tiers == [None, None]  # but their rows are still on disk
        with pytest.raises(Refused, match="purge again"):
            blocks.purge()
    eventually(lambda: not daemon.metric("tier_failed"))
    blocks.purge()
    daemon.crash_and_restart()
    assert blocks.lookup(keys).tiers == [None, None]


def test_purging_a_tenant_spares_the_same_keys_of_another(client, roomy_daemon):
    keys = chain("a", 3)
    with roomy_daemon.client(tenant="neighbour") as neighbour:
        mine = [client.namespace(name, KI) for name in ("m", "n")]
        theirs = neighbour.namespace("m", KI)
        for blocks in (*mine, theirs):
            assert get(blocks, keys) == 0
            put(blocks, keys)
        assert client.purge_tenant() == 6
        assert [get(blocks, keys) for blocks in (*mine, theirs)] == [0, 0, 3]
        neighbour.purge_tenant()
