import argparse
import os
import shutil
import sys
import time

from tierd.cli import arguments, output
from tierd.cli.view import screen
from tierd.cli.view.reading import VIEWER_POD, read
from tierd.cli.view.summary import summarize
from tierd.cli.view.terminal import Terminal
from tierd.core.errors import StartError
from tierd.core.units import Address
from tierd.settings.load import load
from tierd_client import Client, TierdError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Tiers and rates are the whole node's; clients and namespaces are one tenant's. "
        "With --json, or into a pipe, it prints one interval and exits."
    )
    arguments.add_connection(parser, timeout=2)
    parser.add_argument("--config", metavar="FILE", help="the daemon's settings, to find it by")
    parser.add_argument(
        "--http", help="HOST:PORT of its metrics, or off (default: $TIERD_HTTP or 127.0.0.1:9470)"
    )
    parser.add_argument("--interval", type=arguments.duration, default=1.0, help="default: 1s")
    parser.add_argument("--once", action="store_true", help="print one interval and exit")


def run(args: argparse.Namespace) -> None:
    if args.interval < 0.1:
        raise StartError("--interval must be at least 100ms")
    settings = load(args.config, os.environ, {"http": args.http} if args.http else {})
    if args.config and not args.address:
        args.address = str(settings.socket)
    args.pod = VIEWER_POD
    with arguments.connect(args) as client:
        if args.once or args.json or not (sys.stdin.isatty() and sys.stdout.isatty()):
            before = read(client, settings.http)
            time.sleep(args.interval)
            summary = summarize(before, read(client, settings.http))
            output.report(args, summary, "\n".join(line.text for line in screen.lines(summary)))
        else:
            _watch(client, settings.http, args.interval)


def _watch(client: Client, http: Address | None, interval: float) -> None:
    before = now = read(client, http)  # a wrong address fails here, with the screen untouched
    lines = screen.lines(summarize(before, now))
    with Terminal() as terminal:
        while True:
            terminal.draw(lines, shutil.get_terminal_size())
            if terminal.wait_for_quit(interval):
                return
            try:
                before, now = now, read(client, http)
                lines = screen.lines(summarize(before, now))
            except TierdError as error:
                lines = [screen.Line(f"waiting for tierd: {output.plain(error)}", screen.ALARM)]
