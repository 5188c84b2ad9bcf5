"""Every setting, with its default and its help. Flags, variables and the docs follow from it."""

import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tierd.errors import StartError
from tierd.settings.tenants import TenantSettings, parse_tenants
from tierd.units import Address, format_size, parse_address, parse_duration, parse_size
from tierd.v1 import wire

DEFAULT_HTTP = Address("127.0.0.1", 9470)


def _setting(default: Any, parse: Callable[[str], Any], help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": help})


def _size(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not least <= (size := parse_size(text)) <= 1 << 50:
            raise ValueError(f"it must be from {format_size(least)} to 1Pi")
        return size

    return parse


def _count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"it must be a whole number from {least} to {most}")
        return int(text)

    return parse


def _timeout(text: str) -> float:
    if (seconds := parse_duration(text)) < 0.1:
        raise ValueError("it must be at least 100ms")
    return seconds


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"it must be one of: {', '.join(choices)}")
        return text.lower()

    return parse


def _or_off(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in ("off", "false") else parse(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def _url(text: str) -> str:
    if not urlsplit(text).scheme:
        raise ValueError("it must be a URL, such as file:///mnt/kv")
    return text


def _socket(text: str) -> Path:
    return _path(text.removeprefix("unix://"))


@dataclass(frozen=True)
class RamSettings:
    size: int = _setting(1 << 30, _size(1 << 20), "The RAM tier, allocated at start. Default: 1Gi.")
    policy: str = _setting(
        "adaptive",
        _choice("adaptive", "lru"),
        "How RAM picks what to evict: adaptive, which learns, or lru. Default: adaptive.",
    )
    pin_percent: int = _setting(50, _count(0, 100), "The share that pins may take. Default: 50.")
    hold: float = _setting(
        5.0, parse_duration, "How long promoted blocks wait in RAM for their get. Default: 5s."
    )
    copy_threads: int = _setting(
        0,
        _count(1, 64),
        "Threads that copy to and from host windows. Default: one per core, up to 4.",
    )


@dataclass(frozen=True)
class DiskSettings:
    path: Path | None = _setting(
        None,
        _or_off(_path),
        "A folder on a local disk, created if its parent exists. Default: off.",
    )
    size: int = _setting(
        0, _size(4 << 20), "The most that the folder takes, metadata included. Needed with a path."
    )
    read_threads: int = _setting(4, _count(1, 256), "Reads in flight at once. Default: 4.")
    timeout: float = _setting(
        10.0, _timeout, "A read or write this slow marks the disk failed. Default: 10s."
    )
    write_budget: int | None = _setting(
        None,
        _or_off(_size(1 << 20)),
        "The most to write in a day, skipping blocks least likely to return. Default: off.",
    )
    when_behind: str = _setting(
        "wait",
        _choice("wait", "skip"),
        "When the disk falls behind, puts wait, or it skips the blocks least likely to return. "
        "Default: wait.",
    )


@dataclass(frozen=True)
class SharedSettings:
    url: str | None = _setting(
        None, _or_off(_url), "A store that all nodes see, such as file:///mnt/kv. Default: off."
    )
    size: int = _setting(
        0, _size(4 << 20), "The most that all nodes together keep there. Needed with a URL."
    )
    lookup_timeout: float = _setting(
        0.25, parse_duration, "How long a lookup waits for it, before a miss. Default: 250ms."
    )
    timeout: float = _setting(
        10.0, _timeout, "A call this slow marks the shared tier failed. Default: 10s."
    )


@dataclass(frozen=True)
class IndexSettings:
    max_blocks: int = _setting(
        0,
        _count(64, 1 << 30),
        "The most blocks on all of this node's tiers, gpu included. "
        "Default: 16 million, or what the container's memory limit leaves room for.",
    )


@dataclass(frozen=True)
class RecordSettings:
    path: Path | None = _setting(
        None,
        _or_off(_path),
        "A file to append a request trace to, for tierd replay: salted ids, and no tokens. "
        "Default: off.",
    )
    size: int = _setting(
        1 << 30, _size(1 << 10), "Recording stops when the file is this large. Default: 1Gi."
    )
    block_tokens: int = _setting(
        16, _count(1, 1 << 20), "The tokens in a block, which the trace states. Default: 16."
    )


@dataclass(frozen=True)
class ClusterSettings:
    node: str = _setting(socket.gethostname(), str, "This node's name. Default: the host name.")


@dataclass(frozen=True)
class Settings:
    socket: Path = _setting(
        Path(wire.default_socket()),
        _socket,
        "The gRPC Unix socket. Default: /tmp/tierd-UID/tierd.sock.",
    )
    grpc: Address | None = _setting(
        None, _or_off(parse_address), "HOST:PORT for gRPC over TCP. Default: off."
    )
    http: Address | None = _setting(
        DEFAULT_HTTP,
        _or_off(parse_address),
        "HOST:PORT for /metrics, /healthz and /readyz, or off. Default: 127.0.0.1:9470, if free.",
    )
    flush_timeout: float = _setting(
        20.0, parse_duration, "How long SIGTERM waits for unwritten blocks. Default: 20s."
    )
    log_level: str = _setting(
        "info",
        _choice("debug", "info", "warning", "error"),
        "One of debug, info, warning and error. Default: info.",
    )
    tenants: tuple[TenantSettings, ...] = _setting(
        (),
        parse_tenants,
        "A YAML mapping of each tenant's name to its token_file, and optionally its ram_quota and "
        "disk_quota. Default: none, so there is no authentication and callers name their tenant.",
    )
    admin_token_file: Path | None = _setting(
        None, _or_off(_path), "With tenants: a token that acts as any, and sees all. Default: off."
    )
    ram: RamSettings = RamSettings()
    disk: DiskSettings = DiskSettings()
    shared: SharedSettings = SharedSettings()
    index: IndexSettings = IndexSettings()
    record: RecordSettings = RecordSettings()
    cluster: ClusterSettings = ClusterSettings()

    def __post_init__(self) -> None:
        if self.disk.path and not self.disk.size:
            raise StartError("disk.path is set but disk.size is not: give a size, such as 500Gi")
        if self.disk.size and not self.disk.path:
            raise StartError("disk.size is set but disk.path is not: give a folder for the blocks")
        if self.admin_token_file and not self.tenants:
            raise StartError(
                "admin_token_file is set but tenants is not, so it would guard nothing"
            )
        if bool(self.shared.url) != bool(self.shared.size):
            raise StartError("shared.url and shared.size go together: set both, or neither")


class Setting(NamedTuple):
    name: str  # such as ram.size
    parse: Callable[[str], Any]
    help: str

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
            yield Setting(prefix + item.name, item.metadata["parse"], item.metadata["help"])


SETTINGS = {setting.name: setting for setting in _walk(Settings)}
