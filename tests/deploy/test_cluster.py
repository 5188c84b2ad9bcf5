"""The chart's fleet index, peers and secrets."""

import json

import pytest
import yaml

from tests.deploy.node import POD_IP
from tests.deploy.test_pods import GET, PUT, client
from tests.deploy.values import FULLEST, render
from tests.support.daemon import eventually
from tests.support.s3 import ENVIRONMENT
from tests.support.tools import attempt, program
from tests.support.valkey import make_certificate
from tierd.core.units import parse_address

SMALL = {"ram": {"size": "64Mi"}}
BUNDLED = {**SMALL, "cluster": {"enabled": True}, "grpc": {"enabled": True}}
LOCATE = "\nprint(*(each.address for each in blocks.locate(keys)))"


def index_pod(cluster, namespace):
    (deployment,) = cluster.items("apps/v1", "Deployment", namespace)
    template = deployment["spec"]["template"]
    metadata = {**template["metadata"], "name": "index", "namespace": namespace}
    return {**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata}


def valkey_pod(*arguments):
    container = {"command": ["valkey-server"], "args": [*map(str, arguments), "--save", ""]}
    return {"metadata": {}, "spec": {"containers": [container]}}


def ask(daemon, *arguments):
    """What the server beside it replies."""
    return attempt("nsenter", daemon.network, program("valkey-cli"), *arguments).stdout.strip()


def has_keys(daemon, *login):
    count = ask(daemon, *login, "dbsize")
    return count.isdecimal() and int(count) > 0


def selects(selector, template):
    return selector.items() <= template["metadata"]["labels"].items()


def test_all_is_off_by_default():
    assert set(render({})) == {"ConfigMap", "DaemonSet", "PriorityClass"}
    assert not any(word in str(render({})["DaemonSet"]) for word in ("secret", "9472"))


def test_generated_secrets_outlast_an_upgrade(cluster, namespace, install):
    def secrets():
        names = ("tierd", "tierd-index")
        return [text for name in names for text in cluster.secret(namespace, name).values()]

    install(BUNDLED)
    first = secrets()
    assert len(set(first)) == 2 and all(len(text) >= 16 and text.isalnum() for text in first)
    install({**BUNDLED, "settings": {"cluster": {"lease": "30s"}}})
    assert secrets() == first
    for version, kind in (("v1", "ConfigMap"), ("apps/v1", "DaemonSet"), ("apps/v1", "Deployment")):
        assert not any(text in str(cluster.items(version, kind, namespace)) for text in first)


