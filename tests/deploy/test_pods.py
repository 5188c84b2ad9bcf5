"""The pods that the chart and the examples make, run from the image."""

import json
import os
from pathlib import Path

import pytest

from tests.deploy.cluster import NODE
from tests.deploy.node import InitFailed
from tests.deploy.values import FULLEST, LAPTOP, example
from tests.support.certificates import Authority
from tests.support.daemon import eventually
from tierd.core.units import parse_size

BY_URL = {
    "ram": {"size": "64Mi"},
    "disk": {"enabled": True, "size": "1Gi", "type": "emptyDir"},
    "shared": {"enabled": True, "size": "1Gi", "url": "file:///kv/blocks"},
    "extraVolumes": [{"name": "kv", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "kv", "mountPath": "/kv"}],
    "runAsUser": 0,
}
# With this, blocks stay on disk after a restart, so a test can see that they came from there.
NO_REFILL = {"extraEnv": [{"name": "TIERD_RAM_REFILL", "value": "off"}]}
BLOCKS = """
from tierd_client import Client
blocks, keys = Client(timeout=30).namespace("kept", 4096), [bytes([n]) * 16 for n in range(8)]
data, out = b"".join(key * 256 for key in keys), bytearray(8 * 4096)
"""
PUT = BLOCKS + "blocks.put(keys, data)\n"
GET = BLOCKS + "print(*set(blocks.lookup(keys).tiers), blocks.get(keys, out), out == data)"
RANKS = """
import multiprocessing, tierd_client
def rank(number):
    blocks = tierd_client.Client(timeout=30).namespace(f"rank{number}", 4096)
    blocks.put([b"key" * 8], bytes(4096))
    return blocks.get([b"key" * 8], bytearray(4096))
with multiprocessing.Pool(8) as pool:
    loaded = sum(pool.map(rank, range(8)))
print(*tierd_client.__path__, *(t.name for t in tierd_client.Client().status().tenants), loaded)
"""


def client(*command, group=1000):
    pod = example("cpu-client.yaml")["Pod"]
    (container,) = pod["spec"]["containers"]
    container["command"] = list(command)
    container["securityContext"]["runAsGroup"] = group
    return pod


def on_drives(*folders, **disk):
    return {**LAPTOP, "disk": {**LAPTOP["disk"], "hostPath": list(folders), **disk}}


@pytest.fixture(autouse=True)
def shared_claim(node):
    node.claims["kv"] = node.host_path({"path": "/kv", "type": "DirectoryOrCreate"})


@pytest.mark.parametrize("values", [{}, FULLEST, BY_URL], ids=["default", "fullest", "by_url"])
def test_rendered_pod_starts_answers_its_probes_and_stops_in_time(node, install, values):
    pod = install(values)
    daemon = node.start_daemon(pod)
    assert daemon.probe("livenessProbe") and daemon.probe("readinessProbe")
    node.output(client("python", "-c", PUT + "blocks.demote(keys)" * bool(values)))
    status = json.loads(node.output(client("tierd", "status", "--json")))
    assert status["node"] == NODE
    tiers = {tier["tier"]: tier for tier in status["tiers"] if tier["tier"] != "gpu"}
    assert set(tiers) == ({"ram", "disk", "shared"} if values else {"ram"})
    for name, tier in tiers.items():
        size = parse_size(values[name]["size"] if values else "4Gi")
        assert (tier["capacity_bytes"], tier["error"]) == (size, "")
    assert daemon.stop(pod["spec"]["terminationGracePeriodSeconds"]) == 0
    assert "WARNING" not in daemon.log and "ERROR" not in daemon.log, daemon.log


