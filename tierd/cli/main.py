"""The `tierd` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import logging
import os
import sys

from tierd.cli.relaunch import relaunch
from tierd.cli.surroundings import clean_environment
from tierd.core.errors import StartError
from tierd.v1 import wire

COMMANDS = {
    "serve": "run the daemon",
    "status": "show the daemon's tiers, clients and namespaces",
    "top": "watch fill, hit rates, latencies and queues, live",
    "doctor": "check the socket, the node and each transfer mode",
    "demo": "bring a real model's conversation back from RAM and from disk",
    "bench": "measure each path beside the hardware's own speed",
    "replay": "run a request trace through the eviction policies, to size the tiers",
    "put": "store blocks from a file",
    "get": "load blocks into a file",
    "lookup": "show which tier has each block",
    "promote": "raise blocks to RAM",
    "locate": "show who holds a chain",
    "purge": "remove a namespace or a tenant from every tier",
}


def main() -> int:
    if sys.platform != "linux":
        sys.exit(f"tierd needs Linux, for memfd and O_DIRECT, and this is {sys.platform}")
    clean_environment()
    if sys.argv[1:2] == ["serve"]:
        relaunch()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    from tierd_client import TierdError

    parser = argparse.ArgumentParser(prog="tierd", description="A tiered cache for LLM KV blocks.")
    parser.add_argument("--version", action="version", version=f"tierd {wire.VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in sys.argv[1:2]:  # the others' imports would only slow it down
            module = importlib.import_module(f"tierd.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args()
    if unknown:
        from tierd.settings.load import suggestion

        if sys.argv[1] not in COMMANDS:
            parser.error(f"the command comes first, before {sys.argv[1]}")
        flags = commands.choices[sys.argv[1]]._option_string_actions
        flag = unknown[0].partition("=")[0]
        parser.exit(2, f"tierd: unknown argument {flag}{suggestion(flag, flags)}\n")
    try:
        return int(args.run(args) or 0)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (StartError, TierdError, OSError) as error:
        print(f"tierd: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
