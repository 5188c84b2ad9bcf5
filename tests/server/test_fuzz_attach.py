"""Any packets, with any descriptors, on the attach socket of a real daemon."""

import fcntl
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.daemon import eventually
from tests.support.data import chain, get, put
from tests.support.fuzz import fuzz, mutated
from tests.support.raw import Raw, ask
from tierd.v1 import attach_pb2 as pb
from tierd.v1 import wire

pytestmark = pytest.mark.abuse

SIZE = 8192
TEXT = st.text(max_size=8) | st.text(min_size=64, max_size=300)
CUDA = st.builds(
    pb.CudaMemory,
    gpu_uuid=st.binary(min_size=15, max_size=16),
    ipc_handle=st.binary(min_size=63, max_size=64),
    pattern=st.binary(max_size=8),
)
WINDOW = st.builds(
    pb.AddWindow,
    size=st.integers(0, SIZE + 1) | st.sampled_from([SIZE, wire.MAX_WINDOW_BYTES, 2**64 - 1]),
    cuda=st.none() | CUDA,
    fallback=TEXT,
)
VALID = st.one_of(
    st.builds(pb.AttachRequest, hello=st.builds(pb.Hello, tenant=TEXT, pod=TEXT, token=TEXT)),
    st.builds(pb.AttachRequest, add_window=WINDOW),
    st.builds(pb.AttachRequest, release_window=st.builds(pb.ReleaseWindow, window_id=TEXT)),
).map(pb.AttachRequest.SerializeToString)
OFFER = WINDOW.map(lambda window: pb.AttachRequest(add_window=window).SerializeToString())
LONG = st.builds(lambda data, size: (data * size)[:size], VALID, st.integers(4090, 4100))
PACKET = VALID | mutated(VALID) | st.binary() | LONG
GOOD = "good"
KIND = st.sampled_from(
    [GOOD, "unsealed", "hollow", "frozen", "read-only", "path", "file", "folder", "pipe", "itself"]
)
# A packet and its descriptors, or None to release the latest window.
STEP = st.one_of(
    st.tuples(PACKET, st.lists(KIND, max_size=3)),
    st.tuples(OFFER, st.tuples(KIND)),
    st.tuples(OFFER, st.just([GOOD])),
    st.none(),
)


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def descriptors(daemon, tmp_path):
    with Raw(daemon) as raw:
        good, frozen = raw.memfd(SIZE), raw.memfd(SIZE)
        fcntl.fcntl(frozen, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        (tmp_path / "file").write_bytes(bytes(2 * SIZE))
        os.mkfifo(tmp_path / "pipe")
        opened = {
            "read-only": os.open(f"/proc/self/fd/{good}", os.O_RDONLY),
            "path": os.open(f"/proc/self/fd/{good}", os.O_PATH),
            "file": os.open(tmp_path / "file", os.O_RDWR),
            "folder": os.open(tmp_path, os.O_RDONLY),
            "pipe": os.open(tmp_path / "pipe", os.O_RDWR),
        }
        for fd in opened.values():
            raw.callback(os.close, fd)
        yield opened | {
            GOOD: good,
            "frozen": frozen,
            "unsealed": raw.memfd(SIZE, sealed=False),
            "hollow": raw.memfd(SIZE, allocated=False),
        }


def converse(daemon, descriptors, greet, steps):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(20)
        connection.connect(f"{daemon.settings['socket']}{wire.ATTACH_SUFFIX}")
        attached, windows = greet and bool(ask(connection, hello={}).id), []
        for step in steps:
            if step is None:
                if windows:
                    assert ask(connection, release_window={"window_id": windows.pop()}).id
                continue
            data, kinds = step
            fds = [descriptors.get(kind, connection.fileno()) for kind in kinds]
            socket.send_fds(connection, [data], fds) if fds else connection.send(data)
            packet = connection.recv(2 * wire.MAX_ATTACH_BYTES)
            if not data:  # which is how a hang-up reads
                assert not packet
                return
            response = pb.AttachResponse.FromString(packet)
            assert len(packet) <= wire.MAX_ATTACH_BYTES
            assert bool(response.id) != bool(response.error)
            assert response.id or response.reason in ("invalid", "not_attached", "cuda")
            if response.id and attached:
                assert list(kinds) == [GOOD]
                assert 0 < pb.AttachRequest.FromString(data).add_window.size <= SIZE
                windows.append(response.id)
            if not (attached := attached or bool(response.id)):
                assert connection.recv(1) == b""
                return


def test_each_packet_is_answered_and_nothing_is_left_behind(daemon, descriptors):
    blocks, keys = daemon.client().namespace("m", SIZE), chain("a", 4)
    put(blocks, keys)

    def held():
        mappings = daemon.proc("maps").read_text().count("memfd:")
        return len(os.listdir(daemon.proc("fd"))), mappings

    before = held()

    @fuzz(150)
    @given(st.sampled_from([True, True, False]), st.lists(STEP, min_size=1, max_size=6))
    def conversation(greet, steps):
        converse(daemon, descriptors, greet, steps)

    conversation()
    eventually(lambda: all(now <= then for now, then in zip(held(), before)))
    assert (daemon.metric("clients"), daemon.metric("cuda_fallback_windows")) == (1, 0)
    assert get(blocks, keys) == 4
