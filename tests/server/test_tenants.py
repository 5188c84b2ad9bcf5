import json
from contextlib import closing

import grpc
import pytest

from tests.support.daemon import eventually, free_port, tierd
from tests.support.data import KI, MI, chain, get, put
from tierd.runtime.workers import Turns
from tierd.v1 import block_store_pb2 as pb
from tierd_client import Refused

KEYS = chain("a", 8)
SIZE = 128 * KI
WRONG = "token is missing or wrong"


@pytest.fixture
def start(start_daemon):
    """Tenants a and b, whose tokens are "a-token" and "b-token", and "admin-token"."""

    def start(a=(), b=(), started=True, **settings):
        daemon = start_daemon(started=False, **{"ram_size": "16Mi", **settings})
        for name in ("a", "b", "admin"):
            (daemon.folder / name).write_text(f"\ufeff{name}-token\r\n")
        tenants = {
            name: {"token_file": str(daemon.folder / name), **dict(more)}
            for name, more in (("a", a), ("b", b))
        }
        daemon.settings.update(
            tenants=json.dumps(tenants), admin_token_file=daemon.folder / "admin"
        )
        return daemon.start() if started else daemon

    return start


def as_tenant(daemon, name, **options):
    return daemon.client(tenant=name, token=f"{name}-token", pod=f"pod-{name}", **options)


def snapshot(client):
    with closing(client.watch()) as events:
        return list(
            iter(lambda: (event := next(events)).kind != event.KIND_SYNCED and event, False)
        )


def test_every_rpc_and_the_attach_socket_need_the_tenants_own_token(start):
    daemon = start(grpc=f"127.0.0.1:{free_port()}")
    callers = [("a", None), ("a", "b-token"), ("a", "a-toke"), ("c", "a-token"), ("default", None)]
    with grpc.insecure_channel(daemon.settings["grpc"], [("grpc.enable_http_proxy", 0)]) as channel:
        for tenant, token in callers:
            metadata = [
                ("tierd-tenant", tenant),
                *([("authorization", f"Bearer {token}")] if token else []),
            ]
            for method in pb.DESCRIPTOR.services_by_name["BlockStore"].methods:
                with pytest.raises(grpc.RpcError) as failure:
                    list(
                        channel.unary_stream(f"/tierd.v1.BlockStore/{method.name}")(
                            b"", 10, metadata
                        )
                    )
                assert failure.value.code() is grpc.StatusCode.UNAUTHENTICATED
            with pytest.raises(Refused, match=WRONG):
                daemon.client(tenant=tenant, token=token).window(4096)
    assert daemon.metric("clients") == 0
    assert "-token" not in daemon.log


def test_nothing_crosses_between_tenants_but_the_admin_sees_all(start):
    daemon = start(a={"ram_quota": "4 MiB"})
    a, b, admin = as_tenant(daemon, "a"), as_tenant(daemon, "b"), daemon.client(token="admin-token")
    mine, theirs = a.namespace("m", SIZE), b.namespace("m", SIZE)
    put(mine, KEYS)
    mine.report("holds", KEYS)
    assert get(theirs, KEYS) == theirs.pin(KEYS) == theirs.purge() == b.purge_tenant() == 0
    assert theirs.locate(KEYS) == snapshot(b) == list(b.status().namespaces) == []
    assert (
        [each.pod for each in b.status().clients],
        [each.name for each in b.status().tenants],
    ) == (["pod-b"], ["b"])
    put(theirs, KEYS[:2])
    assert (get(mine, KEYS), get(theirs, KEYS)) == (8, 2)

    tenants = [(each.name, each.ram_bytes, each.ram_quota) for each in admin.status().tenants]
    assert tenants == [("a", MI, 4 * MI), ("b", 2 * SIZE, 0)]
    assert {event.tenant for event in snapshot(admin)} == {"a", "b"}
    router = daemon.client(tenant="a", token="admin-token").namespace("m", SIZE)
    assert router.locate(KEYS)[0].pod == "pod-a"
    with pytest.raises(ValueError, match="no tenant 'default'"):
        put(admin.namespace("m", SIZE), KEYS)
    theirs.lookup(KEYS)
    assert daemon.metric("tenant_used_bytes", tenant="a", tier="ram") == MI
    assert daemon.metric("tenant_lookup_blocks_total", tenant="b", result="miss") == 6
    view = (
        "top",
        "--address",
        daemon.address,
        "--http",
        daemon.settings["http"],
        "--interval=100ms",
    )
    lines = tierd(*view, env={"TIERD_TOKEN_FILE": str(daemon.folder / "admin")}).stdout.splitlines()
    rows = [line.split()[:3] for line in lines if line.startswith(("a ", "b "))]
    assert rows == [["a", "1Mi", "4Mi"], ["b", "256Ki", "-"]]


@pytest.mark.parametrize(
    "quotas", [{}, {"ram_quota": "4Mi", "disk_quota": "8Mi"}], ids=["equal parts", "quotas"]
)
def test_flood_evicts_its_own_blocks(start, quotas):
    daemon = start(a=quotas, disk_size="32Mi")
    flood, quiet = (as_tenant(daemon, name).namespace("m", SIZE) for name in "ab")
    put(quiet, kept := chain("kept", 48))
    for turn in range(20):
        put(flood, chain(turn, 32))
    daemon.wait_until_written()
    assert quiet.lookup(kept).tiers == ["ram"] * 48
    ram, disk = (
        daemon.metric("tenant_used_bytes", tenant="a", tier=tier) for tier in ("ram", "disk")
    )
    assert (ram, disk) == (4 * MI, 8 * MI) if quotas else ram > 8 * MI and disk > 16 * MI
    assert quiet.demote(kept) == get(quiet, kept) == 48
    assert get(flood, chain(19, 32)) == 32


