import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, get, put
from tests.support.traffic import both_policies
from tierd_client import Refused


@both_policies
def test_pinned_blocks_stay_and_pins_are_capped(start_daemon, policy):
    client = start_daemon(ram_size="1Mi", ram_policy=policy).client()
    put(blocks := client.namespace("m", 64 * KI), keys := chain("a", 9))
    with pytest.raises(Refused, match=r"ram\.pin_percent"):
        blocks.pin(keys)
    assert client.status().pinned_bytes == 0
    assert blocks.pin(keys[:8]) == blocks.pin(keys[:8], label="again") == 8
    for name in range(4):
        put(blocks, chain(name, 8))
    assert get(blocks, keys) == 8


@both_policies
def test_put_is_refused_without_waiting_while_everything_is_pinned(start_daemon, policy):
    client = start_daemon(ram_size="1Mi", ram_policy=policy, ram_pin_percent=100).client()
    put(blocks := client.namespace("m", 64 * KI), keys := chain("a", 16))
    assert blocks.pin(keys) == 16
    with pytest.raises(Refused, match="1Mi is pinned"):  # not the refusal at the deadline
        put(blocks, chain("b", 1))
    assert blocks.unpin(keys[8:]) == 8
    put(blocks, chain("b", 1))


def test_pin_promotes_and_an_unpin_removes_only_its_own_label(client, roomy_daemon):
    put(blocks := client.namespace("m", KI), keys := chain("a", 3))
    assert blocks.demote(keys) == 3
    with roomy_daemon.client(tenant=client.tenant, pod="pod-b") as other:
        assert (blocks.pin(keys), other.namespace("m", KI).pin(keys[:1])) == (3, 1)
    assert blocks.lookup(keys).tiers == ["ram"] * 3
    assert blocks.unpin(keys, label="nobody") == blocks.demote(keys) == 0
    assert blocks.unpin(keys) == 3
    assert blocks.demote(keys) == 2
    assert blocks.unpin(keys, label="pod-b") == 1
    assert blocks.demote(keys) == 3


def test_unpin_of_a_whole_label_needs_no_keys_and_spares_other_labels(client):
    put(blocks := client.namespace("m", KI), keys := chain("a", 3))
    assert (blocks.pin(keys, label="lease"), blocks.pin(keys[:1], label="other")) == (3, 1)
    assert blocks.unpin([], label="lease") == blocks.demote(keys) == 0
    assert blocks.unpin([], label="lease", whole_label=True) == 0
    assert blocks.demote(keys) == 2


def test_pin_ends_at_its_latest_time(client):
    put(blocks := client.namespace("m", KI), keys := chain("a", 2))
    assert blocks.pin(keys, ttl=3600) == 2
    assert blocks.pin(keys[1:], ttl=0.05) == 1
    eventually(lambda: blocks.demote(keys) == 1)
    assert blocks.lookup(keys).tiers == ["ram", "disk"]
