"""Declares a setting, and parses its text. A parser raises ValueError to say what is wrong."""

import os
from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from tierd.core.units import format_size, parse_duration, parse_size
from tierd.v1 import wire

MAX_DRIVES = 64
MAX_OLD_KEYS = 8
_OFF = ("off", "false")


def setting(default: Any, parse: Callable[[str], Any], help: str, at_zero: str = "") -> Any:
    """Declares a field of a section. If it is set to zero, a warning gives the text `at_zero`."""
    return field(default=default, metadata={"parse": parse, "help": help, "at_zero": at_zero})


def optional(parse: Callable[[str], Any], help: str, default: str = "off") -> Any:
    """Declares a setting that is None when it is left out or set to off."""
    return setting(None, or_off(parse), f"{help} Default: {default}.")


def is_blank(text: str) -> bool:
    """Whether the text is empty or "null", as templates write. It then counts as left out."""
    return text.strip().lower() in ("", "null")


def is_blank_node(node: yaml.Node) -> bool:
    is_scalar = isinstance(node, yaml.ScalarNode)
    return is_scalar and (node.tag.endswith(":null") or is_blank(node.value))


def size_from(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not least <= (size := parse_size(text)) <= 1 << 50:
            raise ValueError(f"it must be from {format_size(least)} to 1Pi")
        return size

    return parse


def count(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ValueError(f"it must be a whole number from {least} to {most}")
        return int(text)

    return parse


def parse_timeout(text: str) -> float:
    """Accepts zero, which `load` replaces with the default."""
    if 0 < (seconds := parse_duration(text)) < 0.1:
        raise ValueError("it must be at least 100ms")
    return seconds


class Choice:
    """A parser that accepts one of a few words, in any case. Shell completion offers the words."""

    def __init__(self, *words: str) -> None:
        self.words = words

    def __call__(self, text: str) -> str:
        if text.lower() not in self.words:
            raise ValueError(f"it must be one of: {', '.join(self.words)}")
        return text.lower()


def or_off(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in _OFF else parse(text)


def parse_switch(text: str) -> bool:
    return Choice("on", "true", *_OFF)(text) not in _OFF


def parse_path(text: str) -> Path:
    if "\0" in text:
        raise ValueError("a path cannot have a NUL character")
    return Path(os.path.expanduser(text)).absolute()


def parse_paths(text: str) -> tuple[Path, ...]:
    return _parse_list(text, "folder", "[/mnt/a/tierd, /mnt/b/tierd]", MAX_DRIVES)


def parse_key_paths(text: str) -> tuple[Path, ...]:
    return _parse_list(text, "file", "[/etc/tierd/a.key, /etc/tierd/b.key]", MAX_OLD_KEYS)


def _parse_list(text: str, noun: str, example: str, most: int) -> tuple[Path, ...]:
    """Reads a YAML list of paths, or else one path, which may contain commas and colons."""
    if not text.startswith("["):
        return (parse_path(text),)
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # Unlike load, it leaves every item as text.
    except (yaml.YAMLError, RecursionError):
        root = None
    if not root or not all(isinstance(each, yaml.ScalarNode) for each in root.value):
        raise ValueError(f"write one {noun}, or a list such as {example}")
    items = [each.value.strip() for each in root.value if not is_blank_node(each)]
    if not 1 <= len(items) <= most:
        raise ValueError(f"list from 1 to {most} {noun}s, or set it to off")
    if any(each.lower() in _OFF for each in items):
        raise ValueError("off cannot be part of a list")
    paths = tuple(map(parse_path, items))
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise ValueError(f"it lists {twice[0]} twice")
    return paths


def parse_url(text: str) -> str:
    if not urlsplit(text).scheme:
        raise ValueError("it must be a URL, such as file:///mnt/kv")
    return text


def parse_socket_path(text: str) -> Path:
    return parse_path(text.removeprefix("unix://"))


def parse_index_url(text: str) -> str:
    if text.partition("://")[0].lower() not in ("valkey", "valkeys", "redis", "rediss"):
        raise ValueError("it must be a URL such as valkey://index:6379, or valkeys:// for TLS")
    return text


def parse_node_name(text: str) -> str:
    if len(text.encode()) > wire.MAX_LABEL_BYTES:
        raise ValueError(f"it must have at most {wire.MAX_LABEL_BYTES} bytes")
    return text


def parse_lease(text: str) -> float:
    if not 1 <= (seconds := parse_duration(text)) <= 3600:
        raise ValueError("it must be from 1s to 1h")
    return seconds
