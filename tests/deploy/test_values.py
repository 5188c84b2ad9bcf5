"""Values as people write them give the same objects as their clean form."""

import shutil
from copy import deepcopy

import pytest
import yaml

from tests.deploy.values import FULLEST
from tests.support.tools import CHART, attempt, run

DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())
# Every template renders with these, and none generates a secret.
EVERYTHING = {
    **{name: {"enabled": True} for name in ("disk", "gpu", "networkPolicy")},
    **{name: {"enabled": True} for name in ("podMonitor", "alerts", "dashboard")},
    "grpc": {"enabled": True, "tls": {"existingSecret": "grpc", "clientCaSecret": "clients"}},
    "encryption": {"existingSecret": "keys", "key": "new"},
    "shared": {"enabled": True, "existingClaim": "kv"},
    "cluster": {
        "enabled": True,
        "existingSecret": "fleet",
        "tls": {"existingSecret": "tls"},
        "index": {"bundled": {"existingSecret": "index"}},
    },
    "tenants": {"acme": {}},
    "tokens": {"existingSecret": "tokens"},
}


def objects(values="", *settings, chart=CHART):
    text = values if isinstance(values, str) else yaml.safe_dump(values)
    flags = (f"--set={each}" for each in settings)
    rendered = run("helm", "template", "tierd", chart, "--values=-", *flags, input=text)
    return list(filter(None, yaml.safe_load_all(rendered)))


def is_section(name, default):
    return isinstance(default, dict) and default and name != "labels"


def blanked(given, blank, defaults=DEFAULTS):
    """`given`, with each other value blank, and then with the clean form of that."""
    odd, clean = deepcopy(given), deepcopy(given)
    for name, default in defaults.items():
        if is_section(name, default):
            odd[name], clean[name] = blanked(given.get(name, {}), blank, default)
        elif name not in given:
            odd[name] = blank
            if isinstance(default, list):
                clean[name] = []
            elif isinstance(default, dict):
                clean[name] = dict.fromkeys(default)
            elif name == "caKey" and blank == "":
                clean[name] = ""
    return odd, clean


@pytest.fixture
def parent(tmp_path):
    def parent(**dependency):
        shutil.copytree(CHART, tmp_path / "charts/tierd")
        dependencies = [{"name": "tierd", "version": "*", **dependency}]
        chart = {"apiVersion": "v2", "name": "a", "version": "1.0.0", "dependencies": dependencies}
        (tmp_path / "Chart.yaml").write_text(yaml.safe_dump(chart))
        return tmp_path

    return parent


def test_defaults_for_blank_values_are_those_of_values_yaml():
    assert yaml.safe_load((CHART / "files/defaults.yaml").read_text()) == DEFAULTS


@pytest.mark.parametrize("name", ["tierd", "cache"])
def test_chart_as_a_dependency_follows_its_condition_and_gives_the_same_objects(parent, name):
    chart = parent(condition=f"{name}.enabled", **({"alias": name} if name != "tierd" else {}))
    for values in ({}, FULLEST, *(blanked(EVERYTHING, blank)[0] for blank in (None, ""))):
        given = {name: {"enabled": True, **values}, "global": {"imageRegistry": "example"}}
        assert objects(given, chart=chart) == objects(values)
    assert objects({name: {"enabled": False}}, chart=chart) == []


@pytest.mark.parametrize("given", [{}, EVERYTHING], ids=["default", "everything"])
@pytest.mark.parametrize("blank", [None, ""])
def test_blank_value_takes_its_default_and_a_blank_list_or_mapping_is_empty(given, blank):
    odd, clean = blanked(given, blank)
    assert objects(odd) == objects(clean)


@pytest.mark.parametrize("blank", [None, ""])
def test_blank_section_takes_its_defaults(blank):
    sections = [name for name, default in DEFAULTS.items() if is_section(name, default)]
    assert objects(dict.fromkeys([*sections, "global"], blank)) == objects()


