"""How a setting is declared, and the parsers of its text. They raise ValueError."""

import os
from collections.abc import Callable
from dataclasses import field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from tierd.core.units import format_size, parse_duration, parse_size

MAX_DRIVES = 64
_OFF = ("off", "false")


def setting(default: Any, parse: Callable[[str], Any], help: str, at_zero: str = "") -> Any:
    """`at_zero` is what a duration of zero leads to, for a warning."""
    return field(default=default, metadata={"parse": parse, "help": help, "at_zero": at_zero})


def is_blank(text: str) -> bool:
    """Whether this is what a template leaves where it has no value. It counts as left out."""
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
    """Zero passes, for `load` to replace with the default."""
    if 0 < (seconds := parse_duration(text)) < 0.1:
        raise ValueError("it must be at least 100ms")
    return seconds


def choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"it must be one of: {', '.join(choices)}")
        return text.lower()

    return parse


def or_off(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() in _OFF else parse(text)


def parse_path(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()


def parse_paths(text: str) -> tuple[Path, ...]:
    """One path, whatever commas or colons it holds, or a YAML list."""
    if not text.startswith("["):
        return (parse_path(text),)
    try:
        root = yaml.compose(text, yaml.SafeLoader)  # which leaves every item as text
    except (yaml.YAMLError, RecursionError):
        root = None
    if not root or not all(isinstance(each, yaml.ScalarNode) for each in root.value):
        raise ValueError("write one folder, or a list such as [/mnt/a/tierd, /mnt/b/tierd]")
    items = [each.value.strip() for each in root.value if not is_blank_node(each)]
    if not 1 <= len(items) <= MAX_DRIVES:
        raise ValueError(f"list from 1 to {MAX_DRIVES} folders, or set it to off")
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
