import argparse

from tierd.cli import arguments, output

configure = arguments.add_keys


def run(args: argparse.Namespace) -> None:
    keys = arguments.keys(args)
    with arguments.connect(args) as client:
        found = arguments.blocks(client, args).lookup(keys)
    rows = [(key.hex(), tier or "miss") for key, tier in zip(keys, found.tiers)]
    summary = f"the first {found.prefix} would load in about {found.load_seconds * 1000:.1f} ms"
    output.report(args, found._asdict(), f"{output.table(('KEY', 'TIER'), rows)}\n{summary}")
