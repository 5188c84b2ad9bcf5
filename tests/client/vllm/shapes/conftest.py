from functools import cache

import pytest

from tests.client.vllm.serve.cache import Cache, story
from tests.client.vllm.shapes.cluster import Cluster
from tests.support.faulty import FaultyDaemon
from tests.support.fleet import Fleet
from tests.support.valkey import Valkey


@pytest.fixture(scope="session", autouse=True)
def plain():
    """An engine with no cache at all. It starts beside the first test's own."""
    with Cluster() as cluster:
        yield cluster.engine(None, None, "--no-enable-prefix-caching")


@pytest.fixture(scope="session")
def tell(plain):
    """Returns a prompt with this secret, and the tokens that it must get."""

    @cache
    def tell(secret, **length):
        prompt = story(plain.ready(), secret, **length)
        return prompt, plain.complete(prompt)["token_ids"]

    return tell


@pytest.fixture(scope="class")
def cluster(start_class_daemon):
    with Cluster() as cluster:  # The engines stop before their daemons.
        yield cluster


@pytest.fixture(scope="class")
def nodes(start_class_daemon):
    """Two daemons that know nothing of each other."""
    settings = {"kind": FaultyDaemon, "ram_size": "256Mi", "disk_size": "512Mi"}
    return [Cache(start_class_daemon(**settings)) for _ in "ab"]


@pytest.fixture(scope="class")
def fleet_nodes(start_class_daemon, tmp_path_factory):
    """Two daemons of one fleet."""
    folder = tmp_path_factory.mktemp("fleet")
    index = Valkey(folder / "valkey")
    fleet = Fleet(start_class_daemon, index, folder)
    yield [Cache(fleet.node(name, FaultyDaemon, ram_size="256Mi")) for name in "ab"]
    index.kill()
