"""The programs that scripts/install_tools.sh installs. A missing one is a failure."""

import shutil
import subprocess
import urllib.request
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm"
SAMPLES = ROOT / "tests/samples"
EXAMPLES = ROOT / "examples/kubernetes"


def program(name):
    path = shutil.which(name, path=ROOT / ".tools/bin") or shutil.which(name)
    assert path, f"{name} is missing: run scripts/install_tools.sh"
    return path


def attempt(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(name, *arguments, **options):
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, f"{result.args}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout


@contextmanager
def server(folder, name, *arguments):
    with (folder / f"{name}.log").open("w") as log:
        command = [program(name), *map(str, arguments)]
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def opener(*handlers):
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), *handlers)
