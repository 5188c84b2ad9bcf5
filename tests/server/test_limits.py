"""A real daemon takes all that a limit allows, refuses the next, and recovers when there is room.

The limits on one message are in test_bad_input.py.
"""

import json
import re
import resource
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from tests.support.calls import RawCalls, packed
from tests.support.daemon import eventually
from tests.support.data import MI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tests.support.raw import Raw, ask
from tierd.index.events import MAX_WATCHERS
from tierd.index.node import MAX_NAMESPACES, MAX_NAMESPACES_AT_ONCE
from tierd.index.purges import MAX_PENDING
from tierd.runtime.secret import _MAX_TOKEN_BYTES
from tierd.server.attach import MAX_CONNECTIONS
from tierd.server.call_socket import MAX_UNOPENED
from tierd.server.service import MAX_BACKGROUND_CALLS, MAX_CALLS
from tierd.settings.fields import MAX_DRIVES
from tierd.settings.load import MAX_FILE_BYTES
from tierd.settings.tenants import MAX_TENANTS
from tierd.tiers.ram.holds import MAX_GROUPS, MAX_PINS
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire
from tierd_client import Refused, Window
from tierd_client._transport.pipeline import MAX_QUEUED_PARTS, Pipeline
from tierd_client.adapter.gpu_reports import GpuReporter

pytestmark = pytest.mark.abuse

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts/write_references.py"
KEYS = chain("a", 1)


def tenants(token_file, count):
    return json.dumps({f"t{number}": {"token_file": str(token_file)} for number in range(count)})


@pytest.fixture(scope="module")
def crowded(start_shared_daemon, tmp_path_factory):
    """With the most tenants, so that each one's part of a limit is soon reached."""
    folder, listed = tmp_path_factory.mktemp("tokens"), {}
    for name in (f"t{number}" for number in range(MAX_TENANTS)):
        (folder / name).write_text(name.ljust(_MAX_TOKEN_BYTES, "x"))
        listed[name] = {"token_file": str(folder / name)}
    listed["t3"]["ram_quota"] = "32Mi"  # room for its pins
    sizes = {"ram_size": "64Mi", "index_max_blocks": 65_536}
    return start_shared_daemon(tenants=json.dumps(listed), **sizes)


def client_of(crowded, tenant):
    return crowded.client(tenant=tenant, token=tenant.ljust(_MAX_TOKEN_BYTES, "x"))


def test_page_has_not_drifted():
    page = runpy.run_path(str(SCRIPT))["pages"]()["limits.md"]
    assert (ROOT / "docs/limits.md").read_text() == page, "run make docs"


def test_page_states_every_limit_that_a_call_can_be_refused_for():
    script = SCRIPT.read_text()
    for path in (ROOT / "tierd").rglob("*.py"):
        if "OverLimit(" in (source := path.read_text()) or path.name == "wire.py":
            for name in re.findall(r"^(MAX_\w+) =", source, re.M):
                assert f"{path.stem}.{name}" in script, f"add {name} to LIMITS in {SCRIPT.name}"


def test_stalest_namespace_gives_way_unless_it_is_pinned_or_the_put_is_refused(crowded):
    client, limit = client_of(crowded, "t0"), MAX_NAMESPACES // MAX_TENANTS
    put(neighbour := client_of(crowded, "t1").namespace("m", 1), KEYS)
    pinned, used, stalest, *rest = (client.namespace(f"m{number}", 1) for number in range(limit))
    put(pinned, KEYS)
    assert pinned.pin(KEYS) == 1
    for blocks in used, stalest, *rest:
        put(blocks, KEYS)
    assert get(used, KEYS) == 1
    for number in range(3):
        with pytest.raises(Refused, match="does not fit"):
            client.namespace(f"huge{number}", 65 * MI).put(KEYS, bytes(65 * MI))
    assert len(client.status().namespaces) == limit
    for blocks in (new := [client.namespace(f"new{number}", 1) for number in range(2)]):
        put(blocks, KEYS)
    eventually(lambda: stalest.lookup(KEYS).prefix == 0)
    assert all(get(blocks, KEYS) for blocks in (neighbour, pinned, used, *rest, *new))


