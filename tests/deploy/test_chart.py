"""The chart and the examples, before a real API server."""

from dataclasses import astuple

import pytest
import yaml

from tests.deploy.cluster import NODE, Refused
from tests.deploy.values import FULLEST, LAPTOP, example, manifests, render, settings_and_pod
from tests.support.daemon import eventually
from tests.support.tools import CHART, EXAMPLES, attempt, run
from tierd.core.units import parse_duration, parse_size
from tierd.settings.load import load
from tierd.settings.memory import BASE_BYTES, BYTES_PER_BLOCK, SEAL_BYTES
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

    install({**values, "settings": {"ram": {"policy": "lru"}}})  # this alone rolls the pod
    (daemons,) = cluster.items("apps/v1", "DaemonSet", namespace)
    rolling = {"maxSurge": 0, "maxUnavailable": values.get("maxUnavailable", 1)}
    assert daemons["spec"]["updateStrategy"]["rollingUpdate"] == rolling
    assert daemons["spec"].get("minReadySeconds") == values.get("minReadySeconds")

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
    mapped = parse_size(settings["ram"]["size"]) + settings["index"]["max_blocks"] * BYTES_PER_BLOCK
    page_tables, contexts = mapped // 4096 * 8, parse_size("1Gi") + 7 * parse_size("512Mi")
    needed = mapped + page_tables + BASE_BYTES + parse_size("256Mi") + ("gpu" in values) * contexts
    (container,) = pod["containers"]
    for kind in ("requests", "limits"):
        assert 0 <= parse_size(container["resources"][kind]["memory"]) - needed < 1 << 20
    assert pod["terminationGracePeriodSeconds"] > parse_duration(settings["flush_timeout"]) + 16
    sees_gpus = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"} in container["env"]
    assert sees_gpus == ("gpu" in values) == ("runtimeClassName" in pod)


@pytest.mark.parametrize("seconds", [300, 3600])
def test_grace_period_outlasts_the_drain_a_long_flush_and_the_seal(seconds):
    pod = settings_and_pod({"flushSeconds": seconds})[1]
    assert pod["terminationGracePeriodSeconds"] > 6 + seconds + 10


def resources(values):
    """The daemon's requests and limits of memory and huge pages, in Mi."""
    found = settings_and_pod(values)[1]["containers"][0]["resources"]
    return [
        {name: parse_size(size) >> 20 for name, size in found[kind].items() if name != "cpu"}
        for kind in ("requests", "limits")
    ]


@pytest.mark.parametrize(
    ("values", "blocks"),
    [
        ({}, 1_000_000),
        ({"disk": {"size": "8Ti"}}, 1_000_000),
        ({"disk": {"enabled": True, "size": "8Ti"}}, (8 << 20) + 4096),
        ({"ram": {"size": "128Gi"}, "index": {"blockSize": "64Ki"}}, 2 << 20),
        ({"disk": {"enabled": True, "size": "8Ti"}, "index": {"maxBlocks": 10**6}}, 10**6),
        ({"disk": {"enabled": True, "size": "8Ti"}, "index": {"blockSize": "4Ki"}}, 1 << 30),
    ],
)
def test_index_follows_the_tiers_unless_it_is_set(values, blocks):
    settings, pod = settings_and_pod(values)
    assert settings["index"]["max_blocks"] == blocks
    limit = parse_size(pod["containers"][0]["resources"]["limits"]["memory"])
    assert limit > parse_size(settings["ram"]["size"]) + BASE_BYTES + blocks * BYTES_PER_BLOCK


@pytest.mark.parametrize(
    "keys",
    [
        {"encryption": {"existingSecret": "keys", "key": "a"}},
        {"encryption": {"existingSecret": "keys", "oldKeys": ["a"]}},
        {"settings": {"encryption": {"key_file": "/own/key"}}},
        {"settings": {"encryption": {"old_key_files": ["/own/key"]}}},
    ],
)
def test_memory_counts_a_seal_for_each_block_if_there_are_keys(keys):
    index = {"index": {"maxBlocks": 512 << 20}}  # Each byte of an entry is 513Mi, with page tables.
    assert resources(index | keys)[1]["memory"] - resources(index)[1]["memory"] == 513 * SEAL_BYTES


