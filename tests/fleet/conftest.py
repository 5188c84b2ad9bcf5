from contextlib import ExitStack, closing

import pytest

from tests.support.fleet import Fleet
from tests.support.network import Relay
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


@pytest.fixture
def fleet(start_valkey, start_daemon, tmp_path):
    return Fleet(start_daemon, start_valkey(), tmp_path)


@pytest.fixture
def start_relay():
    with ExitStack() as stack:
        yield lambda port: stack.enter_context(closing(Relay(port)))
