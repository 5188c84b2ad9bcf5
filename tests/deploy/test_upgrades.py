"""Which changes replace the daemon's pods, and upgrades from the last release."""

import re

import pytest
import yaml

from tests.deploy.test_pods import GET, PUT, client
from tests.deploy.values import FULLEST, LAPTOP, render
from tests.releases.test_mixed_versions import RELEASES
from tests.support.daemon import eventually
from tests.support.tools import CHART, ROOT, run
from tierd.settings.schema import LIVE

TENANTS = {"tenants": {"acme": {}}, "tokens": {"existingSecret": "tokens"}}
BASE = {**LAPTOP, **TENANTS}
# The live settings that have a value of their own in the chart.
OWN_VALUES = {
    "flush_timeout": {"flushSeconds": 300},
    "tenants": {"tenants": {"blue": {"ramQuota": "64Mi", "diskQuota": "1Gi"}, "red": {}}},
    "admin_token_file": {"tokens": {"existingSecret": "tokens", "adminKey": "admin"}},
}


def nested(name, value):
    section, _, field = name.rpartition(".")
    return {section: {field: value}} if section else {field: value}


def file_and_template(values):
    objects = render(values)
    return objects["ConfigMap"]["data"]["tierd.yaml"], objects["DaemonSet"]["spec"]["template"]


def daemon_set(cluster, namespace):
    (found,) = cluster.items("apps/v1", "DaemonSet", namespace)
    return found


@pytest.fixture(scope="module")
def before():
    return file_and_template(BASE)


def test_chart_lists_the_daemons_live_settings():
    (listed,) = re.findall(r"\$live := list (.*)", (CHART / "templates/_settings.tpl").read_text())
    assert sorted(re.findall(r'"(.*?)"', listed)) == sorted(LIVE)


@pytest.mark.parametrize(
    "change",
    [
        *(OWN_VALUES.get(name) or {"settings": nested(name, "new")} for name in LIVE),
        {"settings": {"Ram.Hold": "1s"}},
    ],
    ids=[*LIVE, "dotted"],
)
def test_live_setting_changes_the_file_and_not_the_pod(before, change):
    file, template = file_and_template({**BASE, **change})
    assert file != before[0] and template == before[1]


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"ram": {"policy": "lru", "hold": "1s"}}},
        {"settings": {"disk.read_threads": 8}},
        {"disk": {"enabled": True, "size": "2Gi"}},
        {"tenants": {}, "tokens": {}},
    ],
    ids=["in_a_section", "dotted", "size", "no_authentication"],
)
def test_any_other_setting_changes_the_pod(before, change):
    assert file_and_template({**BASE, **change})[1] != before[1]


@pytest.mark.parametrize(
    "change", [{"key": "b"}, {"oldKeys": ["b"]}, {"refuseClearText": True}, {"existingSecret": "b"}]
)
def test_any_change_of_encryption_changes_the_pod(change):
    def template(**given):
        encryption = {"existingSecret": "keys", "key": "a", **given}
        return file_and_template({**BASE, "encryption": encryption})[1]

    assert template(**change) != template()


def test_running_daemon_takes_a_new_tenant_whose_token_comes_later(
    node, cluster, namespace, install
):
    cluster.add_secret(namespace, "tokens", {"acme": "acme!"})
    daemon = node.start_daemon(install(BASE))
    generation = daemon_set(cluster, namespace)["metadata"]["generation"]
    change = ("--reuse-values", "--set=tenants.blue.ramQuota=64Mi,tokens.adminKey=admin")
    cluster.helm("upgrade", "tierd", f"--namespace={namespace}", *change, values={})
    assert daemon_set(cluster, namespace)["metadata"]["generation"] == generation
    node.sync()
    eventually(lambda: "ERROR" in daemon.log, 30)

    cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/secrets/tokens")
    cluster.add_secret(
        namespace, "tokens", {name: f"{name}!" for name in ("acme", "blue", "admin")}
    )
    node.sync()
    eventually(lambda: "reloaded" in daemon.log, 30)
    show = "from tierd_client import Client; tenants = Client(token='admin!').status().tenants; "
    show += "print([(each.name, each.ram_quota >> 20) for each in tenants])"
    assert node.output(client("python", "-c", show)) == "[('acme', 0), ('blue', 64)]\n"


def test_ram_path_keeps_blocks_over_an_upgrade_that_changes_the_user(node, install):
    shared_memory = node.mount("/dev/shm", within="/dev/shm")
    values = {"ram": {"size": "64Mi", "path": "/dev/shm/tierd"}}
    daemon = node.start_daemon(install(values))
    node.output(client("python", "-c", PUT))
    assert daemon.stop(30) == 0
    assert {path.name for path in (shared_memory / "tierd/ram").iterdir()} == {"arena", "seal"}
    node.start_daemon(install({**values, "runAsUser": 4321}))
    assert node.output(client("python", "-c", GET)) == "ram 8 True\n"


def test_on_delete_leaves_the_pod_until_it_is_deleted(cluster, namespace, install):
    def seen():
        found = daemon_set(cluster, namespace)
        return found["status"]["observedGeneration"] == found["metadata"]["generation"]

    old = install({})
    values = {"updateStrategy": "OnDelete", "image": {"tag": "next"}}
    cluster.helm("upgrade", "tierd", f"--namespace={namespace}", values=values)
    eventually(seen, 30)
    assert cluster.daemon_pod(namespace)["metadata"]["uid"] == old["metadata"]["uid"]
    cluster.call("DELETE", f"/api/v1/namespaces/{namespace}/pods/{old['metadata']['name']}")
    assert cluster.daemon_pod(namespace, old)["spec"]["containers"][0]["image"] == "tierd:next"


def test_upgrade_that_reuses_the_last_releases_values_keeps_its_settings(
    cluster, namespace, tmp_path
):
    run(
        "git",
        "-C",
        ROOT,
        "archive",
        f"--output={tmp_path}/chart.tar",
        f"{RELEASES[-1]}:deploy/helm",
    )
    run("tar", "--extract", "--one-top-level", "--file=chart.tar", cwd=tmp_path)
    known = yaml.safe_load((tmp_path / "chart/values.yaml").read_text())
    values = {name: FULLEST[name] for name in FULLEST.keys() & known.keys()}
    values |= {**TENANTS, "resources": {"cpu": 2}, "index": {}}
    release = ("tierd", f"--namespace={namespace}")
    cluster.helm("install", *release, values=values, chart=tmp_path / "chart")
    old, settings = cluster.daemon_pod(namespace), cluster.config_map(namespace, "tierd")

    cluster.helm("upgrade", *release, "--reuse-values", values={})
    new = cluster.daemon_pod(namespace, other_than=old)
    assert cluster.config_map(namespace, "tierd") == settings
    assert new["spec"]["volumes"] == old["spec"]["volumes"]
    (daemon,), (old_daemon,) = new["spec"]["containers"], old["spec"]["containers"]
    assert daemon["securityContext"] == old_daemon["securityContext"]
    (fresh,) = file_and_template(values)[1]["spec"]["containers"]
    assert daemon["resources"] == fresh["resources"]
