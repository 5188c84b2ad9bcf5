"""How nodes are described to routers and to each other."""

import secrets
import time
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from tierd.core.blocks import Tier


@dataclass
class NodeIdentity:
    """This daemon's names and addresses."""

    name: str
    address: str  # Where it serves gRPC.
    stable_id: str  # It is the same after a restart, and no other running daemon has it.
    peer_address: str = ""
    boot_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.monotonic)

    @property
    def fleet_id(self) -> str:
        """The fleet index finds this daemon's latest incarnation under this id."""
        return sha256(self.stable_id.encode(errors="replace")).hexdigest()[:20]


class Holder(NamedTuple):
    """A node, or an engine on it, that has the start of a chain. It mirrors the API's Holder."""

    node: str
    address: str
    attached_pods: list[str]
    pod: str
    tier: Tier
    prefix: int
    load_seconds: float
