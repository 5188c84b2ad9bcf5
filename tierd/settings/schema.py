"""Declares every setting, with its default, its parser and its help.

The flags of `tierd serve`, the `TIERD_*` variables and docs/settings.md are made from this file.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from operator import attrgetter
from os.path import realpath
from pathlib import Path
from socket import gethostname
from typing import Any, NamedTuple

from tierd.core.errors import StartError
from tierd.core.units import Address, parse_address, parse_duration
from tierd.settings.fields import (
    Choice,
    count,
    optional,
    or_off,
    parse_index_url,
    parse_key_paths,
    parse_lease,
    parse_node_name,
    parse_path,
    parse_paths,
    parse_socket_path,
    parse_switch,
    parse_timeout,
    parse_url,
    setting,
    size_from,
)
from tierd.settings.tenants import TenantSettings, parse_tenants
from tierd.v1 import wire

DEFAULT_HTTP = Address("127.0.0.1", 9470)
_MIN_DRIVE_BYTES = 4 << 20

LISTS = ("disk.path", "encryption.old_key_files")  # These settings take one path, or several.

# A reload changes these settings in place. Read one each time that you use it, and keep no copy.
LIVE = (
    *("flush_timeout", "log_level", "tenants", "admin_token_file", "ram.pin_percent", "ram.hold"),
    *("disk.timeout", "disk.write_budget", "disk.when_behind"),
    *("shared.lookup_timeout", "shared.timeout", "cluster.lookup_timeout", "cluster.timeout"),
)


@dataclass(frozen=True)
class RamSettings:
    """The `ram` section sizes the RAM tier and picks its eviction policy."""

    size: int = setting(
        1 << 30, size_from(1 << 20), "The RAM tier's size, allocated at start. Default: 1Gi."
    )
    path: Path | None = optional(
        parse_path,
        "A folder on tmpfs or hugetlbfs, created if its parent exists. The RAM tier is then a file "
        "there, and keeps its blocks and pins across a clean restart.",
    )
    policy: str = setting(
        "adaptive",
        Choice("adaptive", "lru"),
        "How RAM picks what to evict: adaptive, which learns, or lru. Default: adaptive.",
    )
    refill: bool = setting(
        True,
        parse_switch,
        "Whether a start reads back from disk what RAM held before: on or off. Pinned blocks are "
        "read either way. Default: on.",
    )
    pin_percent: int = setting(
        50, count(0, 100), "The percentage of RAM that pins may take. Default: 50."
    )
    hold: float = setting(
        5.0,
        parse_duration,
        "How long a promoted block stays in RAM for its get. Default: 5s.",
        at_zero="promoted blocks can be evicted before their get",
    )
    copy_threads: int = setting(
        0,
        count(1, 64),
        "Threads that copy to and from clients' shared memory. Default: one per core, up to 4.",
    )


@dataclass(frozen=True)
class DiskSettings:
    """The `disk` section describes the tier on local drives, which is off without a path."""

    path: tuple[Path, ...] | None = optional(
        parse_paths,
        "A folder on a local drive, created if its parent exists. For several drives, repeat the "
        "flag or give a list: `[/mnt/a/tierd, /mnt/b/tierd]`.",
    )
    size: int = setting(
        0,
        size_from(_MIN_DRIVE_BYTES),
        "The total size of all the folders, metadata included. Each gets an equal part. Required "
        "with disk.path.",
    )
    policy: str = setting(
        "adaptive",
        Choice("adaptive", "lru"),
        "How the disk picks what to evict: adaptive, which learns, or lru. Default: adaptive.",
    )
    read_threads: int = setting(4, count(1, 256), "Reads in flight on each drive. Default: 4.")
    timeout: float = setting(
        10.0, parse_timeout, "A read or write this slow marks its drive failed. Default: 10s."
    )
    write_budget: int | None = optional(
        size_from(1 << 20),
        "The most bytes to write in a day. To stay within it, the daemon skips the blocks least "
        "likely to be reused.",
    )
    when_behind: str = setting(
        "wait",
        Choice("wait", "skip"),
        "What to do when the disk falls behind: wait, which delays puts, or skip, which leaves "
        "out the blocks least likely to be reused. Default: wait.",
    )


@dataclass(frozen=True)
class SharedSettings:
    """The `shared` section describes the store that all nodes see, which is off without a URL."""

    url: str | None = optional(
        parse_url,
        "A store that all nodes see: file:///mnt/kv, s3://bucket/prefix or valkey://host:6379.",
    )
    size: int = setting(
        0, size_from(4 << 20), "The total size for all nodes together. Required with shared.url."
    )
    lookup_timeout: float = setting(
        0.25,
        parse_duration,
        "How long a lookup waits for each answer from the shared tier, before the rest of its "
        "keys are misses. Default: 250ms.",
        at_zero="no lookup waits for the shared tier, so its blocks are misses",
    )
    timeout: float = setting(
        10.0, parse_timeout, "A call this slow marks the shared tier failed. Default: 10s."
    )


@dataclass(frozen=True)
class IndexSettings:
    """The `index` section bounds the node's index of blocks."""

    max_blocks: int = setting(
        0,
        count(64, 1 << 30),
        "The most blocks on all of this node's tiers, gpu included. "
        "Default: 16 million, or what the container's memory limit leaves room for.",
    )