def test_memory_counts_a_context_for_each_gpu():
    def added(**gpu):
        return resources({"gpu": {"enabled": True, **gpu}})[1]["memory"] - without

    without = resources({})[1]["memory"]
    assert added(count=1) == 1024
    assert added(count=4, hostMemory="2Gi", contextMemory="100Mi") == 2048 + 300


def test_ram_path_adds_its_seal_and_huge_pages_leave_the_memory_request():
    ram = {"size": "63.5Gi", "path": "/mnt/ram/tierd"}
    plain = resources({"ram": {"size": ram["size"]}})[1]["memory"]
    requests, limits = resources({"ram": ram})
    assert requests == limits and 60 + 10 <= limits["memory"] - plain < 100
    for page, wanted in (("2Mi", 65024 + 78), ("1Gi", 65 * 1024)):
        huge_requests, huge_limits = resources({"ram": {**ram, "hugePages": page}})
        assert huge_requests == {"memory": plain - 65024, f"hugepages-{page}": wanted}
        assert huge_limits == {**limits, f"hugepages-{page}": wanted}


def test_cpu_limit_and_security_contexts_reach_the_pod(install):
    selinux = {"seLinuxOptions": {"type": "spc_t"}}
    context = {"readOnlyRootFilesystem": False, "capabilities": {"add": ["IPC_LOCK"]}}
    pod = install(
        {
            "resources": {"cpuLimit": 1},
            "securityContext": context,
            "podSecurityContext": selinux,
        }
    )
    assert pod["status"]["qosClass"] == "Guaranteed"
    spec = pod["spec"]
    assert spec["securityContext"] == {**selinux, "seccompProfile": {"type": "RuntimeDefault"}}
    assert spec["containers"][0]["securityContext"] == {
        **settings_and_pod({})[1]["containers"][0]["securityContext"],
        "readOnlyRootFilesystem": False,
        "capabilities": {"add": ["IPC_LOCK"], "drop": ["ALL"]},
    }
    huge = {"path": "/dev/hugepages/tierd", "hugePages": "2Mi"}
    (daemon,) = install({"securityContext": {"privileged": True}, "ram": huge})["spec"][
        "containers"
    ]
    assert daemon["securityContext"]["privileged"]
    assert set(daemon["resources"]["limits"]) == {"memory", "hugepages-2Mi"}


_REQUIRED = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{}]}}
_PREFERRED = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1}]}
_GRPC_TLS = {"grpc": {"enabled": True, "tls": {"existingSecret": "tls"}}}
_OWN_GRPC_TLS = {"grpc": {"enabled": True}, "settings": {"tls": {"cert_file": "/own/both.pem"}}}


def _quotas(**tenants):
    return {"tenants": tenants, "tokens": {"existingSecret": "t"}, "disk": {"enabled": True}}


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        ({}, None),
        ({"nodeSelector": {}}, "every Linux node"),
        ({"nodeSelector": {"kubernetes.io/os": "linux"}}, "every Linux node"),
        ({"nodeSelector": {}, "affinity": {"nodeAffinity": _PREFERRED}}, "every Linux node"),
        ({"nodeSelector": {}, "affinity": {"nodeAffinity": None}}, "every Linux node"),
        ({"nodeSelector": {}, "affinity": {"nodeAffinity": _REQUIRED}}, None),
        ({"networkPolicy": {"enabled": True}}, "locks Prometheus out"),
        ({"networkPolicy": FULLEST["networkPolicy"]}, None),
        (_quotas(a={"ramQuota": "4Gi", "diskQuota": "100Gi"}, b={}), None),
        (_quotas(a={"ramQuota": "4097Mi"}), "tenants.a.ramQuota is 4097Mi, but ram.size"),
        (_quotas(a={"diskQuota": "1Ti"}), "tenants.a.diskQuota is 1Ti, but disk.size"),
        (_quotas(a={"ramQuota": "3Gi"}, b={"ramQuota": "2Gi"}), "add up to more than ram.size"),
        ({"encryption": {"existingSecret": "k", "oldKeys": ["a"]}}, "stored in clear text"),
        ({"grpc": {"tls": {"existingSecret": "tls"}}}, "protects nothing"),
        (_GRPC_TLS, None),
        (_GRPC_TLS | {"cluster": {"enabled": True}}, "between peers in clear text"),
        (_OWN_GRPC_TLS | {"cluster": {"enabled": True}}, "between peers in clear text"),
        (_GRPC_TLS | {"cluster": {"enabled": True, "tls": {"existingSecret": "peers"}}}, None),
        ({"index": {"maxBlocks": 4095}}, "room for 4096 of 1Mi"),
    ],
)
def test_likely_mistake_draws_a_warning_in_the_notes_and_the_manifest(values, warning):
    given = yaml.safe_dump({"nodeSelector": {"gpu": "yes"}, **values})
    printed = run("helm", "install", "t", CHART, "--dry-run=client", "--values=-", input=given)
    for text in printed.split("\nNOTES:\n"):
        found = [warning in line for line in text.splitlines() if "WARNING" in line]
        assert found == [True] * bool(warning), text
    assert printed.count("WARNING") == 2 * bool(warning)


