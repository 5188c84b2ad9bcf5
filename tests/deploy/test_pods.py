"""The pods that the chart and the examples make, run from the image."""

import json
import os
from pathlib import Path

import pytest

from tests.deploy.cluster import NODE
from tests.deploy.values import FULLEST, LAPTOP, example
from tierd.core.units import parse_size

BY_URL = {
    "ram": {"size": "64Mi"},
    "disk": {"enabled": True, "size": "1Gi", "type": "emptyDir"},
    "shared": {"enabled": True, "size": "1Gi", "url": "file:///kv/blocks"},
    "extraVolumes": [{"name": "kv", "emptyDir": {}}],
    "extraVolumeMounts": [{"name": "kv", "mountPath": "/kv"}],
    "runAsUser": 0,
}
BLOCKS = """
from tierd_client import Client
blocks, keys = Client(timeout=30).namespace("kept", 4096), [bytes([n]) * 16 for n in range(8)]
data, out = b"".join(key * 256 for key in keys), bytearray(8 * 4096)
"""
PUT = BLOCKS + "blocks.put(keys, data)\n"
GET = BLOCKS + "print(*set(blocks.lookup(keys).tiers), blocks.get(keys, out), out == data)"


def client(*command, group=1000):
    pod = example("cpu-client.yaml")["Pod"]
    (container,) = pod["spec"]["containers"]
    container["command"] = list(command)
    container["securityContext"]["runAsGroup"] = group
    return pod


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
    node.start_daemon(install({**LAPTOP, "runAsUser": 4321, "runAsGroup": 4321}))
    assert node.output(client("python", "-c", GET)) == "disk 8 True\n"


def test_several_drives_are_mounted_and_keep_blocks(node, install):
    drives = ["/mnt/a/tierd", "/mnt/b/tierd"]
    pod = install({**LAPTOP, "disk": {**LAPTOP["disk"], "hostPath": drives}})
    daemon = node.start_daemon(pod)
    node.output(client("python", "-c", PUT))
    assert daemon.stop(30) == 0 and "ERROR" not in daemon.log
    assert all(any((node.folder / drive[1:] / "blocks").iterdir()) for drive in drives)
    node.start_daemon(pod)
    assert node.output(client("python", "-c", GET)) == "disk 8 True\n"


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
    node.start_daemon(pod)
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