def test_new_model_stores_after_months_of_rollouts_and_a_restart(start_daemon):
    daemon = start_daemon(disk_size="64Mi")
    client = daemon.client()
    old = [client.namespace(f"m{number}", 100) for number in range(MAX_NAMESPACES)]
    for blocks in old[-2:]:
        put(blocks, KEYS)
    time.sleep(1.1)  # A drive records the second in which a block was written.
    for blocks in old[:-2]:
        put(blocks, KEYS)
    daemon.wait_until_written()
    daemon.crash_and_restart()
    client = daemon.client()
    for blocks in (new := [client.namespace(f"new{number}", 100) for number in range(2)]):
        put(blocks, KEYS)
        assert blocks.demote(KEYS) == 1
    kept = {blocks.name for blocks in (*old[:-2], *new)}
    eventually(lambda: {each.namespace.name for each in client.status().namespaces} == kept)
    assert daemon.stop() == 0
    client = daemon.start().client()
    assert {each.namespace.name for each in client.status().namespaces} == kept
    assert get(client.namespace("new1", 100), KEYS) == 1


def test_namespaces_at_once(start_faulty_daemon, tmp_path):
    (tmp_path / "token").write_text("secret")
    settings = {"tenants": tenants(tmp_path / "token", MAX_TENANTS), "ram_size": "512Mi"}
    daemon = start_faulty_daemon(disk_size="256Mi", disk_timeout="60s", **settings)
    client, limit = (
        daemon.client(tenant="t0", token="secret"),
        MAX_NAMESPACES_AT_ONCE // MAX_TENANTS,
    )
    *allowed, extra = (client.namespace(f"m{number}", 1) for number in range(limit + 1))
    with daemon.fault("hung"):  # so none of them can be evicted
        for blocks in allowed:
            put(blocks, KEYS)
        with pytest.raises(Refused, match=f"limit of {limit} namespaces"):
            put(extra, KEYS)
        put(daemon.client(tenant="t1", token="secret").namespace("m", 1), KEYS)
    eventually(lambda: not refused(lambda: put(extra, KEYS)))


