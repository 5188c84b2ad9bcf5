import argparse
import json
import logging
import os

from tierd.server import daemon
from tierd.settings.fields import is_blank
from tierd.settings.load import load
from tierd.settings.schema import SETTINGS

log = logging.getLogger(__name__)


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
    flags = {}
    for name in SETTINGS:
        if typed := getattr(args, name):
            texts = [text for text in typed if not is_blank(text)] or [""]
            is_list = name == "disk.path" and len(texts) > 1
            flags[name] = json.dumps(texts, ensure_ascii=False) if is_list else texts[-1]
    settings = load(args.config, os.environ, flags, log.warning)
    logging.getLogger("tierd").setLevel(settings.log_level.upper())
    daemon.run(settings)
    os._exit(0)  # a thread may be stuck in a hung disk, and tasks must not be torn down around it
