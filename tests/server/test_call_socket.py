"""The short way checks, refuses and counts as gRPC does."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.calls import RawCalls, packed
from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain, content, get, put
from tierd.server.call_socket import MAX_CLIENT_CONNECTIONS
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire
from tierd_client import Client, InvalidArgument, Refused
from tierd_client._transport.channel import Channel
from tierd_client._transport.session import Session

KEYS = chain("a", 4)
SPACE = {"name": "m", "block_bytes": KI}


def block_call_socket(daemon):
    """With a file, since the daemon would bind a missing socket again."""
    (file := daemon.folder / "file").touch()
    file.replace(daemon.folder / f"tierd.sock{wire.CALLS_SUFFIX}")


def test_attached_client_makes_no_grpc_call(client, monkeypatch):
    monkeypatch.setattr(Channel, "method", lambda _, name: pytest.fail(f"{name} took gRPC"))
    blocks, keys = client.namespace("m", MI), chain("a", 12)
    put(blocks, keys)
    assert blocks.demote(keys) == blocks.promote(keys) == blocks.pin(keys) == 12
    assert blocks.unpin(keys) == get(blocks, keys) == blocks.lookup(keys).prefix == 12
    blocks.report("holds", keys)
    assert [each.tier for each in blocks.locate(keys)] == ["gpu", "ram"]
    assert client.status().clients[0].gpu_blocks == blocks.purge() == 12


def test_transport_grpc_leaves_the_call_socket_alone(roomy_daemon, monkeypatch):
    monkeypatch.setattr(Session, "_connect", lambda _: pytest.fail("it opened the call socket"))
    monkeypatch.setenv("TIERD_TRANSPORT", "gRPC")
    blocks, keys = roomy_daemon.client().namespace("grpc only", MI), chain("a", 20)
    put(blocks, keys)
    assert get(blocks, [*keys[:13], bytes(16), *keys[13:]]) == 13
    with pytest.raises(InvalidArgument, match="TIERD_TRANSPORT"):
        Client(transport="udp")


def test_calls_take_grpc_if_the_call_socket_is_out_of_reach(start_daemon):
    block_call_socket(daemon := start_daemon())
    put(blocks := daemon.client().namespace("m", MI), keys := chain("a", 12))
    assert get(blocks, keys) == 12


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("Lookup", {"namespace": SPACE, "keys": [b"short"]}),
        ("Lookup", {"namespace": SPACE, "keys": KEYS * (wire.MAX_KEYS // 4 + 1)}),
        ("Lookup", {"namespace": SPACE, "caller": {"pod": "x" * 254}}),
        ("Promote", {"namespace": {"name": "", "block_bytes": 1}}),
        ("Pin", {"namespace": SPACE, "ttl_seconds": -1}),
        ("Get", {"namespace": SPACE, "keys": KEYS, "span": {"window_id": "another's"}}),
        ("Put", {"namespace": SPACE, "keys": KEYS, "span": {"offset": 1}}),
        ("Purge", {"namespace": SPACE, "whole_tenant": True}),
    ],
)
def test_both_ways_refuse_with_the_same_words(roomy_daemon, method, fields):
    with RawCalls(roomy_daemon, 4 * KI) as raw:
        if "span" in fields:
            span = {"window_id": raw.window_id} | fields["span"]
            fields = fields | {"span": span, "caller": {"client_id": raw.id}}
        error = raw.send(method, **fields).exception()
        (connection := raw.dial()).sendall(raw.request(method, **fields))
        refusal = connection.last().refusal
        assert refusal.message == error.details()
        assert refusal.reason == dict(error.trailing_metadata())[wire.REASON_METADATA]
        connection.sendall(raw.request("Status"))
        assert pb.StatusResponse.FromString(connection.last().response).boot_id


def test_both_ways_count_the_same(start_daemon):
    daemon = start_daemon()

    def counts():
        wanted = ("_blocks_total", "call_seconds_count", "refusals_total", "transfer_bytes_sum")
        samples = [each for each in daemon.samples() if each.name.endswith(wanted)]
        return {(each.name, *each.labels.values()): each.value for each in samples}

    def changes(transport):
        before, blocks = counts(), daemon.client(transport=transport).namespace(transport, KI)
        put(blocks, KEYS[:3])
        assert get(blocks, KEYS) == blocks.lookup(KEYS).prefix == 3
        with pytest.raises(Refused, match="no tier below"):
            blocks.demote(KEYS)
        return {name: now - before[name] for name, now in counts().items() if now != before[name]}

    assert (over_grpc := changes("grpc")) == changes("auto")
    assert over_grpc["tierd_served_blocks_total", "ram"] == 3
    assert over_grpc["tierd_refusals_total", "no_lower_tier"] == 1


def test_token_is_checked_on_every_call_and_the_tenant_is_the_attached_one(start_daemon, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f"{name}-token")
    listed = {name: {"token_file": str(tmp_path / name)} for name in "ab"}
    daemon = start_daemon(tenants=json.dumps(listed))
    with RawCalls(daemon, KI, "a", "a-token") as raw:
        connection = raw.dial()

        def reason(token):
            raw.token = token
            connection.sendall(raw.request("Lookup", namespace=SPACE, keys=KEYS))
            return connection.last().refusal.reason

        assert [*map(reason, ("a-token", "", "b-token"))] == ["", *["unauthenticated"] * 2]
        (tmp_path / "a").write_text("new-token")
        eventually(lambda: reason("a-token") == "unauthenticated", 30)
        assert reason("new-token") == ""


def test_connection_needs_a_live_client_and_ends_with_it(roomy_daemon):
    with RawCalls(roomy_daemon, KI) as raw:
        (unopened := raw.dial(opened=False)).sendall(raw.request("Status"))
        assert unopened.next() is None
        (stranger := raw.dial(opened=False)).sendall(packed(open="guess"))
        assert stranger.next().refusal.reason == "not_attached" and stranger.next() is None
        opened = raw.dial()
        raw.attachment.close()
        assert opened.next() is None


def test_threads_of_one_client_do_not_wait_for_each_others_calls(start_faulty_daemon):
    daemon = start_faulty_daemon(ram_size="256Mi", disk_size="256Mi", disk_timeout="60s")
    blocks, cold, hot = daemon.client().namespace("m", MI), chain("cold", 20), chain("hot", 20)
    put(blocks, cold)
    assert blocks.demote(cold) == 20
    with ThreadPoolExecutor(6) as threads:
        with daemon.fault("hung"):
            waiting = [threads.submit(get, blocks, cold) for _ in range(6)]
            eventually(lambda: daemon.metric("queue_depth", queue="calls") == 6)
            put(blocks, hot)
            assert get(blocks, hot) == blocks.lookup(hot).prefix == 20
            assert not any(each.done() for each in waiting)
        assert [each.result() for each in waiting] == [20] * 6


def test_calls_past_a_clients_connections_take_grpc(client):
    blocks = client.namespace("m", MI)
    session = blocks.connection.session()
    taken = [session.take_connection() for _ in range(MAX_CLIENT_CONNECTIONS + 1)]
    assert all(taken[:-1]) and taken[-1] is None
    put(blocks, keys := chain("a", 12))
    assert get(blocks, keys) == 12


def test_long_call_through_a_window_is_one_call_with_a_timeout_for_each_part(start_daemon):
    daemon = start_daemon(ram_size="640Mi")
    count, size = 5, 128 * MI
    with RawCalls(daemon, count * size) as raw:
        fields = {"namespace": {"name": "m", "block_bytes": size}, "keys": chain("a", count)}
        connection, span = raw.dial(), {"window_id": raw.window_id}
        for method in ("Put", "Get"):
            connection.sendall(raw.request(method, span=span, **fields))
            assert [connection.next().moved for _ in range(2)] == [2, 4]
            assert pb.PutResponse.FromString(connection.next().response).count == count


@pytest.mark.parametrize(("in_reach", "calls"), [(True, 1), (False, 3)])
def test_long_call_through_a_window_is_split_only_if_it_takes_grpc(
    start_daemon, monkeypatch, in_reach, calls
):
    monkeypatch.setattr(wire, "SPAN_BYTES", 2 * MI)
    daemon = start_daemon()
    if not in_reach:
        block_call_socket(daemon)
    client, keys = daemon.client(), chain("a", 5)
    blocks, memory = client.namespace("m", MI), client.window(6 * MI).buffer[MI:]
    memory[:] = content(blocks, keys)
    assert blocks.put(keys, memory) == 5
    memory[:] = bytes(5 * MI)
    assert blocks.get(keys, memory) == 5 and bytes(memory) == content(blocks, keys)
    for op in ("put", "get"):
        assert daemon.metric("call_seconds_count", op=op) == calls
    assert blocks.get([*keys[:3], bytes(16), keys[4]], memory) == 3


def test_answer_larger_than_any_request_arrives_whole(start_daemon):
    client = start_daemon().client()
    for number in range(2200):
        blocks = client.namespace(f"{number:01000}", 1)
        blocks.put(KEYS[:1], content(blocks, KEYS[:1]))
    assert len(client.status().namespaces) == len(client.status().namespaces) == 2200
