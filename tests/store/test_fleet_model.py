"""Two tenants on two nodes with a shared tier, all tiny, against a plain dictionary."""

import random
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.daemon import eventually
from tests.support.data import KI, MI, chain
from tierd.v1 import block_store_pb2 as pb
from tierd_client import Refused

pytestmark = pytest.mark.fleet

KEYS = chain("a", 12)
NODES, TENANTS, SIZES = "ab", ("acme", "zed"), (100, 70_000)
RAM, ACME_RAM = 1 * MI, 400 * KI

nodes, tenants, sizes = map(st.sampled_from, (NODES, TENANTS, SIZES))
chains = st.builds(lambda at, n: KEYS[at : at + n], st.integers(0, 11), st.integers(1, 12))
batches = chains | st.lists(st.sampled_from(KEYS), max_size=6)


class TwoNodes(RuleBasedStateMachine):
    """The lower tiers have room for everything, so no block is ever lost."""

    def __init__(self, fleet, daemons, chance):
        super().__init__()
        self.fleet, self.daemons, self.chance = fleet, daemons, chance
        self.clients = {
            (node, tenant): daemons[node].client(tenant=tenant, token=f"{tenant}'s", pod=node)
            for node, tenant in product(NODES, TENANTS)
        }
        # The bytes differ by tenant and change with each purge, so that a stray block shows.
        self.content = {}
        self.faults = 0

    def teardown(self):
        for tenant in TENANTS:
            self.clients["a", tenant].purge_tenant()
        for client in self.clients.values():
            status = eventually(lambda: not (s := client.status()).index_blocks and s)  # noqa: B023
            assert not (status.pinned_bytes or status.held_bytes or status.namespaces)
            client.close()

    def blocks(self, node, tenant, size):
        return self.clients[node, tenant].namespace("m", size)

    def stored_run(self, tenant, size, keys):
        return [(tenant, size, key) in self.content for key in [*keys, None]].index(False)

    def until_written(self, node):
        client = self.clients[node, "acme"]
        eventually(lambda: not any(tier.unwritten_bytes for tier in client.status().tiers))

    @rule(node=nodes, tenant=tenants, size=sizes, keys=batches)
    def put(self, node, tenant, size, keys):
        data = [
            self.content.setdefault((tenant, size, k), self.chance.randbytes(size)) for k in keys
        ]
        assert self.blocks(node, tenant, size).put(keys, b"".join(data)) == len(keys)

    @rule(node=nodes, tenant=tenants, size=sizes)
    def put_everything(self, node, tenant, size):
        self.put(node, tenant, size, KEYS)

    @rule(node=nodes, tenant=tenants, size=sizes, keys=batches)
    def get(self, node, tenant, size, keys):
        """Never a wrong byte, and soon everything that either node has stored."""
        expected = self.stored_run(tenant, size, keys)

        def loads_all():
            out = bytearray(len(keys) * size)
            count = self.blocks(node, tenant, size).get(keys, out)
            assert count <= expected and not out[count * size :].strip(b"\0")
            stored = b"".join(self.content[tenant, size, key] for key in keys[:count])
            right_bytes = out[: count * size] == stored
            assert right_bytes
            return count == expected

        eventually(loads_all)

    @rule(node=nodes, tenant=tenants, size=sizes, keys=batches)
    def lookup(self, node, tenant, size, keys):
        stored = [(tenant, size, key) in self.content for key in keys]
        blocks = self.blocks(node, tenant, size)
        eventually(lambda: list(map(bool, blocks.lookup(keys).tiers)) == stored)

    @rule(node=nodes, tenant=tenants, size=sizes, keys=batches, how=st.sampled_from("udpn"))
    def move(self, node, tenant, size, keys, how):
        blocks = self.blocks(node, tenant, size)
        call = {"u": blocks.promote, "d": blocks.demote, "p": blocks.pin, "n": blocks.unpin}[how]
        with suppress(Refused):  # past the share for pins
            assert call(keys) <= sum((tenant, size, key) in self.content for key in keys)

    @rule(node=nodes, tenant=tenants, size=st.none() | sizes)
    def purge(self, node, tenant, size):
        self.blocks(node, tenant, size).purge() if size else self.clients[
            node, tenant
        ].purge_tenant()
        self.content = {
            (whose, its_size, key): data
            for (whose, its_size, key), data in self.content.items()
            if whose != tenant or size not in (None, its_size)
        }

    @rule(tenant=tenants, size=sizes, keys=chains)
    def both_nodes_locate_alike(self, tenant, size, keys):
        def view(node):
            found = self.blocks(node, tenant, size).locate(keys)
            return sorted((each.node, each.tier, each.prefix) for each in found)

        if "shared_url" not in self.daemons["a"].settings:  # which only a node's own answer counts
            eventually(lambda: view("a") == view("b"))

    @precondition(lambda self: self.faults < 2 and len(self.content) > 12)
    @rule(node=nodes, purged=st.none() | tenants, index_too=st.booleans())
    def crash(self, node, purged, index_too):
        self.faults += 1
        self.until_written(node)
        self.daemons[node].kill()
        if purged:
            self.purge(NODES.replace(node, ""), purged, None)
        if index_too:
            self.fleet.index.client.flushall()
            eventually(lambda: self.fleet.index.client.keys("*:generations"))
        self.daemons[node].start()
        for tenant in TENANTS:
            eventually(lambda: self.clients[node, tenant].connected)  # noqa: B023

    @invariant()
    def no_node_holds_what_the_dictionary_lacks(self):
        for (_, tenant), client in self.clients.items():
            in_ram = 0
            for event in client.watch():
                if event.kind == event.KIND_SYNCED:
                    break
                size = event.namespace.block_bytes
                assert all((tenant, size, key) in self.content for key in event.keys)
                in_ram += len(event.keys) * size * (event.tier == pb.TIER_RAM)
            assert in_ram <= (ACME_RAM if tenant == "acme" else RAM)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("with_shared", [False, True])
def test_fleet_behaves_like_one_dictionary(fleet, volume, tmp_path, with_shared):
    for tenant in TENANTS:
        (tmp_path / tenant).write_text(f"{tenant}'s")
    given = {
        "ram_size": f"{RAM}B",
        "disk_size": "32Mi",
        "cluster_lease": "2s",
        "tenants": f"{{acme: {{token_file: {tmp_path}/acme, ram_quota: {ACME_RAM}B}}, "
        f"zed: {{token_file: {tmp_path}/zed}}}}",
    }
    if with_shared:
        given |= {"shared_url": volume.path.as_uri(), "shared_size": "64Mi"}
    daemons, chance = {node: fleet.node(node, **given) for node in NODES}, random.Random(0)
    daemons["a"].client(tenant="zed", token="zed's").purge_tenant()  # so the index has a generation
    run_state_machine_as_test(
        lambda: TwoNodes(fleet, daemons, chance),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=8,
            stateful_step_count=50,
            phases=[Phase.generate],  # shrinking would restart the daemons for minutes
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert sum(each.metric("corrupt_blocks_total") for each in daemons.values()) == 0
