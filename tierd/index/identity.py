"""Who this node is, to routers and to other nodes."""

import secrets
import time
from dataclasses import dataclass, field


@dataclass
class Node:
    name: str
    address: str  # of gRPC
    identity: str  # the same after a restart, and no other running daemon's
    peer_address: str = ""
    boot_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.monotonic)
