"""The options that several commands share: how to reach the daemon, and which model to run."""

import importlib.util
import os

import click

from tierd.cli.parsing import JSON, PATH, parsed
from tierd.core.errors import StartError
from tierd.core.units import parse_duration, parse_size
from tierd.settings.fields import is_blank
from tierd.v1 import wire
from tierd_client import Client

DURATION = parsed(parse_duration, "duration")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_8B = "random-8b"
MODEL_OPTIONS = (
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
            help="unix:///path or HOST:PORT (default: $TIERD_ADDRESS, $TIERD_SOCKET or per user)",
        ),
        click.Option(["--tenant"], help="default: $TIERD_TENANT or default"),
        click.Option(["--pod"], help="default: $TIERD_POD or the host name"),
        click.Option(["--timeout"], type=DURATION, default=timeout, help=f"default: {timeout}"),
        JSON,
    ]


def connect(address: str | None, tenant: str | None, pod: str | None, timeout: float) -> Client:
    """Reads an address as the daemon reads its `socket`, so that one value serves both."""
    given = address or "", *(os.getenv(f"TIERD_{name}", "") for name in ("ADDRESS", "SOCKET"))
    address = next((text.strip() for text in given if not is_blank(text)), wire.default_socket())
    address = os.path.expanduser(address).rstrip("/") or address
    return Client(address, pod, tenant, timeout=timeout)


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
