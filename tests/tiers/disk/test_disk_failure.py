"""A disk that is full, read-only, slow or hung. The faults come from the stand-in."""

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tierd_client import Refused


def disk(client):
    return client.status().tiers[2]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("full", "No space left"), ("read_only", "Read-only"), ("write_error", "Input/output")],
)
def test_ram_carries_on_while_writes_fail_and_the_disk_catches_up(
    start_faulty_daemon, fault, cause
):
    daemon = start_faulty_daemon(ram_size="4Mi", disk_size="64Mi")
    client = daemon.client()
    blocks, old = client.namespace("m", 64 * KI), chain("old", 4)
    put(blocks, old)
    assert blocks.demote(old) == 4
    with daemon.fault(fault):
        for name in range(20):
            put(blocks, keys := chain(name, 16))
            assert get(blocks, keys) == 16
        assert cause in disk(client).error
        assert daemon.metric("tier_failed", tier="disk") == 1
        assert get(blocks, old) == 4
        with pytest.raises(Refused, match=cause):
            blocks.demote(keys)
    eventually(lambda: not disk(client).error and disk(client).blocks == 4 + 60)
    assert len(daemon.log.splitlines()) <= 4
    daemon.crash_and_restart()
    assert get(blocks, keys) == 16


def test_daemon_starts_on_a_read_only_disk_and_says_so(start_faulty_daemon):
    client = start_faulty_daemon(fault="read_only", disk_size="16Mi").client()
    put(blocks := client.namespace("m", KI), keys := chain("a", 3))
    assert get(blocks, keys) == 3
    assert "Read-only" in disk(client).error


def test_file_system_without_direct_io_or_fallocate_works(start_faulty_daemon):
    client = start_faulty_daemon(fault="plain_file_system", disk_size="16Mi").client()
    put(blocks := client.namespace("m", 5000), keys := chain("a", 3))
    assert blocks.demote(keys) == get(blocks, keys) == 3
    assert disk(client).detail.endswith("buffered")


def test_slow_disk_pushes_back_and_loses_no_accepted_block(start_faulty_daemon):
    daemon = start_faulty_daemon(fault="slow", ram_size="8Mi", disk_size="256Mi")
    client = daemon.client()
    blocks, keys = client.namespace("m", 256 * KI), chain("a", 64)
    for start in range(0, 64, 8):
        put(blocks, keys[start : start + 8], keys[start - 1] if start else None)
        assert disk(client).unwritten_bytes <= 4 * MI
    daemon.set_fault("")
    assert get(blocks, keys) == 64


@pytest.mark.abuse
def test_hung_disk_refuses_a_flood_and_spares_what_is_hot(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="8Mi", disk_size="256Mi", disk_timeout="1h")
    client = daemon.client(timeout=1.5)
    blocks, hot, cold = client.namespace("m", 256 * KI), chain("hot", 8), chain("cold", 4)
    put(blocks, hot + cold)
    assert blocks.demote(cold) == 4
    daemon.wait_until_written()
    with daemon.fault("hung"):
        with pytest.raises(Refused, match="disk is behind") as refusal:
            put(blocks, flood := chain("flood", 64))
        assert refusal.value.count == blocks.lookup(flood).prefix == 16
        assert daemon.metric("refusals_total", reason="disk_behind") == 1
        assert get(blocks, hot + cold) == 8  # an answer by the deadline, not a timeout
    assert get(blocks, cold) == 4


def test_hung_disk_is_marked_failed_probed_and_does_not_block_exit(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="8Mi", disk_size="256Mi", disk_timeout="500ms")
    client = daemon.client()
    blocks, cold = client.namespace("m", 256 * KI), chain("cold", 4)
    put(blocks, cold)
    assert blocks.demote(cold) == 4
    with daemon.fault("hung"):
        assert get(blocks, cold) == 0
        assert "has not answered" in disk(client).error
        assert blocks.lookup(cold).prefix == 0
        for name in range(8):
            put(blocks, keys := chain(name, 8))
            assert get(blocks, keys) == 8
    eventually(lambda: not disk(client).error)
    assert get(blocks, cold) == 4
    daemon.wait_until_written()
    with daemon.fault("hung"):
        put(blocks, chain("last", 1))
        daemon.wait_until_hanging()
        assert daemon.stop() == 0


def test_concurrent_loads_of_a_cold_block_cause_one_read(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="16Mi")
    blocks, keys = daemon.client().namespace("m", 64 * KI), chain("a", 1)
    put(blocks, keys)
    assert blocks.demote(keys) == 1
    with daemon.fault("hung"):
        for _ in range(5):
            assert blocks.promote(keys, wait=False) == 0
        daemon.wait_until_hanging()
    assert get(blocks, keys) == 1
    assert daemon.metric("transfer_bytes_sum", op="read", tier="disk") == 64 * KI


@pytest.mark.abuse
def test_unexpected_error_from_a_drive_fails_it_only_while_it_lasts(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="64Mi")
    blocks, keys = (client := daemon.client()).namespace("m", 64 * KI), chain("a", 4)
    for meet_it in lambda: put(blocks, keys), lambda: get(blocks, keys):
        with daemon.fault("odd_disk"):
            assert not meet_it()
            eventually(lambda: "nobody expected this" in disk(client).error)
        eventually(lambda: not disk(client).error)
        assert blocks.demote(keys) == 4
    assert get(blocks, keys) == 4 and daemon.http("/healthz")[0] == 200