def test_tenant_at_its_quota_keeps_it_beside_anothers_puts_and_promotions(start):
    daemon = start(b={"ram_quota": "1Mi"}, disk_size="128Mi")
    flood, quiet = (as_tenant(daemon, name).namespace("m", SIZE) for name in "ab")
    put(quiet, KEYS)
    put(flood, keys := chain("flood", 300))
    assert flood.demote(keys) == 300
    assert flood.promote(keys[:128]) == flood.promote(keys[128:]) == 120  # 15 of the 16 MiB
    assert quiet.lookup(KEYS).tiers == ["ram"] * 8


def test_full_index_evicts_the_tenant_that_fills_it(start):
    daemon = start(a={"disk_quota": "0B"}, disk_size="32Mi", index_max_blocks=400)
    flood, quiet = (as_tenant(daemon, name).namespace("m", 16) for name in "ab")
    put(quiet, KEYS)
    daemon.wait_until_written()
    put(flood, chain("flood", 2000))
    assert get(quiet, KEYS) == 8


def test_quota_bounds_pins_blocks_and_promotion_and_holds_after_a_restart(start):
    daemon = start(a={"ram_quota": "2Mi"}, disk_size="64Mi")
    blocks, keys = (client := as_tenant(daemon, "a")).namespace("m", SIZE), chain("a", 64)
    put(blocks, keys)
    assert blocks.demote(keys) == get(blocks, keys) == 64
    assert blocks.promote(keys) == 16
    assert blocks.pin(keys[:8]) == 8
    with pytest.raises(Refused, match="limit of 1Mi"):
        blocks.pin(keys[:9])
    with pytest.raises(Refused, match="ram_quota of 2Mi"):
        put(client.namespace("large", 3 * MI), KEYS[:1])
    daemon.crash_and_restart(
        tenants=daemon.settings["tenants"].replace('"ram_quota"', '"disk_quota"')
    )
    assert get(blocks, keys) == 16


def test_tokens_rotate_and_can_be_withdrawn_while_clients_run(start, monkeypatch):
    daemon = start()
    monkeypatch.setenv("TIERD_TOKEN_FILE", str(daemon.folder / "a"))
    follows, fixed = daemon.client(tenant="a"), as_tenant(daemon, "a")
    put(blocks := follows.namespace("m", SIZE), KEYS[:1])
    events = fixed.watch()
    assert [next(events).kind for _ in range(2)][-1] == pb.WatchResponse.KIND_SYNCED

    def works(client):
        try:
            return bool(client.status())
        except Refused:
            return False

    (daemon.folder / "next").write_text("new")
    (daemon.folder / "next").replace(daemon.folder / "a")
    eventually(lambda: not works(fixed))
    eventually(lambda: works(follows))
    put(blocks, KEYS)
    with pytest.raises(Refused, match=WRONG):
        next(events)
    (daemon.folder / "a").unlink()
    eventually(lambda: not works(follows))
    assert works(as_tenant(daemon, "b"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tenants:\n  a: {tokenfile: /x}", "tenants.a.tokenfile; did you mean token_file?"),
        ("tenants:\n  a: {token_file: /dev/null, ram_quota: 16}", "tenants.a.ram_quota is '16'"),
        ("tenants:\n  a: {ram_quota: 1Gi}", "tenants.a.token_file is missing"),
        ("tenants:\n  a: {token_file: /no/such}", "cannot read tenants.a.token_file"),
        ("tenants:\n  a: {token_file: /dev/null}", "must hold one line"),
        ("admin_token_file: /dev/null", "tenants is not"),
    ],
)
def test_bad_tenant_settings_stop_the_start(start_daemon, text, cause):
    daemon = start_daemon(started=False)
    (daemon.folder / "tierd.yaml").write_text(text)
    result = tierd("serve", *daemon.flags, "--config", daemon.folder / "tierd.yaml")
    assert result.returncode == 1 and cause in result.stderr


def test_tenants_take_turns_and_each_keeps_its_order():
    turns = Turns()
    for item in ("a1", "a2", "a3", "b1", "c1", "b2"):
        turns.put(item[0], item)
    turns.put_back("a", turns.take())
    assert turns.others_wait("a")
    assert [turns.take() for _ in range(len(turns))] == ["b1", "c1", "a1", "b2", "a2", "a3"]
    assert not turns.others_wait("a")


def test_padding_on_disk_carries_nothing_that_ram_held_before(start_daemon):
    daemon, keys = start_daemon(ram_size="1Mi", disk_size="16Mi"), chain("a", 64)
    theirs = daemon.client(tenant="theirs").namespace("m", 16 * KI)
    theirs.put(keys, b"\xaa" * (64 * 16 * KI))
    assert theirs.demote(keys) == 64
    size = (file := daemon.disk_path / "blocks-0000").stat().st_size
    for block_bytes in 1, 5000:
        ours = daemon.client(tenant="ours").namespace("m", block_bytes)
        ours.put(keys, b"\xbb" * (64 * block_bytes))
        assert ours.demote(keys) == 64
        assert ours.get(keys, out := bytearray(64 * block_bytes)) == 64 and set(out) == {0xBB}
    assert set(file.read_bytes()[size:]) == {0, 0xBB}
