"""Copies the client to a folder for PYTHONPATH: python -m tierd_client.copy_to FOLDER

It is pure Python, so an init container can hand it to an engine's stock image, and pip stays out.
"""

import shutil
import sys
from pathlib import Path

from tierd.v1 import wire


def copy_to(folder: Path) -> None:
    for package in (Path(__file__).parent, Path(wire.__file__).parents[1]):
        skipped = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, folder / package.name, ignore=skipped, dirs_exist_ok=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    copy_to(Path(sys.argv[1]))