@pytest.mark.parametrize(
    ("odd", "clean"),
    [
        ("disk: {hostPath: /mnt/nvme/}", "disk: {hostPath: /mnt/nvme}"),
        ("disk: {hostPath: [/mnt/a/, null, /mnt//b//]}", "disk: {hostPath: [/mnt/a, /mnt/b]}"),
        ("socket: {hostPath: /run/kv/}", "socket: {hostPath: /run/kv}"),
        ("ram: {path: /dev//shm/kv/}", "ram: {path: /dev/shm/kv}"),
        ("securityContext: {privileged: null, capabilities: {add: null}}", "{}"),
        ("image: {repository: example/tierd/}", "image: {repository: example/tierd}"),
        *(
            (f"socket: {{mode: {mode}}}", "socket: {mode: '0750'}")
            for mode in ("0750", "0o750", "750", "'750'")
        ),
        (
            "encryption: {key: 20260201, oldKeys: [20260101, null, a, a, 20260201]}",
            "encryption: {key: '20260201', oldKeys: ['20260101', a]}",
        ),
        ("priorityClass: {existing: 100}", "priorityClass: {existing: '100'}"),
        ("nodeSelector: {gpu: true, n: 8, old: null}", "nodeSelector: {gpu: 'true', n: '8'}"),
        ("podLabels: {build: 20260101}", "podLabels: {build: '20260101'}"),
        ("extraEnv: [{name: A, value: 0}, null]", "extraEnv: [{name: A, value: '0'}]"),
        ("tolerations: [{key: a, value: true}]", "tolerations: [{key: a, value: 'true'}]"),
        ("settings: {http: null, ram: {size: ''}, record: {path: null}}", "{}"),
        ("tenants: {acme: {ramQuota: null}, blue: null}", "tenants: {blue: {}}"),
    ],
)
def test_value_in_a_file_is_read_as_it_was_meant(odd, clean, tmp_path):
    def rendered(text):
        (tmp_path / "base.yaml").write_text(yaml.safe_dump(EVERYTHING))
        files = f"--values={tmp_path}/base.yaml", "--values=-"
        return run("helm", "template", "tierd", CHART, *files, input=text)

    assert rendered(odd) == rendered(clean)


@pytest.mark.parametrize(
    ("setting", "clean"),
    [
        ("socket.mode=0750", {"socket": {"mode": "0750"}}),
        ("socket.mode=750", {"socket": {"mode": "0750"}}),
        ("image.tag=2", {"image": {"tag": "2"}}),
        ("nodeSelector.gpu=true", {"nodeSelector": {"gpu": "true"}}),
        *((f"tolerations={empty}", {"tolerations": []}) for empty in ("", "null", "{}")),
    ],
)
def test_value_from_set_is_read_as_it_was_meant(setting, clean):
    assert objects("", setting) == objects(clean) != objects()


def test_mode_reaches_chmod_in_octal():
    assert "chmod 0750 /run/tierd" in str(objects("socket: {mode: 0750}"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("image: {tag: 1.10}", "tag"),
        ("image: {tag: 1.0}", "put it in quotes"),
        ("image: {tag: 0123456}", "put it in quotes"),
        ("socket: {mode: 0777}", "mode"),
        ("socket: {hostPath: /run/}", "hostPath"),
        ("disk: {hostPath: [/mnt/a, /mnt/a/]}", "none twice"),
        ("disk: {enabled: 'false'}", "enabled"),
        ("disk: nvme", "disk"),
        ("resources: {cpuLimit: 500m}", "below the request"),
        ("shared: {enabled: true, url: null}", "either"),
        ("tenants: {acme: null}", "go together"),
    ],
)
def test_value_that_is_unsafe_or_unclear_is_still_refused(values, message):
    result = attempt("helm", "template", CHART, "--values=-", input=values)
    assert result.returncode and message in result.stderr
