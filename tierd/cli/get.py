import argparse
import sys
from pathlib import Path

import numpy as np

from tierd.cli import arguments, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It writes the blocks up to the first miss, and exits with 1 if there is one."
    arguments.add_keys(parser)
    parser.add_argument("--file", "-f", help="where the blocks go (default: standard output)")


def run(args: argparse.Namespace) -> int:
    keys = arguments.keys(args)
    with arguments.connect(args) as client:
        blocks = arguments.blocks(client, args)
        data = np.empty(blocks.lookup(keys).prefix * blocks.block_bytes, np.uint8)
        count = blocks.get(keys[: len(data) // blocks.block_bytes], data)
    loaded, piped = data[: count * blocks.block_bytes].data, args.file in (None, "-")
    if piped:
        sys.stdout.buffer.write(loaded)
    elif count:  # a miss leaves an existing file alone
        Path(args.file).write_bytes(loaded)
    text = f"loaded {count} of {len(keys)} blocks"
    output.report(args, {"count": count}, text, sys.stderr if piped else None)
    return int(count < len(keys))