def test_tls_and_encryption_name_files_of_secrets_that_are_mounted_whole(tmp_path):
    def secret_and_key(path):
        (mount,) = [each for each in mounts if each["mountPath"] == str(path.parent)]
        assert mount["readOnly"] and "subPath" not in mount
        (volume,) = [each for each in pod["volumes"] if each["name"] == mount["name"]]
        return f"{volume['secret']['secretName']}/{path.name}"

    tls = {"existingSecret": "server", "clientCaSecret": "clients", "clientCaKey": "all.pem"}
    keys = {"existingSecret": "keys", "key": "c", "oldKeys": ["a", "b"], "refuseClearText": True}
    values = {"grpc": {"enabled": True, "tls": tls}, "encryption": keys}
    values |= {**LAPTOP, "settings": {"disk": {"policy": "adaptive"}}}
    objects = render(values)
    (config := tmp_path / "tierd.yaml").write_text(objects["ConfigMap"]["data"]["tierd.yaml"])
    settings, pod = load(str(config), {}, {}), objects["DaemonSet"]["spec"]["template"]["spec"]
    mounts, encryption = pod["containers"][0]["volumeMounts"], settings.encryption
    paths = *astuple(settings.tls), encryption.key_file, *encryption.old_key_files
    assert list(map(secret_and_key, paths)) == [
        *("server/tls.crt", "server/tls.key", "clients/all.pem"),
        *("keys/c", "keys/a", "keys/b"),
    ]
    assert encryption.refuse_clear_text and settings.disk.policy == "adaptive"


def test_settings_may_name_a_key_and_a_certificate_of_the_users_own():
    own = {"tls": {"cert_file": "/own/both.pem"}, "encryption": {"key_file": "/own/key"}}
    assert own.items() <= settings_and_pod({"grpc": {"enabled": True}, "settings": own})[0].items()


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
        ("settings.ram.path=/dev/shm/a", "settings.ram.path"),
        ("ram.path=/run/tierd/", "inside socket.hostPath"),
        ("ram.hugePages=2Mi", "needs ram.path"),
        ("index.blockSize=0Ki", "blockSize"),
        ("updateStrategy=Recreate", "updateStrategy"),
        ("securityContext.runAsUser=5", "at the top of the values"),
        ("settings.http=off", "settings.http"),
        ("grpc.enabled=true grpc.tls.clientCaSecret=ca", "TLS would stay off"),
        ("grpc.tls.misspelt=1", "misspelt"),
        ("grpc.enabled=true grpc.tls.existingSecret=a settings.tls.key_file=/a", "settings.tls"),
        ("encryption.existingSecret=keys", "go together"),
        ("encryption.key=a", "go together"),
        ("encryption.refuseClearText=true", "needs encryption.key"),
        ("encryption.existingSecret=k encryption.key=../a", "key"),
        ("encryption.existingSecret=k encryption.oldKeys={a,b,c,d,e,f,g,h,i}", "oldKeys"),
        (
            "encryption.existingSecret=k encryption.key=a settings.encryption.key_file=/a",
            "settings.encryption.key_file",
        ),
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
