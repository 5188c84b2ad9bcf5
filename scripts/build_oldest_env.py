"""Builds a virtual environment that holds tierd and exactly the lower bounds of pyproject.toml.

    python scripts/build_oldest_env.py .venv-oldest

torch stays at the version of the other environments, since PyPI's older builds bring gigabytes of
CUDA libraries.
"""

import argparse
import tomllib
import venv
from pathlib import Path

from build_engine_env import ROOT, TEST_TOOLS, TORCH, install


def lower_bounds() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    requirements = {each for group in (project["dependencies"], *extras) for each in group}
    if unbounded := [each for each in requirements if ">=" not in each.partition(";")[0]]:
        raise SystemExit(f"give {unbounded[0]} a lower bound in pyproject.toml")
    pins = sorted(each.replace(">=", "==", 1) for each in requirements)
    return [TORCH if each.startswith("torch==") else each for each in pins]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    tools = [*TEST_TOOLS, "hypothesis", "gguf", "openai"]
    install(folder / "bin" / "python", *lower_bounds(), *tools, "--editable", str(ROOT))


if __name__ == "__main__":
    main()
