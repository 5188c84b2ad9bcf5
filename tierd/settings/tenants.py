"""Parses the `tenants` setting, which maps each tenant's name to its token and quotas."""

import difflib
from pathlib import Path
from typing import NamedTuple

import yaml

from tierd.core.units import parse_size
from tierd.settings.fields import is_blank_node, parse_path
from tierd.v1 import wire

MAX_TENANTS = 64
_FIELDS = ("token_file", "ram_quota", "disk_quota")


class TenantSettings(NamedTuple):
    """One listed tenant. Its quotas are in bytes, and None means that it has no quota."""

    name: str
    token_file: Path
    ram_quota: int | None
    disk_quota: int | None


def parse_tenants(text: str) -> tuple[TenantSettings, ...]:
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"broken YAML: {error}") from None
    tenants = _mapping(root, "it", lower_keys=False)
    if len(tenants) > MAX_TENANTS:
        raise ValueError(f"there may be {MAX_TENANTS} tenants, not {len(tenants)}")
    return tuple(_tenant(name, node) for name, node in tenants.items())


def _mapping(node: yaml.Node | None, what: str, lower_keys: bool) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        raise ValueError(f"{what} must be a mapping, as in {{acme: {{token_file: /secrets/acme}}}}")
    found = {}
    for key, value in node.value:
        name = str(key.value).strip().lower() if lower_keys else str(key.value).strip()
        if name in found:
            raise ValueError(f"{what} has {name} twice")
        found[name] = value
    return found


def _tenant(name: str, node: yaml.Node) -> TenantSettings:
    if not (name.isascii() and name.isprintable() and 0 < len(name) <= wire.MAX_LABEL_BYTES):
        raise ValueError(f"the name {name!r} must be 1 to 253 printable ASCII characters")
    nodes = {} if is_blank_node(node) else _mapping(node, name, lower_keys=True)
    given = {key: str(each.value).strip() for key, each in nodes.items() if not is_blank_node(each)}
    for key in nodes.keys() - set(_FIELDS):
        near = difflib.get_close_matches(key, _FIELDS, n=1, cutoff=0)[0]
        raise ValueError(f"unknown setting tenants.{name}.{key}; did you mean {near}?")
    if not given.get("token_file"):
        raise ValueError(f"tenants.{name}.token_file is missing")
    quotas = (_quota(name, key, given) for key in ("ram_quota", "disk_quota"))
    return TenantSettings(name, parse_path(given["token_file"]), *quotas)


def _quota(name: str, key: str, given: dict[str, str]) -> int | None:
    try:
        return parse_size(given[key]) if key in given else None
    except ValueError as error:
        raise ValueError(f"tenants.{name}.{key} is {given[key]!r}: {error}") from None
