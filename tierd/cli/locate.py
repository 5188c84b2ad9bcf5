import argparse

from tierd.cli import arguments, output

configure = arguments.add_keys


def run(args: argparse.Namespace) -> None:
    keys = arguments.keys(args)
    with arguments.connect(args) as client:
        holders = arguments.blocks(client, args).locate(keys)
    rows = [(each.node, each.pod, each.tier, each.prefix, each.address) for each in holders]
    text = output.table(("NODE", "POD", "TIER", "PREFIX", "ADDRESS"), rows)
    data = {"holders": [holder._asdict() for holder in holders]}
    output.report(args, data, text if holders else "nobody holds the first key")
