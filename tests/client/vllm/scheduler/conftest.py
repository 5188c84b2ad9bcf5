import pytest
from vllm.config import ModelConfig, ParallelConfig

from tests.client.vllm.scheduler.configs import CONNECTOR, PAGE_BYTES, engine_config, write_model
from tests.client.vllm.scheduler.driver import Driver
from tests.support.daemon import eventually


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(ram_size="64Mi", disk_size="256Mi")


@pytest.fixture
def start(daemon, model_folder, monkeypatch, request):
    """Starts an engine whose chunks have 2 blocks, or 1 if it has recurrent layers."""

    def engine(
        kinds="full full", ranks=1, blocks=200, drafts=0, overlap=False, weight=1, **changes
    ):
        kinds, model = kinds.split(), changes.pop("model", {})
        events, nodes = changes.pop("events", None), changes.pop("nodes", ())
        children = changes.pop("children", None)  # of a MultiConnector, where None is tierd
        match_unit = changes.pop("match_unit", None)
        addresses = [nodes[rank * len(nodes) // ranks].address for rank in range(ranks) if nodes]
        options = {
            "address": None if nodes else daemon.address,
            "lookup_timeout": 10,
            "chunk_bytes": 4 * PAGE_BYTES // len(set(kinds)),
            **changes.pop("options", {}),
        }
        transfer = {**CONNECTOR, "kv_connector_extra_config": options, **changes}
        if children:
            inner = {"connectors": [each or transfer for each in children]}
            transfer = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
            transfer["kv_connector_extra_config"] = inner
        config = engine_config(model_folder, transfer, ranks, drafts, overlap, **model)
        config.kv_events_config, config.cache_config.prefix_match_unit = events, match_unit
        monkeypatch.setattr(ModelConfig, "use_mla", "mla" in kinds)
        if nodes:
            monkeypatch.setattr(ParallelConfig, "nnodes_within_dp", len(nodes))
            monkeypatch.setenv("TIERD_ADDRESS", daemon.address)  # the scheduler's own
        driver = Driver(config, kinds, blocks, weight, addresses)
        request.addfinalizer(driver.close)
        eventually(lambda: driver.run([1]) == 0 and driver.metrics["connected",])
        return driver

    return engine
