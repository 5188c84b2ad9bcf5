"""Any bytes on the call socket of a real daemon, and any use of a ring."""

import os
import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.calls import RawCalls, packed
from tests.support.daemon import eventually
from tests.support.data import MI, chain, content, get, put
from tests.support.fuzz import fuzz, mutated
from tierd.core.errors import Refusal
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire

pytestmark = pytest.mark.abuse

SIZE, BLOCKS = 5000, 8  # of the window
KEYS = chain("a", 24)
REASONS = {kind.reason for kind in Refusal.__subclasses__()}
METHODS = [each.name for each in pb.DESCRIPTOR.services_by_name["BlockStore"].methods]


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(ram_size="1Mi", disk_size="16Mi")  # so that a chain is several pieces


def frames(raw):
    """Frames that are right, nearly right, and noise."""
    namespace = {"name": "fuzzed", "block_bytes": SIZE}
    count = st.integers(0, BLOCKS + 1) | st.just(2**32 - 1)
    offset = st.integers(0, SIZE * BLOCKS) | st.just(2**64 - 1)
    span = st.builds(dict, window_id=st.just(raw.window_id), offset=offset)
    fields = st.fixed_dictionaries(
        {"namespace": st.just(namespace), "keys": st.lists(st.sampled_from(KEYS), max_size=30)},
        optional={"span": span},
    )
    seconds = st.floats(allow_nan=True, allow_infinity=True)
    moving = st.builds(
        lambda method, ring, timeout, fields: raw.request(method, ring, timeout, **fields),
        *(st.sampled_from(["Put", "Get"]), st.sampled_from([True, True, False]), seconds, fields),
    )
    any_request = st.builds(
        dict,
        method=st.sampled_from(METHODS) | st.text(max_size=300),
        message=st.binary(max_size=20),
        ring=st.booleans(),
        timeout_seconds=seconds,
    ).map(lambda request: packed(request=request))
    slots = st.builds(lambda n, times: raw.slot(n) * times, st.integers(1, 3), st.integers(1, 70))
    valid = st.one_of(
        moving,
        any_request,
        slots,
        st.builds(raw.slot, count, offset),
        st.sampled_from([packed(end=True), packed(end=False), packed(open=raw.id), packed()]),
    )
    lengths = st.sampled_from([wire.MAX_FRAME_BYTES, wire.MAX_FRAME_BYTES + 1, 2**32 - 1])
    noise = mutated(valid) | st.binary() | lengths.map(lambda n: n.to_bytes(4, "little"))
    return st.one_of(moving, slots, valid, noise)


def test_any_frames_harm_only_their_own_connection(daemon):
    blocks = daemon.client(tenant="bystander").namespace("fuzzed", SIZE)
    put(blocks, KEYS)
    with RawCalls(daemon, SIZE * BLOCKS) as raw:

        def descriptors():
            return len(os.listdir(daemon.proc("fd")))

        before = descriptors()

        @fuzz(300)
        @given(
            st.sampled_from([True, True, True, False]),
            st.lists(st.tuples(frames(raw), st.booleans()), min_size=1, max_size=6),
        )
        def conversation(opened, steps):
            with raw.dial(opened) as connection:
                connection.settimeout(0.01)
                with suppress(ConnectionError):
                    for data, wait in steps:
                        connection.sendall(data)
                        if wait:
                            with suppress(TimeoutError):
                                connection.recv(1, socket.MSG_PEEK)
                    connection.shutdown(socket.SHUT_WR)
                connection.settimeout(20)
                while answer := connection.next():  # until the daemon hangs up too
                    assert answer.WhichOneof("frame")
                    assert not answer.HasField("refusal") or answer.refusal.reason in REASONS

        conversation()
        eventually(lambda: descriptors() <= before and not daemon.metric("queue_depth"))
    assert get(blocks, KEYS) == len(KEYS)
    put(whole := daemon.client().namespace("all of RAM", MI), KEYS[:1])
    assert get(whole, KEYS[:1]) == 1


def test_slots_of_any_size_and_place_move_the_right_bytes(daemon):
    client = daemon.client()
    blocks = client.namespace("m", SIZE)
    slot = st.integers(1, BLOCKS).flatmap(
        lambda count: st.tuples(st.just(count), st.integers(0, (BLOCKS - count) * SIZE))
    )
    with RawCalls(daemon, SIZE * BLOCKS) as raw:
        connection = raw.dial()

        def move(method, keys, slots):
            """Returns the count, after checking each block that a get reported."""
            connection.sendall(raw.request(method, True, namespace=blocks.namespace, keys=keys))
            done = 0
            for count, offset in slots:
                part = keys[done : done + count]
                data, place = content(blocks, part), slice(offset, offset + len(part) * SIZE)
                raw.memory[place] = data if method == "Put" else bytes(len(data))
                connection.sendall(raw.slot(len(part), offset))
                answer = connection.next()
                if over := not answer.HasField("moved"):
                    reached = answer.paused or pb.GetResponse.FromString(answer.response).count
                else:
                    reached = answer.moved
                    assert reached == done + len(part)
                assert (
                    raw.memory[place][: (reached - done) * SIZE] == data[: (reached - done) * SIZE]
                )
                if over:
                    return reached
                if (done := reached) == len(keys):
                    break
            else:
                connection.sendall(packed(end=True))
            answer = connection.next()
            assert done == (answer.paused or pb.GetResponse.FromString(answer.response).count)
            return done

        @fuzz(100)
        @given(
            st.lists(st.sampled_from(KEYS), min_size=1, max_size=60),
            st.lists(st.sampled_from(KEYS), min_size=1, max_size=60),
            st.lists(slot, min_size=1, max_size=20),
        )
        def round_trip(stored, wanted, slots):
            blocks.purge()
            kept = set(stored[: move("Put", stored, slots)])
            assert blocks.lookup(KEYS).tiers == ["ram" if key in kept else None for key in KEYS]
            blocks.demote(KEYS[::2])
            hits = [key in kept for key in [*wanted, None]].index(False)
            assert move("Get", wanted, slots) == min(hits, sum(count for count, _ in slots))

        round_trip()
