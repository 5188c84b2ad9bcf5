"""The `cluster` settings. With none set, a daemon knows of no other."""

import socket
from dataclasses import dataclass
from pathlib import Path

from tierd.core.errors import StartError
from tierd.core.units import Address, parse_address, parse_duration
from tierd.settings.fields import or_off, parse_path, parse_timeout, setting
from tierd.v1 import wire


def _index_url(text: str) -> str:
    if text.partition("://")[0].lower() not in ("valkey", "valkeys", "redis", "rediss"):
        raise ValueError("it must be a URL such as valkey://index:6379, or valkeys:// for TLS")
    return text


def _name(text: str) -> str:
    if len(text.encode()) > wire.MAX_LABEL_BYTES:
        raise ValueError(f"it must have at most {wire.MAX_LABEL_BYTES} bytes")
    return text


def _lease(text: str) -> float:
    if not 1 <= (seconds := parse_duration(text)) <= 3600:
        raise ValueError("it must be from 1s to 1h")
    return seconds


@dataclass(frozen=True)
class ClusterSettings:
    node: str = setting(socket.gethostname(), _name, "This node's name. Default: the host name.")
    index: str | None = setting(
        None,
        or_off(_index_url),
        "The fleet index, a Valkey or Redis server or cluster: valkey://[USER:PASSWORD@]HOST:PORT, "
        "or valkeys:// for TLS. Default: off.",
    )
    lease: float = setting(
        10.0, _lease, "How long the index lists a node that has gone silent. Default: 10s."
    )
    listen: Address | None = setting(
        None,
        or_off(parse_address),
        "HOST:PORT at which other nodes read this one's blocks. Default: off.",
    )
    advertise: Address | None = setting(
        None, or_off(parse_address), "HOST:PORT that they dial for it. Default: cluster.listen."
    )
    secret_file: Path | None = setting(
        None,
        or_off(parse_path),
        "The secret that all nodes share. Reading from peers and serving them both need it. "
        "Default: off.",
    )
    tls_cert_file: Path | None = setting(
        None,
        or_off(parse_path),
        "This node's certificate, which turns on TLS between peers. Default: off.",
    )
    tls_key_file: Path | None = setting(
        None, or_off(parse_path), "Its key. Default: in cluster.tls_cert_file."
    )
    tls_ca_file: Path | None = setting(
        None,
        or_off(parse_path),
        "Who signed the peers' certificates. Default: cluster.tls_cert_file.",
    )
    lookup_timeout: float = setting(
        0.25,
        parse_timeout,
        "How long a call waits for each answer of the index or of a peer. Default: 250ms.",
    )
    timeout: float = setting(
        2.0, parse_timeout, "A peer or index that is this slow counts as failed. Default: 2s."
    )

    def __post_init__(self) -> None:
        for name, needed, why in (
            ("listen", "secret_file", "peers must prove that they belong to the fleet"),
            ("advertise", "listen", "nothing would answer there"),
            ("tls_key_file", "tls_cert_file", "TLS would stay off"),
            ("tls_ca_file", "tls_cert_file", "TLS would stay off"),
        ):
            if getattr(self, name) and not getattr(self, needed):
                raise StartError(f"cluster.{name} is set but cluster.{needed} is not: {why}")
        if self.advertise and (self.advertise.is_wildcard or not self.advertise.port):
            raise StartError(
                f"cluster.advertise is {self.advertise}, which other nodes cannot dial: "
                "give this node's own address and port"
            )
