import pytest

from tests.support.valkey import Valkey


@pytest.fixture
def start_valkey(tmp_path):
    servers = []

    def start(**settings):
        servers.append(Valkey(tmp_path / f"valkey-{len(servers)}", **settings))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()
