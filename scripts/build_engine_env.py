"""Builds a virtual environment in which an engine runs on a CPU, then adds tierd to it.

    python scripts/build_engine_env.py vllm .venv-vllm

What the engine's environment held before tierd is left in `before-tierd.txt`, so that a test can
show that tierd moved none of it.
"""

import argparse
import re
import subprocess
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "torch==2.13.0"
XGRAMMAR = "xgrammar==0.2.9"
# For NixlConnector and Ray. vLLM has brought the rest of what they import.
BESIDE_VLLM = ["nixl==1.5.2", "nixl-cu12==1.5.2", "ray==2.61.0", "msgpack"]
SGLANG = ["sglang==1.0.1", "torchvision==0.28.0", XGRAMMAR]
GPU_ONLY = re.compile(
    "torch|PyNv|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed"
    "|humming|xgrammar"
)
# Of SGLang's requirements, those that its server imports on a CPU or that tierd shares with it.
SGLANG_NEEDS = re.compile(
    "aiohttp|apache-tvm-ffi|blake3|compressed-tensors|einops|fastapi|gguf|grpcio|meteorjson|msgspec"
    "|ninja|numpy|openai|packaging|partial_json_parser|pillow|prometheus-client|protobuf|psutil"
    "|pybase64|pydantic|python-multipart|pyzmq|requests|sentencepiece|setproctitle|soundfile|tqdm"
    "|transformers|uvicorn|uvloop|xxhash"
)
SGLANG_ALSO_IMPORTS = ["dill", "jsonschema", "triton"]  # Its other requirements would bring these.
TEST_TOOLS = ["pytest", "pytest-timeout", "pytest-xdist"]


def output(python: Path, *arguments: str) -> str:
    return subprocess.run([python, *arguments], check=True, stdout=subprocess.PIPE).stdout.decode()


def install(python: Path, *arguments: str) -> None:
    quiet = ["--quiet", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check"]
    output(python, "-m", "pip", "install", *quiet, *arguments)


def requirements(python: Path, package: str) -> list[str]:
    listing = f"from importlib.metadata import requires; print(*requires('{package}'), sep='\\n')"
    return [line for line in output(python, "-c", listing).splitlines() if "extra ==" not in line]


def install_vllm(python: Path, release: str) -> None:
    install(python, "--no-deps", f"vllm=={release}", XGRAMMAR)
    install(python, TORCH, *(r for r in requirements(python, "vllm") if not GPU_ONLY.match(r)))
    install(python, "--no-deps", *BESIDE_VLLM)
    install(python, "--editable", str(ROOT / "tests" / "engines" / "cpu_platform"))


def install_sglang(python: Path) -> None:
    install(python, "--no-deps", *SGLANG)
    needed = filter(SGLANG_NEEDS.match, requirements(python, "sglang"))
    install(python, TORCH, *SGLANG_ALSO_IMPORTS, *needed)


def main() -> None:
    engines: dict[str, Callable[[Path], None]] = {
        "vllm": partial(install_vllm, release="0.35.0"),
        "vllm-newest": partial(install_vllm, release="0.36.0"),
        "sglang": install_sglang,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=engines)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()

    venv.create(arguments.folder, clear=True, symlinks=True, with_pip=True)
    python = arguments.folder / "bin" / "python"
    install(python, TORCH, *TEST_TOOLS)
    engines[arguments.engine](python)
    (arguments.folder / "before-tierd.txt").write_text(output(python, "-m", "pip", "freeze"))
    install(python, "--editable", f"{ROOT}[valkey]")


if __name__ == "__main__":
    main()
