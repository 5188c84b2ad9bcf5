import argparse

from tierd.cli import arguments, output

configure = arguments.add_keys


def run(args: argparse.Namespace) -> None:
    keys = arguments.keys(args)
    with arguments.connect(args) as client:
        count = arguments.blocks(client, args).promote(keys)
    output.report(args, {"count": count}, f"the first {count} of {len(keys)} blocks are in RAM")
