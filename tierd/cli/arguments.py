"""The options that several commands share: how to reach the daemon, and which model to run."""

import importlib.util
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from tierd.cli.parsing import JSON, PATH, parsed
from tierd.core.errors import StartError
from tierd.core.units import parse_duration, parse_size
from tierd.settings.fields import is_blank
from tierd.settings.load import load, load_some
from tierd.v1 import wire
from tierd_client import Client, Unavailable

DURATION = parsed(parse_duration, "duration")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_8B = "random-8b"


def _folder_of_drive(context: click.Context, _: click.Parameter, config: str | None) -> None:
    """Makes the first drive in the daemon's settings the default of --folder."""
    if config is not None and not context.resilient_parsing:
        for path in (load(config, os.environ, {}).disk.path or ())[:1]:
            context.default_map = {"folder": str(path if path.is_dir() else path.parent)}


MODEL_OPTIONS = (
    click.Option(
        ["--config"],
        type=PATH,
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=_folder_of_drive,
        help="the daemon's settings, whose first disk.path is then the default --folder",
    ),
    click.Option(
        ["--device"], type=click.Choice(("cpu", "cuda"), case_sensitive=False), default="cpu"
    ),
    click.Option(
        ["--model", "model_name"],
        type=PATH,
        metavar="MODEL",
        help=f"a Hugging Face name or folder, or {RANDOM_8B} for random weights in the shape of "
        "Llama-3-8B, which needs no network",
    ),
    click.Option(
        ["--folder"], type=PATH, help="where the disk tier's temporary files go (default: /var/tmp)"
    ),
)


_TLS_OPTIONS = (
    click.Option(
        ["--ca-file"],
        type=PATH,
        metavar="FILE",
        help="for TLS, the CAs to trust (default: $TIERD_CA_FILE or the public ones)",
    ),
    click.Option(
        ["--cert-file"],
        type=PATH,
        metavar="FILE",
        help="for TLS, a client certificate (default: $TIERD_CERT_FILE)",
    ),
    click.Option(
        ["--key-file"],
        type=PATH,
        metavar="FILE",
        help="its key (default: $TIERD_KEY_FILE or in --cert-file)",
    ),
    click.Option(
        ["--server-name"],
        metavar="NAME",
        help="for TLS, a name in the daemon's certificate (default: $TIERD_SERVER_NAME or HOST)",
    ),
)


def parse_bytes(text: str) -> int:
    """Reads a size whose unit may be left out."""
    return int(text) if text.isdecimal() else parse_size(text)


def connection(timeout: str = "30s") -> list[click.Option]:
    """The options that `connect` takes, and --json."""
    return [
        click.Option(
            ["--address", "--socket"],
            type=PATH,
            metavar="ADDRESS",
            help="unix:///path, HOST:PORT or tls://HOST:PORT (default: $TIERD_ADDRESS, "
            "$TIERD_SOCKET or per user)",
        ),
        click.Option(
            ["--config"],
            type=PATH,
            metavar="FILE",
            help="the daemon's settings, for its socket and, if it is readable, the admin's token",
        ),
        click.Option(["--tenant"], help="default: $TIERD_TENANT or default"),
        click.Option(["--pod"], help="default: $TIERD_POD or the host name"),
        click.Option(["--timeout"], type=DURATION, default=timeout, help=f"default: {timeout}"),
        *_TLS_OPTIONS,
        JSON,
    ]


def connect(
    address: str | None,
    tenant: str | None,
    pod: str | None,
    timeout: float,
    config: str | None = None,
    **tls: str | None,
) -> Client:
    """Reads an address as the daemon reads its `socket`, so that one value serves both."""
    token_file = None
    if config is not None:
        path, admin = load_some(config, os.environ, {}, "socket", "admin_token_file")
        address = str(path) if is_blank(address or "") else address
        if admin and os.access(admin, os.R_OK) and not os.getenv("TIERD_TOKEN_FILE", "").strip():
            token_file = admin
    given = address or "", *(os.getenv(f"TIERD_{name}", "") for name in ("ADDRESS", "SOCKET"))
    address = next((text.strip() for text in given if not is_blank(text)), wire.default_socket())
    address = os.path.expanduser(address).rstrip("/") or address
    return Client(address, pod, tenant, timeout=timeout, token_file=token_file, **tls)


@contextmanager
def calling(**options: Any) -> Iterator[Client]:
    """Like `connect`. If a call finds the daemon starting or stopping, its error says so."""
    with connect(**options) as client:
        try:
            yield client
        except Unavailable as error:
            if state := daemon_state(client):
                raise Unavailable(f"tierd at {client.address} is {state}") from error
            raise


def daemon_state(client: Client) -> str:
    """Asks a daemon that does not serve how far its start or stop is. Returns "" if none says."""
    path = client.address.removeprefix("unix://").removeprefix("unix:")
    with suppress(OSError), socket.socket(socket.AF_UNIX) as state:
        state.settimeout(1)
        state.connect(path + wire.STATE_SUFFIX)
        line = state.recv(1024).decode(errors="replace").strip()
        return "" if line == "ready" else line
    return ""


def require(device: str, *packages: str) -> None:
    """Checks for the packages and the device, so that a command fails before anything slow."""
    for package in packages:
        if not importlib.util.find_spec(package):
            raise StartError(f"this needs {package}: install tierd with its {package} extra")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if device == "cuda":
        import torch

        if not torch.cuda.is_available():
            raise StartError(
                f"--device cuda needs an NVIDIA GPU, and torch {torch.__version__} finds none"
            )
