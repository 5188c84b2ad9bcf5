"""The model and device options of `demo` and `bench`. Importing this needs no torch."""

import argparse
import importlib.util
import os
from pathlib import Path

from tierd.core.errors import StartError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_8B = "random-8b"


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", type=str.lower)
    parser.add_argument(
        "--model",
        help=f"a Hugging Face name or folder, or {RANDOM_8B} for random weights in the shape of "
        "Llama-3-8B, which needs no network",
    )
    parser.add_argument(
        "--folder", type=Path, help="where the disk tier's temporary files go (default: /var/tmp)"
    )


def require(device: str, *packages: str) -> None:
    """Fails before anything slow has started."""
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
