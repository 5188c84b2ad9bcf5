"""Parses and formats sizes, durations and addresses as people write them."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)")
_SIZES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_DURATIONS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


def parse_size(text: str) -> int:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _SIZES:
        raise ValueError("a size is a number and a unit, such as 64Gi, 64GiB or 500GB")
    return round(float(match[1]) * _SIZES[match[2]])


def parse_duration(text: str) -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _DURATIONS:
        raise ValueError("a duration is a number and a unit, such as 500ms, 10s or 2m")
    return float(match[1]) * _DURATIONS[match[2]]


def format_size(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{round(size / 1024**power, 2):g}{('B', 'Ki', 'Mi', 'Gi', 'Ti')[power]}"


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{1,5})/*", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise ValueError("an address is HOST:PORT, such as 127.0.0.1:9470 or [::1]:9470")
    return Address(match[1] or match[2], int(match[3]))


def without_secrets(url: str) -> str:
    """Returns the URL without its user, password and query, for logs and messages."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
