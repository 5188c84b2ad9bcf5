import argparse
import os

from tierd.cli import arguments, output
from tierd.cli.checks import node, transfers
from tierd.cli.checks.finding import Finding
from tierd.settings.load import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it where the engine runs to check the socket and the transfer modes, and with "
        "--config where the daemon runs to check the node. It exits with 1 if a check fails."
    )
    arguments.add_connection(parser)
    parser.add_argument("--config", metavar="FILE", help="the daemon's settings")
    parser.add_argument(
        "--gpu",
        type=int,
        default=0,
        help="the GPU to try; the daemon keeps a context on it (default: 0)",
    )


def run(args: argparse.Namespace) -> int:
    warnings: list[str] = []
    settings = load(args.config, os.environ, {}, warnings.append)
    if args.config and not args.address:
        args.address = str(settings.socket)
    findings = [Finding("settings", "warn", each) for each in warnings]
    with arguments.connect(args) as client:
        findings += transfers.check(client, args.gpu)
    findings += node.check(settings)
    lines = []
    for finding in findings:
        lines.append(f"{finding.state:<5} {finding.check:<13} {output.plain(finding.found)}")
        if finding.advice:
            lines.append(f"{'':<19} -> {finding.advice}")
    output.report(args, {"findings": [each._asdict() for each in findings]}, "\n".join(lines))
    return int(any(finding.state == "fail" for finding in findings))
