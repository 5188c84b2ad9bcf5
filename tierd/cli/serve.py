import argparse
import json
import logging
import os

from tierd.server import daemon
from tierd.settings.load import load
from tierd.settings.schema import SETTINGS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "--ram-size is also ram.size in the file and TIERD_RAM_SIZE in the environment, and so on. "
        "Flags beat the environment, which beats the file."
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    for setting in SETTINGS.values():
        parser.add_argument(
            setting.flag, action="append", dest=setting.name, metavar="VALUE", help=setting.help
        )


def run(args: argparse.Namespace) -> None:
    flags = {name: texts[-1] for name in SETTINGS if (texts := getattr(args, name))}
    if len(paths := getattr(args, "disk.path") or ()) > 1:
        flags["disk.path"] = json.dumps(paths, ensure_ascii=False)
    settings = load(args.config, os.environ, flags)
    logging.getLogger("tierd").setLevel(settings.log_level.upper())
    daemon.run(settings)
    os._exit(0)  # a thread may be stuck in a hung disk, and tasks must not be torn down around it