def test_examples_work_from_other_namespaces_as_other_users(node, install):
    daemon = node.start_daemon(install(LAPTOP))
    assert node.output(example("cpu-client.yaml")["Pod"]).splitlines() == [
        f"pod cpu-client on node {NODE}",
        "at first: {'missing': 32}",
        "after a put: {'ram': 32}",
        "after a demote: {'disk': 32}",
        "after a get of the same bytes: {'ram': 32}",
    ]
    baseline = example("baseline.yaml")
    claim, volume = baseline["PersistentVolumeClaim"], baseline["PersistentVolume"]
    assert claim["spec"]["volumeName"] == volume["metadata"]["name"]
    assert volume["spec"]["claimRef"] == claim["metadata"]
    node.claims[claim["metadata"]["name"]] = node.host_path(volume["spec"]["hostPath"])
    assert node.output(baseline["Pod"]) == f"stored by baseline-client on {NODE}\n"

    _, pid = daemon.pids
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: rest for name, *rest in map(str.split, lines)}
    assert status["Uid:"] == ["10001"] * 4 and status["NSpid:"][-1] != "1"
    links = [f"ns/{kind}" for kind in ("pid", "ipc", "mnt", "net")]
    theirs = node.output(client("readlink", *(f"/proc/self/{link}" for link in links))).split()
    ours = [os.readlink(f"/proc/{each}/{link}") for each in (pid, "self") for link in links]
    assert len({*theirs, *ours}) == 12


def test_host_path_keeps_blocks_over_an_upgrade_that_changes_the_user(node, install):
    daemon = node.start_daemon(install(LAPTOP))
    node.output(client("python", "-c", PUT))
    assert daemon.stop(30) == 0
    node.start_daemon(install({**LAPTOP, **NO_REFILL, "runAsUser": 4321, "runAsGroup": 4321}))
    assert node.output(client("python", "-c", GET)) == "disk 8 True\n"


def test_several_drives_are_mounted_and_keep_blocks(node, install):
    folders = node.mount("/mnt/a") / "new/tierd", node.mount("/mnt/b")
    pod = install(on_drives("/mnt/a/new/tierd", "/mnt/b") | NO_REFILL)
    daemon = node.start_daemon(pod)
    node.output(client("python", "-c", PUT))
    assert daemon.stop(30) == 0 and "ERROR" not in daemon.log
    assert all(any((folder / "blocks").iterdir()) for folder in folders)
    node.start_daemon(pod)
    assert node.output(client("python", "-c", GET)) == "disk 8 True\n"


def test_missing_drive_stops_the_pod_unless_the_root_disk_is_meant(node, install):
    folder = "/mnt/it's a drive/tierd"
    node.mount("/mnt/disks", within="/dev/shm")  # Some systems keep their mount points on a tmpfs.
    checked = install(on_drives(folder, "/mnt/disks/ssd/tierd"))
    with pytest.raises(InitFailed, match=f"(?s)mounted for {folder}: .*mounted for /mnt/disks/ssd"):
        node.start(checked)
    with pytest.raises(InitFailed, match="no drive is mounted for /var/lib/tierd"):
        node.start(install(on_drives("/var/lib/tierd", requireDrive=True)))

    assert node.start_daemon(install(on_drives(folder, requireDrive=False))).stop(30) == 0
    assert any((node.folder / folder[1:] / "blocks").iterdir())
    node.start_daemon(install(on_drives(folder)), init_log="already holds blocks")
    with pytest.raises(InitFailed, match="no drive is mounted"):
        node.start(install(on_drives(folder, requireDrive=True)))


def test_other_drives_serve_while_one_is_missing_even_for_root(node, install):
    node.mount("/mnt/b")
    pod = install({**on_drives("/mnt/a/tierd", "/mnt/b/tierd"), "runAsUser": 0})
    node.start_daemon(pod, init_log="no drive is mounted for /mnt/a/tierd")
    assert node.output(client("python", "-c", PUT + "blocks.demote(keys)" + GET)) == "disk 8 True\n"
    assert "/var/lib/tierd/blocks" in node.output(client("tierd", "status"))
    assert [path.stat().st_size for path in (node.folder / "mnt/a/tierd").rglob("*")] == [0]


