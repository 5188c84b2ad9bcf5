"""The commands that act on blocks: put, get, lookup, promote, locate and purge."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np

from tierd.cli import arguments, output
from tierd.cli.parsing import PATH, command, parsed
from tierd_client import Blocks, InvalidArgument

_KEYS_HELP = "Each KEY is 32 to 128 hex digits. The head of the chain comes first."


def _namespace_options(required: bool) -> list[click.Option]:
    return [
        click.Option(["--namespace", "-n"], required=required, help="the namespace's name"),
        click.Option(
            ["--block-bytes"],
            type=parsed(arguments.parse_bytes, "size"),
            help="such as 2Mi (default: that of the stored namespace)",
        ),
        *arguments.connection(),
    ]


_CHAIN = (
    click.Argument(["key"], nargs=-1),
    click.Option(["--keys-file"], type=PATH, help="a file of keys, one to a line"),
    *_namespace_options(required=True),
)


@command(*_CHAIN, epilog=_KEYS_HELP)
@click.option("--file", "-f", type=PATH, help="the blocks, back to back (default: standard input)")
@click.option("--parent", metavar="KEY", help="the key before the first")
def put(file: str | None, parent: str | None, as_json: bool, **chain: Any) -> None:
    keys, parent_key = _pop_keys(chain), _parse_key(parent) if parent else None
    data = sys.stdin.buffer.read() if file is None or file == "-" else Path(file).read_bytes()
    if chain["block_bytes"] is None:
        if not data or len(data) % len(keys):
            raise InvalidArgument(f"{len(data)} bytes do not make {len(keys)} blocks of one size")
        chain["block_bytes"] = len(data) // len(keys)
    with _open(**chain) as blocks:
        count = blocks.put(keys, data, parent_key)
    output.report(as_json, {"count": count}, f"stored {count} blocks of {blocks.block_bytes} bytes")


@command(
    *_CHAIN,
    epilog=f"{_KEYS_HELP} "
    "It writes the blocks up to the first miss, and exits with 1 if there is one.",
)
@click.option(
    "--file", "-f", type=PATH, default="-", help="where the blocks go (default: standard output)"
)
def get(file: str, as_json: bool, **chain: Any) -> int:
    keys = _pop_keys(chain)
    with _open(**chain) as blocks:
        data = np.empty(blocks.lookup(keys).prefix * blocks.block_bytes, np.uint8)
        count = blocks.get(keys[: len(data) // blocks.block_bytes], data)
    loaded, piped = data[: count * blocks.block_bytes].data, file == "-"
    if piped:
        sys.stdout.buffer.write(loaded)
    elif count:  # A miss leaves an existing file alone.
        Path(file).write_bytes(loaded)
    text = f"loaded {count} of {len(keys)} blocks"
    output.report(as_json, {"count": count}, text, sys.stderr if piped else None)
    return int(count < len(keys))


@command(*_CHAIN, epilog=_KEYS_HELP)
def lookup(as_json: bool, **chain: Any) -> None:
    keys = _pop_keys(chain)
    with _open(**chain) as blocks:
        found = blocks.lookup(keys)
    rows = [(key.hex(), tier or "miss") for key, tier in zip(keys, found.tiers)]
    summary = f"the first {found.prefix} would load in about {found.load_seconds * 1000:.1f} ms"
    output.report(as_json, found._asdict(), f"{output.table(('KEY', 'TIER'), rows)}\n{summary}")


@command(*_CHAIN, epilog=_KEYS_HELP)
def promote(as_json: bool, **chain: Any) -> None:
    keys = _pop_keys(chain)
    with _open(**chain) as blocks:
        count = blocks.promote(keys)
    output.report(as_json, {"count": count}, f"the first {count} of {len(keys)} blocks are in RAM")


@command(*_CHAIN, epilog=_KEYS_HELP)
def locate(as_json: bool, **chain: Any) -> None:
    keys = _pop_keys(chain)
    with _open(**chain) as blocks:
        holders = blocks.locate(keys)
    rows = [(each.node, each.pod, each.tier, each.prefix, each.address) for each in holders]
    text = output.table(("NODE", "POD", "TIER", "PREFIX", "ADDRESS"), rows)
    data = {"holders": [holder._asdict() for holder in holders]}
    output.report(as_json, data, text if holders else "nobody holds the first key")


@command(*_namespace_options(required=False))
@click.option("--whole-tenant", is_flag=True, help="instead of one namespace")
def purge(
    namespace: str | None, block_bytes: int | None, whole_tenant: bool, as_json: bool, **daemon: Any
) -> None:
    if whole_tenant == (namespace is not None):
        raise InvalidArgument("give either --namespace or --whole-tenant")
    if namespace is None:
        with arguments.connect(**daemon) as client:
            count = client.purge_tenant()
    else:
        with _open(namespace, block_bytes, **daemon) as blocks:
            count = blocks.purge()
    data, text = {"count": int(count)}, f"purged {count} blocks"
    if behind := count.nodes_behind:
        data["nodes_behind"] = behind
        text += f"\nnodes that have not confirmed it yet: {behind}; purge again to check"
    output.report(as_json, data, text)


@contextmanager
def _open(namespace: str, block_bytes: int | None, **daemon: Any) -> Iterator[Blocks]:
    """Connects, and opens the namespace. With no block size, it uses the one that is stored."""
    with arguments.connect(**daemon) as client:
        if block_bytes is None:
            stored = [each.namespace for each in client.status().namespaces]
            sizes = [each.block_bytes for each in stored if each.name == namespace]
            if len(sizes) != 1:
                found = f"has the block sizes {sizes}" if sizes else "holds no blocks"
                raise InvalidArgument(f"the namespace {namespace!r} {found}: give --block-bytes")
            block_bytes = sizes[0]
        yield client.namespace(namespace, block_bytes)


def _pop_keys(chain: dict[str, Any]) -> list[bytes]:
    """Takes KEY and --keys-file out of a command's parameters, which leaves those of `_open`."""
    keys = [_parse_key(text) for text in chain.pop("key")]
    if (name := chain.pop("keys_file")) is not None:
        lines = (path := Path(name)).read_text("utf-8-sig", "replace").splitlines()
        for number, line in enumerate(lines, start=1):
            if line.strip():
                keys.append(_parse_key(line, f"{path}, line {number}: "))
    if not keys:
        raise InvalidArgument("give at least one key, or --keys-file")
    return keys


def _parse_key(text: str, where: str = "") -> bytes:
    try:
        if 16 <= len(found := bytes.fromhex(text)) <= 64:
            return found
    except ValueError:
        pass
    raise InvalidArgument(f"{where}{text[:140]!r} is not a key: a key is 32 to 128 hex digits")
