"""In each example for llm-d, the router's configuration and the pods agree."""

import json

import pytest
import yaml

from tests.support.tools import EXAMPLES

ROUTED, DISAGGREGATED = "llm-d.yaml", "llm-d-disaggregated.yaml"
POOL_PORT = 8000
MOST_RANKS = 8  # An InferencePool has at most this many target ports.


class Example:
    def __init__(self, name):
        config_map, *deployments = yaml.safe_load_all((EXAMPLES / name).read_text())
        self.router = yaml.safe_load(config_map["data"]["config.yaml"])
        self.plugins = {each["type"]: each.get("parameters") for each in self.router["plugins"]}
        self.replicas = sum(each["spec"].get("replicas", 1) for each in deployments)
        templates = [each["spec"]["template"] for each in deployments]
        self.pods = {each["metadata"]["labels"]["llm-d.ai/role"]: each for each in templates}

    def container(self, role, name="vllm"):
        spec = self.pods[role]["spec"]
        return {each["name"]: each for each in spec["initContainers"] + spec["containers"]}[name]


def flag(container, name):
    words = [word for each in container["args"] for word in each.split("=", 1)]
    return words[words.index(name) + 1]


def ports(container):
    return {each["name"]: each["containerPort"] for each in container["ports"]}


@pytest.fixture
def vllm():
    return Example(ROUTED).container("decode")


@pytest.fixture
def events(vllm):
    return json.loads(flag(vllm, "--kv-events-config"))


@pytest.fixture
def producer():
    return Example(ROUTED).plugins["precise-prefix-cache-producer"]


@pytest.mark.parametrize("name", [ROUTED, DISAGGREGATED])
def test_router_refers_only_to_plugins_that_it_declares(name):
    example = Example(name)
    sources = example.router.get("dataLayer", {}).get("sources", [])
    uses = [each for profile in example.router["schedulingProfiles"] for each in profile["plugins"]]
    uses += sources + [each for source in sources for each in source["extractors"]]
    assert uses and {each["pluginRef"] for each in uses} <= example.plugins.keys()


def test_routing_survives_a_router_restart(vllm, events, producer):
    """A replay socket would end it, and only tokens teach a new router a block."""
    assert "replaySocketPort" not in producer["kvEventsConfig"]["podDiscoveryConfig"]
    assert "replay_endpoint" not in events
    options = json.loads(flag(vllm, "--kv-transfer-config"))["kv_connector_extra_config"]
    assert options["keep_tokens"]


def test_router_dials_the_event_port_and_each_rank_has_room_for_its_own(vllm, events, producer):
    port = producer["kvEventsConfig"]["podDiscoveryConfig"]["socketPort"]
    assert events["enable_kv_cache_events"] and events["endpoint"] == f"tcp://*:{port}"
    assert (ports(vllm)["kv-events"], ports(vllm)["http"]) == (port, POOL_PORT)
    taken = [first + rank for first in ports(vllm).values() for rank in range(MOST_RANKS)]
    assert len(set(taken)) == len(taken)


def test_router_hashes_the_engines_blocks_under_the_engines_model(vllm, events, producer):
    plugins, (prefix, _, model) = Example(ROUTED).plugins, events["topic"].split("@")
    assert prefix == "kv"
    assert model == vllm["command"][-1] == plugins["token-producer"]["modelName"]
    assert producer["tokenProcessorConfig"]["blockSizeTokens"] == int(flag(vllm, "--block-size"))
    scorer = plugins["prefix-cache-scorer"]
    assert scorer["prefixMatchInfoProducerName"] == "precise-prefix-cache-producer"


def test_router_weighs_every_tier_and_has_room_for_every_replica(producer):
    indexer = producer["indexerConfig"]
    weights = {each["name"]: each["weight"] for each in indexer["kvCacheBackendConfigs"]}
    assert weights["gpu"] > weights["cpu"] > weights["storage"] > 0
    entries = indexer["kvBlockIndexConfig"]["inMemoryConfig"]["podCacheSize"]
    assert entries >= 2 * MOST_RANKS * Example(ROUTED).replicas


@pytest.mark.parametrize("role, kv_role", [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_prefiller_and_decoder_use_nixl_and_tierd_and_recompute_a_failed_load(role, kv_role):
    example = Example(DISAGGREGATED)
    vllm = example.container(role)
    config = json.loads(flag(vllm, "--kv-transfer-config"))
    assert config["kv_connector"] == "MultiConnector"
    assert config["kv_load_failure_policy"] == "recompute"
    nixl, tierd = config["kv_connector_extra_config"]["connectors"]
    assert nixl == {"kv_connector": "NixlConnector", "kv_role": kv_role}
    assert tierd["kv_connector"] == "TierdConnector"
    assert tierd["kv_connector_module_path"] == "tierd_client.vllm"
    host = {each["name"]: each for each in vllm["env"]}["VLLM_NIXL_SIDE_CHANNEL_HOST"]
    assert host["valueFrom"]["fieldRef"]["fieldPath"] == "status.podIP"
    profiles = {each["name"]: each["plugins"] for each in example.router["schedulingProfiles"]}
    assert {"pluginRef": f"{role}-filter"} in profiles[role]


def test_pools_port_reaches_the_prefiller_and_the_decoders_sidecar():
    example = Example(DISAGGREGATED)
    prefiller, decoder = example.container("prefill"), example.container("decode")
    sidecar = example.container("decode", "routing-sidecar")
    assert int(flag(prefiller, "--port")) == ports(prefiller)["http"] == POOL_PORT
    assert int(flag(sidecar, "--port")) == POOL_PORT != ports(decoder)["http"]
    behind = int(flag(sidecar, "--model-server-port"))
    assert behind == int(flag(decoder, "--port")) == ports(decoder)["http"]
    assert (sidecar["restartPolicy"], flag(sidecar, "--kv-connector")) == ("Always", "nixlv2")
