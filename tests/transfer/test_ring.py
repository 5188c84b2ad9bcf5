"""One call moves a chain through a few slots, and a client that misbehaves harms only itself."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.support.calls import RawCalls, packed
from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, content, get, put
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire
from tierd_client import Refused, TierdError, Window
from tierd_client._transport.calls import RingCall
from tierd_client._transport.pipeline import Pipeline


def calls(daemon, op):
    return daemon.metric("call_seconds_count", op=op)


def running(daemon):
    return daemon.metric("queue_depth", queue="calls")


class Staged:
    """Transfers through small slots. `before` runs ahead of each gather and scatter."""

    def __init__(self, blocks, slot_blocks=3, before=lambda start: None):
        size = slot_blocks * blocks.block_bytes
        self.blocks, self.before = blocks, before
        self.pipeline = Pipeline(blocks.connection, partial(Window, size), size, 3)

    def store(self, keys):
        def gather(window, start, stop):
            self.before(start)
            data = content(self.blocks, keys[start:stop])
            window.buffer[: len(data)] = data

        return self.pipeline.store(self.blocks.batch(keys, None, None), gather).result()

    def load(self, keys):
        def scatter(window, start, stop):
            self.before(start)
            data = content(self.blocks, keys[start:stop])
            right_bytes = window.buffer[: len(data)] == data
            assert right_bytes

        return self.pipeline.load(self.blocks.batch(keys, None, None), scatter).result()


def test_chain_is_one_call_also_from_disk_and_when_it_is_longer_than_ram(start_daemon):
    daemon = start_daemon(ram_size="16Mi", disk_size="256Mi")
    blocks, keys = daemon.client().namespace("m", 300_001), chain("a", 200)
    put(blocks, keys)
    assert get(blocks, keys) == 200
    assert daemon.metric("served_blocks_total", tier="disk") > 100
    assert (calls(daemon, "put"), calls(daemon, "get")) == (1, 1)


def test_chain_with_more_keys_than_a_call_takes_goes_on_in_the_next(client):
    staged, keys = Staged(client.namespace("m", 8), 1000), chain("a", wire.MAX_KEYS + 3000)
    assert staged.store(keys) == staged.load(keys) == len(keys)
    assert staged.load([*keys[:-5], bytes(16), *keys[-5:]]) == len(keys) - 5


def test_put_passes_over_stored_and_repeated_blocks_in_any_slot(client):
    staged, keys = Staged(client.namespace("m", 5000)), chain("a", 20)
    put(staged.blocks, keys[2:9])
    assert staged.store([*keys, *keys[:4]]) == 24
    assert get(staged.blocks, keys) == client.status().namespaces[0].ram_bytes // 8192 == 20


def test_timeout_bounds_one_slot_and_not_the_chain(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="1Mi", disk_size="64Mi", disk_read_threads=1)
    staged, keys = Staged(daemon.client(timeout=2).namespace("m", 64 * KI), 1), chain("a", 14)
    assert staged.store(keys) == staged.blocks.demote(keys) == 14
    with daemon.fault("slow"):  # 0.2 s for each block
        start = time.monotonic()
        assert staged.load(keys) == 14
        assert time.monotonic() - start > 2


@pytest.mark.parametrize("op", ["put", "get"])
def test_client_that_stalls_loses_its_holds_and_then_goes_on(start_daemon, op):
    daemon = start_daemon(ram_size="4Mi", disk_size="64Mi", ram_copy_threads=1)
    staged, keys = Staged(daemon.client().namespace("m", 64 * KI)), chain("a", 40)
    other = daemon.client().namespace("other", 4 * MI)

    def stall_once(start):
        if start == 12:
            put(other, [keys[0]])  # It needs the only copy thread, and all of RAM.
            assert get(other, [keys[0]]) == 1

    if op == "get":
        put(staged.blocks, keys)
    staged.before = stall_once
    assert (staged.store if op == "put" else staged.load)(keys) == 40
    assert get(staged.blocks, keys) == 40


def test_transfer_goes_on_from_inside_a_slot(client, monkeypatch):
    """A daemon may pause between two pieces. This starts a ring as if it had, after one block."""
    staged, keys = Staged(client.namespace("m", 5000), 4), chain("a", 21)
    put(staged.blocks, keys[:1])
    begin = RingCall.__init__

    def after_a_pause(ring, *arguments):
        begin(ring, *arguments)
        ring._done = 1

    monkeypatch.setattr(RingCall, "__init__", after_a_pause)
    assert staged.store(keys) == get(staged.blocks, keys) == 21


def test_store_that_fails_in_the_client_keeps_the_slots_before_it(client):
    def fail(start):
        if start == 9:
            raise TierdError("cannot gather")

    staged, keys = Staged(client.namespace("m", 5000), before=fail), chain("a", 20)
    with pytest.raises(TierdError, match="cannot gather") as raised:
        staged.store(keys)
    assert raised.value.count == get(staged.blocks, keys) == 9
    assert staged.load(keys[:8]) == 8


def test_purge_in_the_middle_of_a_put_ends_it_and_keeps_nothing(client):
    staged, keys = Staged(client.namespace("m", 4 * KI)), chain("a", 40)
    staged.before = lambda start: start == 12 and staged.blocks.purge()
    with pytest.raises(TierdError, match="purged") as raised:
        staged.store(keys)
    assert raised.value.count == 0
    assert staged.blocks.lookup(keys).tiers == [None] * 40


def test_slot_that_is_revoked_or_scribbled_on_stores_nothing_more(start_daemon):
    daemon = start_daemon()
    blocks, keys = daemon.client().namespace("m", 4 * KI), chain("a", 6)
    with RawCalls(daemon, 8 * KI) as raw:
        connection = raw.dial()
        raw.memory[:] = content(blocks, keys[:2])
        connection.sendall(raw.request("Put", True, namespace=blocks.namespace, keys=keys))
        connection.sendall(raw.slot(2))
        assert connection.next().moved == 2
        raw.mapping[:] = b"\xff" + os.urandom(len(raw.mapping) - 1)
        connection.sendall(raw.slot(2))
        refusal = connection.next().refusal
        assert (refusal.reason, refusal.count) == ("revoked", 2)
    assert [get(blocks, [key]) for key in keys] == [1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("slot", "reason"),
    [
        ({"count": 0}, "invalid"),
        ({"count": 3}, "invalid"),
        ({"count": 1, "offset": 2**64 - 1}, "invalid"),
        ({"count": 1, "window_id": None}, "not_attached"),
    ],
    ids=["empty", "too long", "outside", "another client's"],
)
def test_bad_slot_is_refused_and_nothing_is_written(roomy_daemon, slot, reason):
    put(blocks := roomy_daemon.client().namespace("slots", 4 * KI), keys := chain("a", 6))
    with RawCalls(roomy_daemon, 8 * KI) as raw, RawCalls(roomy_daemon, 8 * KI) as other:
        slot = slot | {"window_id": other.window_id if "window_id" in slot else raw.window_id}
        request = raw.request("Get", True, namespace=blocks.namespace, keys=keys)
        (connection := raw.dial()).sendall(request + packed(slot=slot))
        assert connection.next().refusal.reason == reason
        assert not any(raw.memory) and not any(other.memory)


def test_client_that_hangs_up_or_never_reads_keeps_nothing(start_daemon):
    daemon = start_daemon(ram_size="16Mi", ram_copy_threads=1)
    blocks, keys = daemon.client().namespace("m", 1), chain("a", 4000)
    put(blocks, keys)
    with RawCalls(daemon, KI) as raw:
        request = raw.request("Get", True, namespace=blocks.namespace, keys=keys)
        (gone := raw.dial()).sendall(request + raw.slot(1))
        assert gone.next().moved == 1
        gone.close()
        (deaf := raw.dial()).sendall(request)
        with pytest.raises(ConnectionError):
            for _ in keys:
                deaf.sendall(raw.slot(1))
                time.sleep(0.0005)
        eventually(lambda: not running(daemon))
    put(whole := daemon.client().namespace("whole", 16 * MI), keys[:1])
    assert get(whole, keys[:1]) == 1


def test_end_pauses_a_call_and_late_slots_are_ignored(roomy_daemon):
    blocks, keys = roomy_daemon.client().namespace("end", KI), chain("a", 6)
    with RawCalls(roomy_daemon, 2 * KI) as raw:
        raw.memory[:] = content(blocks, keys[:2])
        request = raw.request("Put", True, namespace=blocks.namespace, keys=keys)
        (connection := raw.dial()).sendall(request + raw.slot(2) + packed(end=True))
        assert connection.last().paused == 2
        connection.sendall(
            raw.slot(2) + raw.request("Lookup", namespace=blocks.namespace, keys=keys)
        )
        assert pb.LookupResponse.FromString(connection.last().response).prefix == 2
    assert get(blocks, keys) == 2


def test_large_slots_are_shared_among_the_copy_threads_without_deadlock(start_daemon):
    daemon = start_daemon(ram_size="512Mi", ram_copy_threads=2)
    blocks = daemon.client().namespace("m", 17 * MI)

    def round_trip(seed):
        data, out = np.random.default_rng(seed).bytes(3 * 17 * MI), bytearray(3 * 17 * MI)
        return blocks.put(keys := chain(seed, 3), data) == blocks.get(keys, out) and out == data

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(round_trip, range(3))) == [True] * 3


def test_slow_puts_take_little_ram_ahead_of_their_bytes(start_daemon):
    daemon = start_daemon(ram_size="32Mi")
    put(bystander := daemon.client().namespace("bystander", 64 * KI), kept := chain("a", 256))
    with RawCalls(daemon, 64 * KI) as raw:
        for number in range(4):
            fields = {
                "namespace": {"name": "m", "block_bytes": 64 * KI},
                "keys": chain(number, 512),
            }
            (connection := raw.dial()).sendall(raw.request("Put", True, **fields) + raw.slot(1))
            assert connection.next().moved == 1
        assert get(bystander, kept) == 256


def test_put_behind_the_disk_goes_on_in_small_pieces_while_there_is_room(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="256Mi", disk_size="512Mi")
    blocks, keys = daemon.client(timeout=2).namespace("m", MI), chain("a", 140)
    with daemon.fault("hung"), pytest.raises(Refused, match="behind") as raised:
        put(blocks, keys)
    assert raised.value.count == 128  # Half of RAM may wait for the disk.
