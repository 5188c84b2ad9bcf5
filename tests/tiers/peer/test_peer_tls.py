"""TLS between peers: its fast path, nodes that lack it, and renewed certificates."""

import os

import pytest

from tests.support.certificates import Authority
from tests.support.daemon import eventually, free_port, tierd
from tests.support.data import KI, MI, chain, content, get, put
from tests.support.fleet import blocks_of, wait_for_peer

pytestmark = pytest.mark.fleet

KEYS = chain("a", 6)
TLS_RECORD_OVERHEAD = 22 / (16 * KI)


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path, "ca")


@pytest.fixture
def tls(ca):
    return {"cluster_tls_ca_file": ca.file, **ca.issue("node").settings("cluster_tls_")}


@pytest.fixture
def relayed(fleet, start_relay, tls):
    def start(**settings):
        relay = start_relay(port := free_port())
        addresses = {"cluster_listen": f"127.0.0.1:{port}", "cluster_advertise": relay.address}
        return fleet.node("a", ram_size="64Mi", **addresses, **tls, **settings), relay

    return start


@pytest.mark.parametrize("lacking", ["", "a", "b"], ids=["neither", "sender", "reader"])
def test_blocks_cross_hidden_and_take_records_if_both_nodes_can(
    fleet, relayed, tls, tmp_path, lacking
):
    (tmp_path / "cryptography.py").write_text("raise ImportError")
    without = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.getenv("PYTHONPATH", "")])}
    a, relay = relayed(env=without if lacking == "a" else {})
    b = fleet.node("b", ram_size="64Mi", env=without if lacking == "b" else {}, **tls)
    sizes = 1, 5000, 64 * KI, 300_000, 3 * MI + 1
    for size in sizes:
        put(on_a := blocks_of(a, size), KEYS)
        wait_for_peer(on_b := blocks_of(b, size), KEYS)
        before = len(relay.seen)
        assert get(on_b, KEYS) == 6
    assert content(on_a, KEYS[:1])[:32] not in relay.seen
    overhead = (len(relay.seen) - before) / (6 * sizes[-1]) - 1
    assert (overhead >= TLS_RECORD_OVERHEAD) == bool(lacking)
    assert a.metric("peer_errors_total") == b.metric("peer_errors_total") == 0


def test_record_that_is_changed_on_the_wire_is_a_miss(fleet, relayed, tls):
    def flip_once(data, offset):
        return bytes([data[0] ^ 1]) + data[1:] if offset > MI and next(first, False) else data

    (a, relay), b, first = relayed(), fleet.node("b", **tls), iter([True])
    put(blocks_of(a, MI), KEYS)
    wait_for_peer(on_b := blocks_of(b, MI), KEYS)
    relay.downstream = flip_once
    assert get(on_b, KEYS) < 6 and "changed on the way" in b.log
    eventually(lambda: get(on_b, KEYS) == 6)


def test_peers_take_renewed_certificates_and_outlast_a_bad_one(fleet, ca, tmp_path):
    new_ca, served = Authority(tmp_path, "new"), ca.issue("a")
    (trusted := tmp_path / "trusted").write_bytes(ca.file.read_bytes())
    a = fleet.node("a", **served.settings("cluster_tls_"))
    put(blocks_of(a), KEYS)
    served.take(ca.issue("expired", days=(-2, -1)))
    eventually(lambda: "has expired; the last good certificates stay in use" in a.log)
    reading = {"cluster_tls_ca_file": trusted, **ca.issue("b").settings("cluster_tls_")}
    wait_for_peer(blocks_of(fleet.node("b", cluster_listen="off", **reading)), KEYS)

    served.take(new_ca.issue("renewed"))
    eventually(lambda: "renewed files" in a.log)
    on_c = blocks_of(c := fleet.node("c", **reading))
    assert get(on_c, KEYS) == 0 and "CERTIFICATE_VERIFY_FAILED" in c.log
    assert "on all nodes or on none" not in c.log
    trusted.write_bytes(new_ca.file.read_bytes())
    eventually(lambda: get(on_c, KEYS) == 6)


def test_both_nodes_name_the_setting_if_only_one_has_tls(fleet, tls):
    def is_told(reader, name):
        assert get(blocks_of(reader, name=name), KEYS) == 0
        return "cluster.tls_cert_file is set on all nodes or on none" in reader.log

    a, b = fleet.node("a", **tls), fleet.node("b", cluster_timeout="500ms")
    put(blocks_of(a, name="on-a"), KEYS)
    put(blocks_of(b, name="on-b"), KEYS)
    eventually(lambda: is_told(a, "on-b") and is_told(b, "on-a"))
    assert b.metric("peer_errors_total", reason="timeout")


def test_expired_certificate_does_not_stop_a_start(fleet, ca):
    pair = ca.issue("expired", days=(-2, -1))
    node = fleet.node("a", started=False, **pair.settings("cluster_tls_"))
    result = tierd("serve", "--check", *node.flags)
    assert result.returncode == 0 and "has expired" in result.stderr


def test_fleet_index_hands_out_addresses_that_ask_for_tls(fleet, ca):
    a = fleet.node("a", grpc=f"127.0.0.1:{free_port()}", **ca.issue("a").settings())
    put(blocks_of(a), KEYS)
    on_b = blocks_of(fleet.node("b"))
    (holder,) = eventually(lambda: on_b.locate(KEYS))
    assert holder.address == f"tls://{a.settings['grpc']}"
    assert get(blocks_of(a, address=holder.address, ca_file=ca.file), KEYS) == 6