@dataclass(frozen=True)
class RecordSettings:
    """The `record` section has the daemon write a trace of its requests."""

    path: Path | None = optional(
        parse_path,
        "A file to append a request trace to, for tierd replay: salted ids, and no tokens.",
    )
    size: int = setting(
        1 << 30, size_from(1 << 10), "Recording stops when the file is this large. Default: 1Gi."
    )
    block_tokens: int = setting(
        16,
        count(1, 1 << 20),
        "The tokens in a block, as the trace states it to tierd replay. Default: 16.",
    )


@dataclass(frozen=True)
class ClusterSettings:
    """The `cluster` section joins the daemon to a fleet. By default it knows of no other node."""

    node: str = setting(gethostname(), parse_node_name, "This node's name. Default: the host name.")
    index: str | None = optional(
        parse_index_url,
        "The fleet index, a Valkey or Redis server or cluster: valkey://[USER:PASSWORD@]HOST:PORT, "
        "or valkeys:// for TLS.",
    )
    lease: float = setting(
        10.0, parse_lease, "How long the index lists a node that has gone silent. Default: 10s."
    )
    listen: Address | None = optional(
        parse_address, "HOST:PORT at which other nodes read this one's blocks."
    )
    advertise: Address | None = optional(
        parse_address, "HOST:PORT that other nodes dial.", "cluster.listen"
    )
    secret_file: Path | None = optional(
        parse_path,
        "A file with the secret that all nodes share. A node needs it to read from peers and to "
        "serve them.",
    )
    tls_cert_file: Path | None = optional(
        parse_path, "This node's certificate, which turns on TLS between peers."
    )
    tls_key_file: Path | None = optional(
        parse_path, "The certificate's private key.", "read from cluster.tls_cert_file"
    )
    tls_ca_file: Path | None = optional(
        parse_path, "The certificate that signed the peers' certificates.", "cluster.tls_cert_file"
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


@dataclass(frozen=True)
class EncryptionSettings:
    """The `encryption` section protects what the disk and the shared tier store."""

    key_file: Path | None = optional(
        parse_path,
        "A file with at least 32 random bytes, or their base64. That key encrypts and "
        "authenticates what is written to the disk and the shared tier.",
    )
    old_key_files: tuple[Path, ...] | None = optional(
        parse_key_paths,
        "Files with earlier keys, whose blocks stay readable. For several, repeat the flag or "
        "give a list.",
        "none",
    )
    refuse_clear_text: bool = setting(
        False,
        parse_switch,
        "Whether blocks that are stored without encryption are misses: on or off. Only then is a "
        "forged block sure to be a miss. Default: off.",
    )

    def __post_init__(self) -> None:
        if self.refuse_clear_text and not self.key_file:
            raise StartError(
                "encryption.refuse_clear_text is on but encryption.key_file is not set, so the "
                "daemon would refuse all that it writes"
            )


@dataclass(frozen=True)
class TlsSettings:
    """The `tls` section protects gRPC over TCP. The daemon reads changed files with no restart."""

    cert_file: Path | None = optional(
        parse_path, "The daemon's certificate chain, which turns on TLS for gRPC over TCP."
    )
    key_file: Path | None = optional(
        parse_path, "The certificate's private key.", "read from tls.cert_file"
    )
    client_ca_file: Path | None = optional(
        parse_path, "Each client over TCP must show a certificate that one of these has signed."
    )

    def __post_init__(self) -> None:
        for name in ("key_file", "client_ca_file"):
            if getattr(self, name) and not self.cert_file:
                raise StartError(f"tls.{name} is set but tls.cert_file is not: TLS would stay off")


@dataclass(frozen=True)
class Settings:
    """All of a daemon's settings. Creating it refuses settings that contradict each other."""

    socket: Path = setting(
        Path(wire.default_socket()),
        parse_socket_path,
        "The path of the Unix socket that clients connect to. Default: /tmp/tierd-UID/tierd.sock.",
    )
    grpc: Address | None = optional(parse_address, "HOST:PORT for gRPC over TCP.")
    http: Address | None = setting(
        DEFAULT_HTTP,
        or_off(parse_address),
        "HOST:PORT for /metrics, /healthz and /readyz, or off. Default: 127.0.0.1:9470, if free.",
    )
    flush_timeout: float = setting(
        20.0,
        parse_duration,
        "How long the daemon keeps writing blocks after SIGTERM. Default: 20s.",
        at_zero="SIGTERM drops the blocks that are not yet written",
    )
    log_level: str = setting(
        "info",
        Choice("debug", "info", "warning", "error"),
        "One of debug, info, warning and error. Default: info.",
    )
    tenants: tuple[TenantSettings, ...] = setting(
        (),
        parse_tenants,
        "A YAML mapping of each tenant's name to its token_file, and optionally its ram_quota and "
        "disk_quota. Default: none, so there is no authentication and callers name their tenant.",
    )
    admin_token_file: Path | None = optional(
        parse_path,
        "A file with a token that can act as any tenant and see all of them. It needs the setting "
        "tenants.",
    )
    ram: RamSettings = RamSettings()
    disk: DiskSettings = DiskSettings()
    shared: SharedSettings = SharedSettings()
    index: IndexSettings = IndexSettings()
    record: RecordSettings = RecordSettings()
    cluster: ClusterSettings = ClusterSettings()
    encryption: EncryptionSettings = EncryptionSettings()
    tls: TlsSettings = TlsSettings()

    def __post_init__(self) -> None:
        if self.disk.path and not self.disk.size:
            raise StartError("disk.path is set but disk.size is not: give a size, such as 500Gi")
        if self.disk.size and not self.disk.path:
            raise StartError("disk.size is set but disk.path is not: give a folder for the blocks")
        if self.disk.path and self.disk.size < len(self.disk.path) * _MIN_DRIVE_BYTES:
            raise StartError("disk.size is the total of all drives: give at least 4Mi for each")
        if self.admin_token_file and not self.tenants:
            raise StartError(
                "admin_token_file is set but tenants is not, so it would guard nothing"
            )
        if bool(self.shared.url) != bool(self.shared.size):
            raise StartError("shared.url and shared.size go together: set both, or neither")
        if self.ram.path and Path(realpath(self.ram.path)).is_relative_to(
            realpath(self.socket.parent)
        ):
            raise StartError(
                f"ram.path is {self.ram.path}, inside the socket's folder, which engines mount: "
                "choose a folder that they cannot see"
            )

    def differences(self, other: "Settings") -> list[str]:
        """The names of the settings whose values differ."""
        return [name for name in SETTINGS if attrgetter(name)(self) != attrgetter(name)(other)]

    def take_live(self, other: "Settings") -> None:
        """Takes the other's live settings, in place, so that whoever has a section sees them."""
        for name in LIVE:
            section, _, field = name.rpartition(".")
            owner = getattr(self, section) if section else self
            object.__setattr__(owner, field, attrgetter(name)(other))


class Setting(NamedTuple):
    """The description of one setting, from which its flag and its variable follow."""

    name: str  # The name includes the section, as in ram.size.
    parse: Callable[[str], Any]
    help: str
    at_zero: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace(".", "-").replace("_", "-")

    @property
    def variable(self) -> str:
        return "TIERD_" + self.name.replace(".", "_").upper()


def _walk(section: Any, prefix: str = "") -> Iterator[Setting]:
    for item in fields(section):
        if is_dataclass(item.default):
            yield from _walk(item.default, f"{item.name}.")
        else:
            yield Setting(prefix + item.name, **item.metadata)


SETTINGS = {each.name: each for each in _walk(Settings)}
