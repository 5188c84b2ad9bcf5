"""Both ends of the peer protocol, in real daemons, against a counterpart that sends anything."""

import asyncio
import hmac
import socket
import threading
from contextlib import suppress
from hashlib import sha256
from itertools import count

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.support.daemon import eventually
from tests.support.data import KI, chain, content, get, put
from tests.support.fleet import blocks_of, hold
from tierd.core.blocks import Generation, NamespaceId, Places
from tierd.index.fleet.server import IndexServer
from tierd.tiers.peer.protocol import Segments
from tierd.v1.peer_pb2 import PeerHello, PeerRequest, PeerResponse

pytestmark = pytest.mark.fleet

KEYS = chain("a", 4)
fuzz = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))


def frame(message):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return len(data).to_bytes(4, "little") + data


def receive(connection, kind):
    length = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "little")
    return kind.FromString(connection.recv(length, socket.MSG_WAITALL))


def proof(fleet, role, *nonces):
    key = sha256(fleet.secret.read_bytes().strip()).digest()
    return hmac.digest(key, b"".join((role, *nonces)), "sha256")


def dial(daemon):
    host, port = daemon.settings["cluster_listen"].split(":")
    return socket.create_connection((host, int(port)), timeout=20)


def greet(fleet, connection):
    theirs, mine = receive(connection, PeerHello).nonce, bytes(32)
    hello = PeerHello(version=1, nonce=mine, proof=proof(fleet, b"caller", theirs, mine))
    connection.sendall(frame(hello))
    assert receive(connection, PeerHello).proof == proof(fleet, b"listener", theirs, mine)
    return hello


def reply_to(connection, data):
    reply = b""
    with suppress(ConnectionError):
        connection.sendall(data)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while more := connection.recv(1 << 20):
            reply += more
    return reply


requests = st.builds(
    PeerRequest,
    tenant=st.sampled_from(["default", "", "x" * 300]),
    name=st.sampled_from(["m", "", "other"]),
    block_bytes=st.sampled_from([0, 1, 64 * KI, 2**28, 2**64 - 1]),
    generation=st.sampled_from([{}, {"tenant": 2**64 - 1}]),
    keys=st.lists(st.sampled_from(KEYS) | st.binary(max_size=70), max_size=300),
    read=st.booleans(),
)


def test_listener_survives_anything_and_gives_strangers_nothing(fleet):
    daemon = fleet.node("a")
    put(blocks := blocks_of(daemon), KEYS)
    read = PeerRequest(tenant="default", name="m", block_bytes=64 * KI, keys=KEYS, read=True)
    with dial(daemon) as connection:
        overheard = greet(fleet, connection)
        assert content(blocks, KEYS) in reply_to(connection, frame(read))
    descriptors = len(list(daemon.proc("fd").iterdir()))

    @settings(fuzz, max_examples=300)
    @given(st.booleans(), st.lists(st.binary() | (st.binary() | requests).map(frame), max_size=3))
    @example(False, [frame(overheard), frame(read)])
    def send(is_member, pieces):
        with dial(daemon) as connection:
            if is_member:
                greet(fleet, connection)
            reply = reply_to(connection, b"".join(pieces))
        assert is_member or len(reply) < 100

    send()
    assert get(blocks, KEYS) == 4
    eventually(lambda: len(list(daemon.proc("fd").iterdir())) <= descriptors)
    blocks.purge()
    assert daemon.metric("index_blocks") == 0


def test_silent_strangers_do_not_keep_a_peer_out(fleet):
    a = fleet.node("a", cluster_timeout="60s")
    put(blocks_of(a), KEYS)
    silent = [dial(a) for _ in range(300)]
    on_b = blocks_of(fleet.node("b"))
    eventually(lambda: get(on_b, KEYS) == 4)
    assert len(silent[0].recv(1000)) < 100 and silent[0].recv(1) == b""
    for each in silent:
        each.close()


class StandInPeer:
    """Says that it has every block, and passes its answer to a read through `mangle`."""

    def __init__(self, fleet, blocks):
        self.mangle = None
        self._fleet, self._blocks = fleet, blocks
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            threading.Thread(target=self._serve, args=self._listener.accept(), daemon=True).start()

    def _serve(self, connection, _):
        with connection, suppress(OSError):
            connection.sendall(frame(PeerHello(version=1, nonce=bytes(32))))
            theirs = receive(connection, PeerHello).nonce
            signed = proof(self._fleet, b"listener", bytes(32), theirs)
            connection.sendall(frame(PeerHello(proof=signed)))
            while (request := receive(connection, PeerRequest)).keys:
                response = PeerResponse(present=b"\1" * len(request.keys))
                if request.read:
                    connection.sendall(self.mangle(self._answer(response, list(request.keys))))
                    return
                connection.sendall(frame(response))

    def _answer(self, response, keys):
        response.parents[:], self._sent = [b""] * len(keys), b""
        id = NamespaceId("default", "m", size := self._blocks.block_bytes)
        places = Places(size, np.arange(len(keys)) * size)
        segments = Segments(id, Generation(0, 0), keys, [b""] * len(keys), places)
        segments.send(self, memoryview(content(self._blocks, keys)))
        return frame(response) + self._sent

    def sendall(self, data):
        self._sent += data


def test_reader_takes_only_the_right_bytes_from_any_answer(fleet):
    daemon, incarnations = fleet.node("a"), count(1)
    peer = StandInPeer(fleet, blocks := blocks_of(daemon))

    async def announce(incarnation, keys):
        await (server := IndexServer(fleet.index.url, lease=600, timeout=10)).open()
        await hold(server, incarnation, 1, keys, peer.address)

    def load(mangle):
        keys, peer.mangle = chain(incarnation := next(incarnations), 3), mangle
        asyncio.run(announce(incarnation, keys))  # It is a new node: one that fails is left alone.
        return get(blocks, keys)

    @settings(fuzz, max_examples=150)
    @given(st.integers(0, 30) | st.integers(0, 200 * KI), st.integers(0, 9), st.binary(max_size=9))
    def splice(at, removed, added):
        load(lambda answer: answer[:at] + added + answer[at + removed :])

    assert load(lambda answer: answer) == 3
    splice()
    assert load(lambda answer: answer[:-1]) == 0 and load(lambda answer: answer) == 3
    blocks.purge()
    assert daemon.metric("index_blocks") == 0
