"""`tierd serve` runs the daemon. It has one flag for each setting."""

import json
import logging
import os

import click

from tierd.cli.parsing import PATH, command, offer
from tierd.settings.fields import Choice, is_blank
from tierd.settings.load import Source
from tierd.settings.schema import LISTS, SETTINGS, Setting

log = logging.getLogger(__name__)


def _option(setting: Setting) -> click.Option:
    """The value stays text, since `load` parses it just as it parses the file and the variables."""
    return click.Option(
        [setting.flag, setting.variable],
        multiple=True,
        metavar="VALUE",
        help=setting.help,
        type=PATH if setting.name.endswith(("socket", "path", "_file")) else str,
        shell_complete=offer(setting.parse.words) if isinstance(setting.parse, Choice) else None,
    )


@command(
    click.Option(["--config"], type=PATH, metavar="FILE", help="A YAML file of settings."),
    click.Option(["--check"], is_flag=True, help="Check the settings, start nothing, and exit."),
    *map(_option, SETTINGS.values()),
    epilog="--ram-size is also ram.size in the file and TIERD_RAM_SIZE in the environment, and so "
    "on. Flags beat the environment, which beats the file. SIGHUP, or a change to the file, "
    "applies the settings that need no restart.",
)
def serve(config: str | None, check: bool, **typed: tuple[str, ...]) -> None:
    from tierd.server import daemon  # Help and completion do not need this slow import.

    flags = {}
    for name, setting in SETTINGS.items():
        if values := typed[setting.variable]:
            texts = [text for text in values if not is_blank(text)] or [""]
            is_list = name in LISTS and len(texts) > 1
            flags[name] = json.dumps(texts, ensure_ascii=False) if is_list else texts[-1]
    settings = (source := Source(config, flags)).load(log.warning)
    if check:
        daemon.check(settings)
        print("the settings are good")
        return
    logging.getLogger("tierd").setLevel(settings.log_level.upper())
    daemon.run(settings, source)
    # A thread may be stuck in a hung disk, and a normal exit would tear down the tasks around it.
    os._exit(0)