@pytest.mark.parametrize(
    ("tenant", "labels", "keys"),
    [("t2", MAX_GROUPS // MAX_TENANTS, 1), ("t3", 16, MAX_PINS // MAX_TENANTS // 16)],
    ids=["labels", "pins"],
)
def test_pins(crowded, tenant, labels, keys):
    blocks = client_of(crowded, tenant).namespace("m", 1)
    put(blocks, keys := chain("a", keys))
    for label in range(labels):
        assert blocks.pin(keys, label=str(label)) == len(keys)
    with pytest.raises(Refused, match="there are at most"):
        blocks.pin(keys[:1], label="extra")
    blocks.unpin(keys, label="0")
    assert blocks.pin(keys, label="extra") == len(keys)


def test_wide_pin_beside_others_is_whole_or_pins_nothing(start_daemon):
    daemon, keys = start_daemon(ram_size="512Mi"), chain("a", 4096)
    first, *also, other = (daemon.client().namespace(f"m{number}", 1) for number in range(17))
    for blocks in first, *also, other:
        blocks.put(keys, bytes(len(keys)))
    done = threading.Event()

    def compete():
        while not done.is_set():
            refused(lambda: other.pin(keys[:1]))
            other.unpin(keys[:1])

    with ThreadPoolExecutor(1) as threads:
        competing = threads.submit(compete)
        try:
            for _ in range(10):  # The wide pin takes all the room that there is.
                if refused(lambda: first.pin(keys, also=also)):
                    assert daemon.metric("pinned_bytes") <= 4096
                first.unpin(keys, also=also)
        finally:
            done.set()
        competing.result()


def test_gpu_entries(crowded):
    blocks = client_of(crowded, "t4").namespace("m", 1)
    *allowed, extra = chain("a", 65_536 // 2 // MAX_TENANTS + 1)
    blocks.report("holds", allowed)
    with pytest.raises(Refused, match="half of the index"):
        blocks.report("holds", [extra])
    blocks.report("dropped", allowed[:1])
    blocks.report("holds", [extra])


def test_refused_report_changes_nothing_and_a_new_engine_is_not_locked_out(crowded):
    limit, old, new = 65_536 // 2 // MAX_TENANTS, client_of(crowded, "t6"), client_of(crowded, "t6")
    first, second, keys = old.namespace("a", 1), old.namespace("b", 1), chain("a", limit)

    def entries():
        return [each.gpu_blocks for each in old.status().clients if each.gpu_blocks]

    first.report("holds", keys[:-10])
    with pytest.raises(Refused, match="half of the index"):
        first.report("holds", keys[-10:], also=[second])
    with pytest.raises(Refused, match="half of the index"):
        new.namespace("c", 1).report("holds", keys)
    assert entries() == [limit - 10]
    new.namespace("c", 1).report("holds", keys[:100])
    assert sorted(entries()) == [100, limit - 100]
    assert first.locate(keys)[0].prefix == limit - 100


def test_reporter_past_the_limit_keeps_its_entries_and_adds_the_rest_as_room_comes(crowded):
    limit, client = 65_536 // 2 // MAX_TENANTS, client_of(crowded, "t7")
    reporter = GpuReporter(blocks := client.namespace("m", 1))
    first, more = chain("a", limit - 10), chain("b", 100)
    for keys in first, more, more:
        reporter.holds(keys)
        reporter.flush()
        assert blocks.locate(first)[0].prefix == len(first)
    assert client.status().clients[0].gpu_blocks == limit and blocks.locate(more)[0].prefix == 10
    reporter.dropped(first[-90:])
    eventually(lambda: [each.prefix for each in blocks.locate(more)] == [100])
    assert blocks.locate(first)[0].prefix == len(first) - 90


def test_watchers(crowded):
    client = client_of(crowded, "t5")
    streams = [client.watch() for _ in range(MAX_WATCHERS)]
    assert all(map(next, streams))
    with pytest.raises(Refused, match=f"{MAX_WATCHERS} watchers"):
        next(client.watch())
    streams.pop().close()
    eventually(lambda: not refused(lambda: next(client.watch())))


def refused(call):
    try:
        call()
    except Refused:
        return True
    return False


def test_attached_clients(start_daemon):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Raw(daemon := start_daemon()) as raw:
        attached = [raw.attach() for _ in range(MAX_CONNECTIONS)]
        assert all(id for _, id in attached)
        assert f"{MAX_CONNECTIONS} clients" in ask(raw.connect(), hello={}).error
        client = daemon.client()
        with pytest.raises(Refused, match=f"{MAX_CONNECTIONS} clients"):
            client.status()
        attached[0][0].close()
        eventually(lambda: not refused(client.status))


def test_calls_at_once_and_in_the_background(start_faulty_daemon):
    daemon = start_faulty_daemon(disk_size="64Mi", disk_timeout="60s")
    fields = {"namespace": {"name": "m", "block_bytes": 1}, "keys": KEYS}
    with Raw(daemon) as raw:
        with daemon.fault("hung"):
            raw.call("Put", data=b"x", **fields)
            started = [
                raw.send("Demote", no_wait=True, **fields) for _ in range(MAX_BACKGROUND_CALLS)
            ]
            assert not any(each.exception() for each in started)
            code, message = raw.refusal("Promote", no_wait=True, **fields)
            assert code == "RESOURCE_EXHAUSTED" and str(MAX_BACKGROUND_CALLS) in message
            # With a long deadline: on a loaded machine the first would end before the last came.
            demote = raw.channel.unary_unary(
                f"/{wire.SERVICE}/Demote", None, pb.DemoteResponse.FromString
            )
            waiting, request = [], pb.DemoteRequest(**fields).SerializeToString()

            def all_arrived():
                return daemon.metric("queue_depth", queue="calls") == len(waiting)

            while len(waiting) < MAX_CALLS:  # in steps: gRPC also sheds calls not yet picked up
                waiting += [demote.future(request, 120) for _ in range(512)]
                eventually(all_arrived, 60)
            code, message = raw.refusal("Status")
            assert code == "RESOURCE_EXHAUSTED" and "limit" in message
            with pytest.raises(Refused, match=f"limit of {MAX_CALLS} calls"):
                daemon.client().status()  # on the call socket
        assert {each.result().count for each in waiting} == {1}
        assert raw.call("Promote", no_wait=True, **fields).count == 0


def test_purges_that_wait_for_the_shared_tier(volume):
    daemon, step = volume.node(FaultyDaemon, shared_timeout="200ms"), wire.MAX_NAMESPACES_PER_CALL
    names = [{"name": str(number), "block_bytes": 1} for number in range(MAX_PENDING + 1)]
    with Raw(daemon) as raw, daemon.fault("hung_mount"):
        for at in range(0, MAX_PENDING, step):
            group = {"namespace": names[at], "also": names[at + 1 : at + step]}
            assert "purge again" in raw.refusal("Purge", **group)[1]
        assert f"{MAX_PENDING} purges" in raw.refusal("Purge", namespace=names[-1])[1]


def test_message_size(roomy_daemon):
    with Raw(roomy_daemon) as raw:
        error = raw.start("Put", bytes(wire.MAX_MESSAGE_BYTES + 1)).exception()
        assert error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
        assert str(wire.MAX_MESSAGE_BYTES) in error.details()
        assert raw.call("Status").boot_id


def test_transfers_queued_in_the_client(client):
    blocks, go = client.namespace("m", MI), threading.Event()
    pipeline = Pipeline(blocks.connection, lambda: Window(MI), MI, slots=1)
    with ExitStack() as stack:
        stack.callback(go.set)
        stack.callback(pipeline.close)
        pipeline.store(
            blocks.batch(KEYS * (MAX_QUEUED_PARTS + 1), None, None), lambda *_: go.wait()
        )
        with pytest.raises(Refused, match="too many transfers"):
            pipeline.load(blocks.batch(KEYS, None, None), print)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (MAX_FILE_BYTES + 1), "limit of 256Ki"),
        (f"tenants: {tenants('token', MAX_TENANTS + 1)}", f"there may be {MAX_TENANTS} tenants"),
        (f"disk: {{path: {[f'/mnt/{n}' for n in range(MAX_DRIVES + 1)]}}}", f"1 to {MAX_DRIVES}"),
    ],
    ids=["size", "tenants", "drives"],
)
def test_settings_file(start_daemon, tmp_path, text, cause):
    (tmp_path / "tierd.yaml").write_text(text)
    assert cause in start_daemon(started=False).refusal(config=tmp_path / "tierd.yaml")


def test_token(start_daemon, tmp_path):
    (tmp_path / "token").write_text("x" * (_MAX_TOKEN_BYTES + 1))
    daemon = start_daemon(started=False, tenants=tenants(tmp_path / "token", 1))
    assert "tenants.t0.token_file" in daemon.refusal()


def test_call_socket_connections_that_name_no_client(start_daemon):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with RawCalls(start_daemon(), 1) as raw:
        silent = []
        for _ in range(MAX_UNOPENED // 128):
            silent += [raw.dial(opened=False) for _ in range(128)]
            raw.dial()  # which waits until the daemon has accepted them
        assert silent[0].next() is None
        silent[1].sendall(packed(open=raw.id))
        assert silent[1].next().HasField("response")
