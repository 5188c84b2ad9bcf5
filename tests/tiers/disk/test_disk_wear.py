from tests.support.data import KI, MI, chain, get, put
from tierd.tiers.disk.wear import WriteThrottle

SIZE = 128 * KI


def test_write_budget_keeps_blocks_off_the_disk_but_not_from_demote(start_daemon):
    daemon = start_daemon(disk_size="64Mi", disk_write_budget="48Mi")  # 2 MiB can be saved up
    blocks, keys = daemon.client().namespace("m", SIZE), chain("a", 64)
    put(blocks, keys)
    daemon.wait_until_written()
    assert daemon.metric("transfer_bytes_sum", op="write", tier="disk") == 2 * MI
    assert daemon.metric("disk_skipped_blocks_total", reason="budget") == 48
    assert get(blocks, keys) == 64
    assert blocks.demote(keys[-4:]) == 4
    daemon.crash_and_restart()
    assert blocks.lookup(keys).tiers == ["disk"] * 16 + [None] * 44 + ["disk"] * 4


def test_disk_that_is_behind_skips_blocks_instead_of_holding_puts_back(start_faulty_daemon):
    settings = {"disk_size": "64Mi", "disk_when_behind": "skip", "disk_timeout": "60s"}
    daemon = start_faulty_daemon(ram_size="8Mi", **settings)
    blocks = daemon.client(timeout=5).namespace("m", SIZE)
    with daemon.fault("hung"):
        for turn in range(40):
            put(blocks, chain(turn, 8))
        assert 2 * MI <= daemon.metric("unwritten_bytes", tier="disk") <= 4 * MI
        assert daemon.metric("disk_skipped_blocks_total", reason="behind") >= 40 * 8 - 32
    daemon.wait_until_written()
    assert get(blocks, chain(0, 8)) == 8


def test_blocks_least_likely_to_return_are_skipped_first():
    wear, chances = WriteThrottle(None), [0.1, 0.5, 0.9] * 20

    def admitted(room):
        return {chance for chance in chances if wear.admit(chance, 1, 1, room, limit=100)}

    assert admitted(60) == {0.1, 0.5, 0.9}
    assert admitted(25) == {0.5, 0.9}
    assert admitted(5) == {0.9}
    assert admitted(0) == set()
