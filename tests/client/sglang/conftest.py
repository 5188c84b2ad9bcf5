import pytest
from prometheus_client import REGISTRY

from tests.client.sglang import pools
from tests.client.sglang.engine import Engine


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(disk_size="256Mi")


@pytest.fixture
def backend(daemon, request):
    def make(pool, options=None, **config):
        storage = pools.backend(
            daemon, pool, options, **{"model_name": request.node.name, **config}
        )
        request.addfinalizer(storage.close)
        return storage

    return make


@pytest.fixture
def engine(backend):
    return lambda pool=None, **options: Engine(backend, pool or pools.mha_pool(), **options)


@pytest.fixture
def metric(request):
    def read(storage, name, **labels):
        storage.get_stats()
        labels |= {"model_name": request.node.name, "dp_rank": "0", "pp_rank": "0", "tp_rank": "0"}
        return REGISTRY.get_sample_value(f"sglang:tierd_{name}", labels)

    return read
