"""`tierd llama` runs llama-server behind a proxy that keeps its conversations in tierd."""

import importlib.util
import logging
import os
import tempfile
from pathlib import Path

import click

from tierd.cli.arguments import DURATION, connect, connection
from tierd.cli.parsing import JSON, PATH, command, parsed
from tierd.core.errors import StartError
from tierd.core.units import Address, parse_address
from tierd_client.adapter.options import EngineSettings


@command(
    *(option for option in connection("5s") if option is not JSON),
    epilog="For example: tierd llama --listen 127.0.0.1:8080 -- llama-server -m model.gguf -np 4",
)
@click.option(
    "--listen",
    type=parsed(parse_address, "host:port"),
    default="127.0.0.1:8080",
    help="where to serve the HTTP API (default: 127.0.0.1:8080)",
)
@click.option(
    "--lookup-timeout",
    type=DURATION,
    default="500ms",
    help="how long a request waits for a lookup (default: 500ms)",
)
@click.option(
    "--prefill-tokens-per-second",
    type=float,
    default=0.0,
    help="a load is skipped if computing would be sooner at this speed (default: as measured)",
)
@click.option("--scratch", type=PATH, help="a folder for slots' states (default: $TMPDIR or /tmp)")
@click.argument("words", metavar="-- llama-server FLAGS...", nargs=-1, required=True, type=PATH)
def llama(
    address: str | None,
    config: str | None,
    tenant: str | None,
    pod: str | None,
    ca_file: str | None,
    cert_file: str | None,
    key_file: str | None,
    server_name: str | None,
    listen: Address,
    scratch: str | None,
    words: tuple[str, ...],
    **options: float,
) -> None:
    if not importlib.util.find_spec("aiohttp"):
        raise StartError("this needs aiohttp: install tierd with its llama extra")
    import uvloop

    from tierd_client.llama.run import run

    settings = EngineSettings.parse(options, "the flags")
    folder = Path(scratch or tempfile.gettempdir()).expanduser()
    if not folder.is_dir():
        raise StartError(f"--scratch is {folder}, which is not a folder")
    logging.getLogger("tierd_client").setLevel(logging.INFO)
    tls = {"ca_file": ca_file, "cert_file": cert_file, "key_file": key_file}
    client = connect(address, tenant, pod, settings.timeout, config, server_name=server_name, **tls)
    code = uvloop.run(run(words, listen, folder, client, settings))
    # A thread may still be hashing a model or waiting for the daemon, and would delay the exit.
    os._exit(code)
