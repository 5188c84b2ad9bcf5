"""Checks an engine's version, and the options that its extra config gives to tierd."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from importlib.metadata import version
from typing import Any, Self

from tierd_client.client import Client
from tierd_client.errors import InvalidArgument, Unsupported

MAX_CHUNK_TOKENS = 256  # A hit is whole chunks, so a small model must not get long ones.
_BLANK = (None, "")  # A template leaves these where it has no value. They count as left out.
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", float: "a number"}


@dataclass(frozen=True)
class EngineSettings:
    """The options that every engine adapter has. An adapter adds its own in a subclass."""

    address: str = ""
    tenant: str = ""
    weights_id: str = ""
    timeout: float = 5.0
    lookup_timeout: float = 0.5
    prefill_tokens_per_second: float = 0.0
    chunk_bytes: int = 2 << 20
    ca_file: str = ""
    cert_file: str = ""
    key_file: str = ""
    server_name: str = ""

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str, ignore: Collection[str] = ()) -> Self:
        defaults = {field.name: field.default for field in fields(cls)}
        ours = {name: value for name, value in given.items() if name not in ignore}
        for name, value in ours.items():
            if name not in defaults:
                near = difflib.get_close_matches(name, [*defaults, *ignore], 1)
                advice = f"did you mean {near[0]}?" if near else f"it knows {', '.join(defaults)}"
                raise InvalidArgument(f"tierd has no option {name} in {where}: {advice}")
            if value not in _BLANK and (problem := _problem(value, defaults[name])):
                raise InvalidArgument(f"{name} in {where} is {value!r}; it must be {problem}")
        return cls(**{name: value for name, value in ours.items() if value not in _BLANK})

    def client(self) -> Client:
        return Client(
            self.address,
            tenant=self.tenant,
            timeout=self.timeout,
            ca_file=self.ca_file,
            cert_file=self.cert_file,
            key_file=self.key_file,
            server_name=self.server_name,
        )

    def recomputing_is_sooner(self, tokens: int, load_seconds: float) -> bool:
        return 0 < tokens < load_seconds * self.prefill_tokens_per_second


def _problem(value: Any, default: Any) -> str:
    kind = type(default)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        return _KINDS[kind]
    if kind in (int, float) and not (0 < value < math.inf or value == default):
        return "above 0"
    return ""


def require(engine: str, *series: str) -> None:
    """Refuses other releases of an engine, whose plug-in interface changes with each minor one."""
    if not (installed := version(engine)).startswith(tuple(f"{each}." for each in series)):
        known = " or ".join(f"{each}.x" for each in series)
        raise Unsupported(
            f"this tierd_client works with {engine} {known}, but {installed} is installed: "
            f"install {engine} {series[-1]}.x, or the tierd release made for {installed}"
        )
