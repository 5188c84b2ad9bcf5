"""However many callers send or ask for blocks inside messages, the daemon's memory is bounded."""

import re
import time
from contextlib import ExitStack

import grpc
import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, get, put
from tests.support.raw import Raw
from tierd.server.rpc import MAX_RUNNING_BYTES, MAX_UPLOADS, STALL_SECONDS
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire

pytestmark = pytest.mark.abuse

SIZE, CALLERS = 64 * MI, 48  # 3 GiB in all
FIELDS = {"namespace": {"name": "m", "block_bytes": SIZE}, "keys": chain("a", 1)}


def peak_bytes(daemon):
    return int(re.search(r"VmHWM:\s*(\d+)", daemon.proc("status").read_text())[1]) * KI


def test_flood_of_uploads_waits_at_its_senders(start_daemon):
    daemon = start_daemon(ram_size="128Mi")
    before, message = peak_bytes(daemon), pb.PutRequest(data=bytes(SIZE), **FIELDS)
    with ExitStack() as stack:
        channels, data = (
            [stack.enter_context(Raw(daemon)) for _ in range(4)],
            message.SerializeToString(),
        )
        method = f"/{wire.SERVICE}/Put"
        calls = [
            channels[at % 4].channel.unary_unary(method).future(data, 100) for at in range(CALLERS)
        ]
        put(blocks := daemon.client().namespace("bystander", KI), keys := chain("b", 4))
        assert get(blocks, keys) == 4
        codes = [call.code() for call in calls]
    assert set(codes) <= {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert codes.count(grpc.StatusCode.OK) > CALLERS // 2
    # gRPC keeps up to three copies of a message as it arrives, and a running call has two.
    assert peak_bytes(daemon) - before < 3 * MAX_UPLOADS * SIZE + 2 * MAX_RUNNING_BYTES


def test_senders_that_stall_do_not_keep_the_others_out(start_daemon):
    daemon = start_daemon()

    def never():
        while not ended:
            time.sleep(0.05)
        yield b""

    with Raw(daemon) as raw, ExitStack() as stack:
        ended = []
        stack.callback(ended.append, True)
        method = raw.channel.stream_unary(f"/{wire.SERVICE}/Put")
        stalled = [method.future(never(), 100) for _ in range(4 * MAX_UPLOADS)]
        blocks = daemon.client(transport="grpc", timeout=3 * STALL_SECONDS).namespace("m", KI)
        for number in range(10):
            put(blocks, chain(number, 4))
        eventually(lambda: sum(each.done() for each in stalled) == 3 * MAX_UPLOADS)
        assert "slow to arrive" in next(each for each in stalled if each.done()).details()


def test_answers_that_nobody_reads_count_until_their_callers_go(start_daemon):
    daemon = start_daemon(ram_size="128Mi")
    daemon.client().namespace("m", SIZE).put(FIELDS["keys"], bytes(SIZE))
    options = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
    request, method = pb.GetRequest(**FIELDS).SerializeToString(), f"/{wire.SERVICE}/Get"
    with grpc.insecure_channel(daemon.address, options) as channel:
        unread = []
        for count in range(1, MAX_RUNNING_BYTES // SIZE + 1):
            unread.append(channel.unary_stream(method)(request, 100))  # It reads only when asked.
            eventually(lambda: daemon.metric("call_seconds_count", op="get") == count)  # noqa: B023
        with pytest.raises(grpc.RpcError, match="too many inline calls"):
            channel.unary_unary(method)(request, 100)
        unread.pop().cancel()
        eventually(lambda: not channel.unary_unary(method).future(request, 100).exception())
