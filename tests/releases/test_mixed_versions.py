"""Each release's client works with this daemon, and this client with each release's daemon.

The releases come from the repository's history, so this needs a full clone.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import free_port
from tests.support.data import KI, chain, get, put
from tests.support.keys import files_in, wait_until_clean, with_keys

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


def test_release_harms_nothing_encrypted_and_reads_a_decrypted_drive(volume, release, tmp_path):
    new, keys = volume.node(disk_size="16Mi", **with_keys(tmp_path, "a")), chain("a", 4)
    put(blocks := new.client().namespace("m", KI), keys)
    assert blocks.demote(keys) == 4 and new.stop() == 0
    before = files_in(new.disk_path), files_in(volume.path / "blocks")
    old = volume.node(command=(sys.executable, "-P", "-m", "tierd"), env=using(release))
    assert get(blocks := old.client().namespace("m", KI), keys) == 0 == old.stop()
    disk = {"disk_path": new.disk_path, "disk_size": "16Mi"}
    assert "It is left intact" in old.refusal(**disk)
    assert (files_in(new.disk_path), files_in(volume.path / "blocks")) == before
    wait_until_clean(new.start(**with_keys(tmp_path, None, "a")))
    assert new.stop() == 0
    old.start(**disk)
    assert get(blocks, keys) == 4
