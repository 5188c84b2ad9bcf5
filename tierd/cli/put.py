import argparse
import sys
from pathlib import Path

from tierd.cli import arguments, output
from tierd_client import InvalidArgument


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_keys(parser)
    parser.add_argument("--file", "-f", help="the blocks, back to back (default: standard input)")
    parser.add_argument("--parent", help="the key before the first")


def run(args: argparse.Namespace) -> None:
    keys, parent = arguments.keys(args), args.parent and arguments.key(args.parent)
    data = sys.stdin.buffer.read() if args.file in (None, "-") else Path(args.file).read_bytes()
    if args.block_bytes is None and (not data or len(data) % len(keys)):
        raise InvalidArgument(f"{len(data)} bytes do not make {len(keys)} blocks of one size")
    size = len(data) // len(keys) if args.block_bytes is None else args.block_bytes
    with arguments.connect(args) as client:
        count = client.namespace(args.namespace, size).put(keys, data, parent)
    output.report(args, {"count": count}, f"stored {count} blocks of {size} bytes")
