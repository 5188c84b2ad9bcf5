import argparse

from tierd.cli import arguments, output
from tierd_client import InvalidArgument


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_namespace(parser, required=False)
    parser.add_argument("--whole-tenant", action="store_true", help="instead of one namespace")


def run(args: argparse.Namespace) -> None:
    if args.whole_tenant == (args.namespace is not None):
        raise InvalidArgument("give either --namespace or --whole-tenant")
    with arguments.connect(args) as client:
        count = (
            client.purge_tenant() if args.whole_tenant else arguments.blocks(client, args).purge()
        )
    data, text = {"count": int(count)}, f"purged {count} blocks"
    if behind := count.nodes_behind:
        data["nodes_behind"] = behind
        text += f"\nnodes that have not confirmed it yet: {behind}; purge again to check"
    output.report(args, data, text)
