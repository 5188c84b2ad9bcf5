"""Each release's client works with this daemon, and this client with each release's daemon.

The releases come from the repository's history, so this needs a full clone.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import free_port

RELEASES = ["3f0c34a"]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", request.param, "tierd", "clients"]
    packed = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x"], cwd=folder, input=packed, check=True)
    return folder


def using(tree):
    return {"PYTHONPATH": f"{tree}:{tree}/clients"}


@pytest.mark.parametrize("old", ["client", "daemon"])
def test_every_kind_of_call_works_between_versions(start_daemon, release, old):
    daemon_tree, client_tree = (release, ROOT) if old == "daemon" else (ROOT, release)
    tcp = f"127.0.0.1:{free_port()}"
    daemon = start_daemon(
        command=(sys.executable, "-P", "-m", "tierd"),
        env=using(daemon_tree),
        ram_size="128Mi",
        disk_size="512Mi",
        grpc=tcp,
    )
    assert (daemon.folder / "tierd.sock.calls").exists() == (old == "client")
    program = [sys.executable, "-P", Path(__file__).with_name("program.py"), daemon.address, tcp]
    result = subprocess.run(
        program, env=os.environ | using(client_tree), capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.strip()).is_relative_to(client_tree)
