"""Daemons that share a fleet index and a secret."""

import numpy as np

from tests.support.daemon import Daemon, eventually, free_port
from tests.support.data import KI
from tierd.core.blocks import NamespaceId, Tier
from tierd.index.fleet.layout import CHANGE, PARTS, NodeRecord, by_part, fields
from tierd.index.fleet.server import Write


class Fleet:
    def __init__(self, start_daemon, index, folder):
        self._start_daemon, self.index = start_daemon, index
        self.secret = folder / "secret"
        self.secret.write_text("the fleet's secret\n")

    def node(self, name, kind=Daemon, started=True, **settings):
        defaults = {
            "cluster_node": name,
            "cluster_index": self.index.url,
            "cluster_listen": f"127.0.0.1:{free_port()}",
            "cluster_secret_file": self.secret,
            # A loaded test machine can miss the default deadlines.
            "cluster_lookup_timeout": "5s",
            "cluster_timeout": "5s",
        }
        return self._start_daemon(started, kind, **defaults | settings)


def blocks_of(daemon, size=64 * KI, name="m", **options):
    return daemon.client(**options).namespace(name, size)


def holders(blocks, keys, **options):
    return [
        (each.node, each.pod, each.tier, each.prefix) for each in blocks.locate(keys, **options)
    ]


def wait_for_peer(blocks, keys):
    """A peer is asked about all keys once the index lists one, so this waits for the last too."""
    eventually(lambda: blocks.lookup(keys).tiers == ["peer"] * len(keys))
    eventually(lambda: blocks.lookup(keys[-1:]).tiers == ["peer"])


def listed_blocks(server):
    """How many blocks a single server's index has an entry for."""
    names = server.client.keys("tierd:*:blocks")
    return sum(len(field) == 16 for name in names for field in server.client.hkeys(name))


async def hold(server, incarnation, sequence, keys, peer_address=""):
    """Writes to the index as a node with these blocks in RAM would."""
    changes = np.zeros(len(keys), CHANGE)
    changes["field"], changes["held"] = fields(NamespaceId("default", "m", 64 * KI), keys), 1
    changes["holder"] = incarnation, 0, Tier.RAM
    parts = {part: changes[at].tobytes() for part, at in by_part(changes["field"]).items()}
    writes = [Write(part, sequence, parts.get(part, b"")) for part in range(PARTS)]
    record = NodeRecord(f"node-{incarnation}", "", peer_address, {}, [], 0, 0)
    return set(await server.write(incarnation, writes, record))
