"""Builds the virtual environment of a peer that `benchmarks.peers` runs beside tierd.

python scripts/build_peer_env.py mooncake .venv-mooncake
"""

import argparse
import shutil
import subprocess
import venv
from pathlib import Path

from build_engine_env import TORCH, install

MOONCAKE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
LMCACHE = "lmcache==0.5.7.post1"
# What LMCache's server and client import. Its full list of requirements brings CUDA packages.
LMCACHE_IMPORTS = (
    "numpy<=2.2.6 aiofile aiofiles aiohttp blake3 cachetools cryptography httpx msgspec numba nvtx"
    " opentelemetry-api<=1.40.0 opentelemetry-sdk prometheus-client<=0.24.1 psutil py-cpuinfo"
    " pydantic pyyaml pyzmq requests sortedcontainers"
)


def install_mooncake(folder: Path) -> None:
    """Mooncake links to the RDMA libraries, and does not load without them even for TCP."""
    if not shutil.which("micromamba"):
        raise SystemExit("Mooncake needs conda-forge's rdma-core: install micromamba first")
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder / "rdma"]
    subprocess.run([*create, "--override-channels", "-c", "conda-forge", "rdma-core"], check=True)
    install(folder / "bin" / "python", MOONCAKE, "numpy")


def install_lmcache(folder: Path) -> None:
    install(folder / "bin" / "python", "--no-deps", LMCACHE)
    install(folder / "bin" / "python", TORCH, *LMCACHE_IMPORTS.split())


def main() -> None:
    peers = {"mooncake": install_mooncake, "lmcache": install_lmcache}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("peer", choices=peers)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()

    venv.create(arguments.folder, clear=True, symlinks=True, with_pip=True)
    peers[arguments.peer](arguments.folder.absolute())


if __name__ == "__main__":
    main()
