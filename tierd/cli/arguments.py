"""The arguments that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tierd.core.units import parse_duration, parse_size
from tierd.settings.fields import is_blank
from tierd.v1 import wire
from tierd_client import Blocks, Client, InvalidArgument

T = TypeVar("T")


def _argument(parse: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return checked


size = _argument(parse_size)
duration = _argument(parse_duration)
_bytes = _argument(lambda text: int(text) if text.isdecimal() else parse_size(text))


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_connection(parser: argparse.ArgumentParser, timeout: int = 30) -> None:
    parser.add_argument(
        "--address",
        "--socket",
        help="unix:///path or HOST:PORT (default: $TIERD_ADDRESS, $TIERD_SOCKET or per user)",
    )
    parser.add_argument("--tenant", help="default: $TIERD_TENANT or default")
    parser.add_argument("--pod", help="default: $TIERD_POD or the host name")
    parser.add_argument("--timeout", type=duration, default=timeout, help=f"default: {timeout}s")
    add_json(parser)


def add_namespace(parser: argparse.ArgumentParser, required: bool = True) -> None:
    add_connection(parser)
    parser.add_argument("--namespace", "-n", required=required, help="the namespace's name")
    parser.add_argument(
        "--block-bytes", type=_bytes, help="such as 2Mi (default: that of the stored namespace)"
    )


def add_keys(parser: argparse.ArgumentParser) -> None:
    add_namespace(parser)
    parser.add_argument("keys", nargs="*", metavar="KEY", help="32 to 128 hex digits, head first")
    parser.add_argument("--keys-file", type=Path, help="a file of keys, one to a line")


def connect(args: argparse.Namespace) -> Client:
    """Reads an address as the daemon reads its `socket`, so that one value serves both."""
    given = args.address or "", *(os.getenv(f"TIERD_{name}", "") for name in ("ADDRESS", "SOCKET"))
    address = next((text.strip() for text in given if not is_blank(text)), wire.default_socket())
    address = os.path.expanduser(address).rstrip("/") or address
    return Client(address, args.pod, args.tenant, timeout=args.timeout)


def blocks(client: Client, args: argparse.Namespace) -> Blocks:
    if args.block_bytes is not None:
        return client.namespace(args.namespace, args.block_bytes)
    stored = [each.namespace for each in client.status().namespaces]
    sizes = [each.block_bytes for each in stored if each.name == args.namespace]
    if len(sizes) != 1:
        found = f"has the block sizes {sizes}" if sizes else "holds no blocks"
        raise InvalidArgument(f"the namespace {args.namespace!r} {found}: give --block-bytes")
    return client.namespace(args.namespace, sizes[0])


def keys(args: argparse.Namespace) -> list[bytes]:
    found = [key(text) for text in args.keys]
    if args.keys_file:
        lines = args.keys_file.read_text("utf-8-sig", "replace").splitlines()
        for number, line in enumerate(lines, start=1):
            if line.strip():
                found.append(key(line, f"{args.keys_file}, line {number}: "))
    if not found:
        raise InvalidArgument("give at least one key, or --keys-file")
    return found


def key(text: str, where: str = "") -> bytes:
    try:
        if 16 <= len(found := bytes.fromhex(text)) <= 64:
            return found
    except ValueError:
        pass
    raise InvalidArgument(f"{where}{text[:140]!r} is not a key: a key is 32 to 128 hex digits")
