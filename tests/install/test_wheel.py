"""The wheel, as a user gets it: in a new environment, outside the checkout."""

import json
import re
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import pytest

from tests.support.daemon import free_port

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the source archive
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", *folder.glob("*-py3-none-any.whl"))
    return folder / "venv/bin"


def test_readme_example_runs_with_no_torch(installed, start_daemon):
    assert "torch" not in run(installed / "pip", "freeze")
    daemon = start_daemon(command=[installed / "tierd"], disk_size="256Mi", ram_size="128Mi")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    printed = run(
        installed / "python",
        "-c",
        example,
        cwd=daemon.folder,
        env={"TIERD_ADDRESS": daemon.address},
    )
    assert printed.splitlines() == re.findall(r"print\(.*# (.*)", example)


def test_client_imports_little(installed):
    code = "import sys, tierd_client; print(*sys.modules)"
    modules = set(run(installed / "python", "-c", code, cwd="/").split())
    assert not modules & {"lmdb", "prometheus_client", "uvloop", "xxhash", "yaml"}
    assert all(name.startswith("tierd.v1") for name in modules if name.startswith("tierd."))


def test_git_url_installs(installed, tmp_path):
    run(installed / "pip", "install", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert run(installed / "python", "-m", "tierd", "--version", cwd=tmp_path).startswith("tierd ")
    assert (tmp_path / "tierd_client/py.typed").exists()


def test_grpcurl_can_put_get_and_promote(installed, start_daemon):
    address = f"127.0.0.1:{free_port()}"
    start_daemon(command=[installed / "tierd"], disk_size="64Mi", grpc=address)
    data, key = b64encode(b"12345678").decode(), b64encode(b"k" * 16).decode()

    def call(method, **fields):
        request = json.dumps(
            {"namespace": {"name": "m", "block_bytes": 8}, "keys": [key], **fields}
        )
        command = ["-plaintext", "-d", request, address, f"tierd.v1.BlockStore/{method}"]
        return json.loads(run(ROOT / ".tools/bin/grpcurl", *command))

    assert call("Put", data=data) == call("Demote") == call("Promote") == {"count": 1}
    assert call("Get") == {"count": 1, "data": data, "tiers": ["TIER_DISK"]}


def test_bench_runs_without_torch_and_says_what_it_left_out(installed):
    report = json.loads(run(installed / "tierd", "bench", "--size", "64Mi", "--json", cwd="/"))
    assert {"put, 32 x 2 MiB", "get, 512 x 64 KiB, after churn"} < {
        row["path"] for row in report["rows"]
    }
    assert [line.split()[0] for line in report["left_out"]] == ["paged", "model"]


@pytest.mark.parametrize(
    ("url", "extra"),
    [("s3://blocks?endpoint_url=http://127.0.0.1:1", "s3"), ("rediss://127.0.0.1:1", "valkey")],
)
def test_shared_url_names_the_extra_that_it_lacks(installed, start_daemon, url, extra):
    daemon = start_daemon(started=False, command=[installed / "tierd"])
    assert f"install tierd[{extra}]" in daemon.refusal(shared_url=url, shared_size="1Gi")