def test_vllm_example_gives_eight_ranks_their_tenant(node, install, cluster, namespace):
    """The ranks are processes that use the client, with the example's variables and mounts."""
    cluster.add_secret(namespace, "tokens", {"acme": "acme!"})
    cluster.add_secret(namespace, "tierd-token", {"token": "acme!"})
    tenants = {"tenants": {"acme": {}}, "tokens": {"existingSecret": "tokens"}}
    node.start_daemon(install({**LAPTOP, **tenants}))
    pod = example("vllm.yaml")["Pod"]
    (copier,), (vllm,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert "--tensor-parallel-size=8" in vllm.pop("args")
    assert vllm["resources"]["limits"] == {"nvidia.com/gpu": 8}
    (small,) = client()["spec"]["containers"]
    for container in (copier, vllm):
        container |= {name: small[name] for name in ("resources", "securityContext")}
    pod["metadata"]["namespace"] = namespace
    vllm["command"] = ["python", "-c", RANKS]
    assert node.output(pod).strip() == "/opt/tierd-client/tierd_client acme 8"


def test_shared_claim_serves_a_pod_with_a_new_disk(node, install):
    daemon = node.start_daemon(install(FULLEST))
    node.output(client("python", "-c", PUT + "blocks.demote(keys)"))
    assert daemon.stop(30) == 0
    node.start_daemon(install({**FULLEST, "disk": {"enabled": False}}))
    assert node.output(client("python", "-c", GET)) == "shared 8 True\n"


def test_socket_mode_keeps_out_other_groups(node, install):
    node.start_daemon(install({**LAPTOP, "socket": {"mode": "0750"}}))
    node.output(client("tierd", "status", group=10001))
    outsider = node.start(client("tierd", "status"))
    assert outsider.process.wait(60) == 1 and "ermission" in outsider.log, outsider.log


def test_tenants_get_their_tokens_from_a_secret(node, install, cluster):
    tenants = {"acme": {"ramQuota": "64Mi"}, "blue": {}}
    pod = install(
        {**LAPTOP, "tenants": tenants, "tokens": {"existingSecret": "tokens", "adminKey": "admin"}}
    )
    tokens = {name: f"{name}!" for name in (*tenants, "admin")}
    cluster.add_secret(pod["metadata"]["namespace"], "tokens", tokens)
    daemon = node.start_daemon(pod)
    variables = Path(f"/proc/{daemon.pids[0]}/environ").read_text().split("\0")
    assert "TIERD_TOKEN_FILE=/etc/tierd-tokens/admin" in variables  # for `kubectl exec`
    show = "from tierd_client import Client; status = Client({}).status(); "
    show += "print([(each.name, each.ram_quota >> 20) for each in status.tenants])"
    assert (
        node.output(client("python", "-c", show.format("tenant='blue', token='blue!'")))
        == "[('blue', 0)]\n"
    )
    assert (
        node.output(client("python", "-c", show.format("token='admin!'")))
        == "[('acme', 64), ('blue', 0)]\n"
    )
    outsider = node.start(client("tierd", "status", "--tenant", "acme"))
    assert outsider.process.wait(60) == 1 and "token" in outsider.log, outsider.log


def test_daemon_takes_a_renewed_tls_secret_as_it_runs(node, install, cluster, namespace, tmp_path):
    def add_secret(name):
        cert, key = (ca := Authority(tmp_path, name)).issue("tierd")
        files = {"tls.crt": cert, "tls.key": key, "ca.crt": ca.file}
        cluster.add_secret(namespace, "tls", {key: it.read_text() for key, it in files.items()})

    add_secret("old")
    tls = {"existingSecret": "tls", "clientCaSecret": "tls"}
    daemon = node.start_daemon(install({**LAPTOP, "grpc": {"enabled": True, "tls": tls}}))
    assert '"tls://' in node.output(client("tierd", "status", "--json"))
    cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/secrets/tls")
    add_secret("new")
    node.sync()
    eventually(lambda: "renewed files of tls.cert_file" in daemon.log, 30)