def test_bundled_index_is_admitted_as_restricted(cluster, namespace, install):
    install(BUNDLED)
    cluster.add_namespace("strict", {"pod-security.kubernetes.io/enforce": "restricted"})
    pod = index_pod(cluster, namespace)
    pod["metadata"]["namespace"] = "strict"
    assert cluster.admit(pod)["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


def test_services_and_policies_tell_daemons_from_the_index(install):
    install(values := {**FULLEST, "cluster": {"enabled": True}})
    objects = render(values)
    pods = {"": objects["DaemonSet"], "index ": objects["index Deployment"]}
    pods = {part: each["spec"]["template"] for part, each in pods.items()}

    def chosen(selector):
        return [part for part, pod in pods.items() if selects(selector, pod)]

    assert chosen(objects["PodMonitor"]["spec"]["selector"]["matchLabels"]) == [""]
    for part, ports in (("", ["http", "grpc", "peer"]), ("index ", ["valkey"])):
        policy = objects[f"{part}NetworkPolicy"]["spec"]
        assert chosen(objects[f"{part}Service"]["spec"]["selector"]) == [part]
        assert chosen(policy["podSelector"]["matchLabels"]) == [part]
        assert [port["port"] for rule in policy["ingress"] for port in rule["ports"]] == ports
        assert [port["name"] for port in pods[part]["spec"]["containers"][0]["ports"]] == ports
        (allowed,) = policy["ingress"][-1]["from"]
        assert list(allowed) == ["podSelector"]
        assert chosen(allowed["podSelector"]["matchLabels"]) == [""]


@pytest.mark.parametrize(("host", "pod_ip"), [("0.0.0.0", "10.0.0.7"), ("::", "fd00::7")])
def test_peer_addresses_parse_in_both_families(host, pod_ip):
    objects = render({"listenHost": host, "cluster": {"enabled": True, "port": 7000}})
    listen = yaml.safe_load(objects["ConfigMap"]["data"]["tierd.yaml"])["cluster"]["listen"]
    variables = objects["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["env"]
    (advertise,) = (each["value"] for each in variables if each["name"].endswith("ADVERTISE"))
    assert parse_address(listen) == (host, 7000)
    assert parse_address(advertise.replace("$(POD_IP)", pod_ip)) == (pod_ip, 7000)


def test_daemon_joins_the_bundled_index(node, cluster, namespace, install):
    node.hosts.append(f"tierd-index.{namespace}.svc")
    daemon = node.start_daemon(install(BUNDLED))
    node.start_beside(daemon, index_pod(cluster, namespace))
    assert node.output(client("python", "-c", PUT + LOCATE)).split() == [f"{POD_IP}:9471"]
    password = cluster.secret(namespace, "tierd-index")["password"]
    eventually(lambda: has_keys(daemon, "-a", password), 30)
    assert "NOAUTH" in ask(daemon, "dbsize") and password not in daemon.log
    assert ask(daemon, "-a", password, "config", "get", "maxmemory").split()[1] == str(768 << 20)


def test_own_secrets_give_an_external_index_a_shared_url_and_tls(
    node, cluster, namespace, install, tmp_path
):
    cert, key = make_certificate(tmp_path)
    url = "valkeys://:p%40ss@127.0.0.1:6379/{}?ssl_ca_certs=/etc/tierd-{}-ca/ca.crt"
    for name, data in {
        "ca": {"ca.crt": cert.read_text()},
        "peers": {"tls.crt": cert.read_text(), "tls.key": key.read_text()},
        "mine": {"secret": "sixteen characters\n"},
        "index": {"url": url.format(0, "index")},
        "shared": {"url": url.format(1, "shared")},
    }.items():
        cluster.add_secret(namespace, name, data)
    own = {"existingSecret": "mine", "tls": {"existingSecret": "peers", "caKey": ""}}
    values = {
        **SMALL,
        "cluster": {"enabled": True, "index": {"urlSecret": "index", "caSecret": "ca"}, **own},
        "shared": {"enabled": True, "urlSecret": "shared", "caSecret": "ca"},
    }
    assert set(render(values)) == {"ConfigMap", "DaemonSet", "PriorityClass"}
    daemon = node.start_daemon(install(values))
    tls = ("--tls-port", 6379, "--tls-cert-file", cert, "--tls-key-file", key, "--port", 0)
    node.start_beside(daemon, valkey_pod(*tls, "--tls-auth-clients", "no", "--requirepass", "p@ss"))
    node.output(client("python", "-c", PUT))
    for database in (0, 1):
        login = ("--tls", "--cacert", cert, "-a", "p@ss", "-n", database)
        eventually(lambda login=login: has_keys(daemon, *login), 30)
    eventually(lambda: not shared_error(node), 30)
    node.output(client("python", "-c", PUT + "blocks.demote(keys)"))
    assert node.output(client("python", "-c", GET)) == "shared 8 True\n"
    hello = (program("openssl"), "s_client", "-connect", f"{POD_IP}:9472")
    # openssl also prints the daemon's binary greeting, if that arrives before it hangs up.
    said = attempt("nsenter", daemon.network, *hello, input="", errors="replace").stdout
    assert "CN=node" in said.replace(" ", "")
    assert "p%40ss" not in daemon.log and "p@ss" not in daemon.log


def shared_error(node):
    return json.loads(node.output(client("tierd", "status", "--json")))["tiers"][-1]["error"]


def test_s3_keys_come_from_a_secret(node, cluster, namespace, install):
    """Nothing listens there, so getting as far as a refused connection shows that it had keys."""
    cluster.add_secret(namespace, "aws", ENVIRONMENT)
    shared = {"url": "s3://kv?endpoint_url=http://127.0.0.1:1", "credentialsSecret": "aws"}
    node.start_daemon(install({**SMALL, "shared": {"enabled": True, **shared}}))
    assert "Connection refused" in eventually(lambda: shared_error(node), 30)
