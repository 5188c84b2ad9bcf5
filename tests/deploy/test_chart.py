"""The chart and the examples, before a real API server."""

import pytest
import yaml

from tests.deploy.cluster import NODE, Refused
from tests.deploy.values import FULLEST, example, manifests, render
from tests.support.daemon import eventually
from tests.support.tools import CHART, EXAMPLES, attempt
from tierd.core.units import parse_duration, parse_size
from tierd.settings.memory import BASE_BYTES, BYTES_PER_BLOCK
from tierd.v1 import wire

KINDS = {
    "ConfigMap": "v1",
    "DaemonSet": "apps/v1",
    "PriorityClass": "scheduling.k8s.io/v1",
    "Service": "v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}
both = pytest.mark.parametrize("values", [{}, FULLEST], ids=["default", "fullest"])


def refusal(*settings):
    result = attempt("helm", "template", CHART, *(f"--set={each}" for each in settings))
    assert result.returncode, f"{settings} is accepted"
    return result.stderr


def settings_and_pod(values):
    objects = render(values)
    settings = yaml.safe_load(objects["ConfigMap"]["data"]["tierd.yaml"])
    return settings, objects["DaemonSet"]["spec"]["template"]["spec"]


@both
def test_install_upgrade_and_uninstall(cluster, namespace, install, values):
    def installed():
        return {
            kind
            for kind, version in KINDS.items()
            for each in cluster.items(version, kind, namespace, "app.kubernetes.io/name=tierd")
            if each["metadata"]["annotations"]["meta.helm.sh/release-namespace"] == namespace
        }

    pod = install(values)
    assert NODE in str(pod["spec"]["affinity"])  # in spite of its GPU taint
    assert (pod["spec"]["priority"], pod["spec"]["preemptionPolicy"]) == (1_000_000, "Never")
    assert installed() == (set(KINDS) if values else {"ConfigMap", "DaemonSet", "PriorityClass"})
    if values:
        eventually(lambda: cluster.items("v1", "PersistentVolumeClaim", namespace), 60)

    install({**values, "settings": {"log_level": "warning"}})  # a new setting alone rolls the pod
    (daemons,) = cluster.items("apps/v1", "DaemonSet", namespace)
    rolling = {"maxSurge": 0, "maxUnavailable": values.get("maxUnavailable", 1)}
    assert daemons["spec"]["updateStrategy"]["rollingUpdate"] == rolling

    cluster.helm("uninstall", "tierd", f"--namespace={namespace}")
    eventually(lambda: not installed() and not cluster.items("v1", "Pod", namespace), 90)


@both
def test_host_folders_are_all_that_baseline_would_refuse(cluster, values):
    spec = settings_and_pod(values)[1]
    del spec["priorityClassName"]
    metadata = {"name": "daemon", "namespace": "engines"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    with pytest.raises(Refused, match="hostPath"):
        cluster.admit(pod)
    spec["volumes"] = [{"name": each["name"], "emptyDir": {}} for each in spec["volumes"]]
    cluster.admit(pod)
    for container in spec["initContainers"] + spec["containers"]:
        assert container["securityContext"]["readOnlyRootFilesystem"]
    assert spec["containers"][0]["securityContext"]["runAsNonRoot"]


@both
def test_memory_and_grace_period_follow_from_the_settings(values):
    settings, pod = settings_and_pod(values)
    needed = parse_size(settings["ram"]["size"]) + BASE_BYTES + parse_size("256Mi")
    needed += settings["index"]["max_blocks"] * BYTES_PER_BLOCK + ("gpu" in values) * (1 << 30)
    (container,) = pod["containers"]
    for kind in ("requests", "limits"):
        assert 0 <= parse_size(container["resources"][kind]["memory"]) - needed < 1 << 20
    assert pod["terminationGracePeriodSeconds"] > parse_duration(settings["flush_timeout"]) + 6
    sees_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert sees_gpus == ("gpu" in values) == ("runtimeClassName" in pod)


def test_network_policy_with_no_peers_lets_nobody_in():
    values = {"grpc": {"enabled": True}, "networkPolicy": {"enabled": True}}
    assert render(values)["NetworkPolicy"]["spec"]["ingress"] == []
    rules = render(FULLEST)["NetworkPolicy"]["spec"]["ingress"]
    assert [rule["ports"] for rule in rules if rule["from"]] == [
        [{"port": "http"}],
        [{"port": "grpc"}],
    ]


def test_misspelt_value_is_refused_in_every_section():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    sections = [name for name, value in defaults.items() if isinstance(value, dict) and value]
    for prefix in ("", *(f"{name}." for name in sections)):
        assert "misspelt" in refusal(f"{prefix}misspelt=1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("ram.size=64", "size"),
        ("disk.type=nvme", "type"),
        ("disk.type=claim disk.hostPath={/mnt/a,/mnt/b}", "several drives need"),
        ("disk.hostPath={/mnt/a,/mnt/a}", "hostPath"),
        ("socket.hostPath=/run", "hostPath"),
        ("maxUnavailable=0", "maxUnavailable"),
        ("shared.enabled=true", "either"),
        ("shared.enabled=true shared.url=file:///kv shared.existingClaim=kv", "either"),
        ("shared.enabled=true shared.url=s3://kv shared.urlSecret=kv", "either"),
        ("shared.enabled=true shared.url=valkey://:pw@kv", "use shared.urlSecret"),
        ("cluster.enabled=true cluster.port=9470", "must differ"),
        ("cluster.enabled=true cluster.index.caSecret=ca", "needs cluster.index.urlSecret"),
        ("cluster.index.bundled.misspelt=1", "misspelt"),
        ("settings.cluster.listen=off", "settings.cluster.listen"),
        ("settings.ram.size=1Gi", "settings.ram.size"),
        ("settings.http=off", "settings.http"),
    ],
)
def test_bad_value_is_refused(settings, message):
    assert message in refusal(*settings.split())


def test_chart_and_examples_name_this_version():
    image = settings_and_pod({})[1]["containers"][0]["image"]
    assert image == f"tierd:{wire.VERSION}"
    for name in ("cpu-client.yaml", "baseline.yaml"):
        assert example(name)["Pod"]["spec"]["containers"][0]["image"] == image


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.y*ml")))
def test_example_is_admitted(cluster, name):
    assert manifests(name)
    for manifest in manifests(name):
        metadata = manifest["metadata"]
        if manifest["kind"] == "Namespace":
            cluster.add_namespace(metadata["name"], metadata.get("labels"))
            continue
        cluster.admit(manifest)
        # Pod Security only warns about a template, so try the pod that it would make.
        if template := manifest.get("spec", {}).get("template"):
            cluster.admit({**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata})
