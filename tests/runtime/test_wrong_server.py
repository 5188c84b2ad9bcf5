"""A URL that leads to the wrong kind of port or server, for the shared tier and the index."""

import asyncio
from itertools import product
from urllib.parse import quote

import pytest

from tests.support.daemon import eventually, free_port, tierd
from tests.support.data import KI, chain, get, put
from tierd.runtime.valkey_client import connect

pytestmark = pytest.mark.fleet

PASSWORD = "p@ss-w0rd"
LOGIN = f":{quote(PASSWORD)}@"


def cluster_mode():
    return ["--cluster-enabled", "yes", "--cluster-port", free_port()]


def failure(url):
    with pytest.raises(OSError) as error:
        asyncio.run(connect(url, 10))
    return str(error.value)


@pytest.mark.parametrize(
    ("scheme", "server", "cause"),
    [
        ("redis", {"tls": True}, "speaks TLS: write rediss://"),
        ("rediss", {}, "does not speak TLS: write redis://"),
        ("redis", {"sentinel": True}, "Sentinel"),
        ("redis", {"options": cluster_mode()}, "cluster mode but has no slots"),
        ("redis", {"options": ["--replicaof", "127.0.0.1", free_port()]}, "read only replica"),
    ],
    ids=["tls", "plain", "sentinel", "cluster", "replica"],
)
def test_log_status_and_doctor_name_the_cause_and_ram_serves(
    start_valkey, start_daemon, scheme, server, cause
):
    url = f"{scheme}://{LOGIN}127.0.0.1:{start_valkey(password=PASSWORD, **server).port}"
    daemon = start_daemon(shared_url=url, shared_size="64Mi", cluster_index=url)
    put(blocks := daemon.client().namespace("m", KI), keys := chain("a", 2))
    eventually(lambda: sum(cause in tier.error for tier in daemon.client().status().tiers) == 2)
    assert get(blocks, keys) == 2
    commands = (tierd(name, "--address", daemon.address) for name in ("status", "doctor"))
    for shown in (daemon.log, *(each.stdout + each.stderr for each in commands)):
        assert shown.count(cause) == 2 and "ss-w0rd" not in shown, shown


@pytest.mark.parametrize("password", [None, PASSWORD])
@pytest.mark.parametrize("tls", [False, True])
def test_sentinel_is_named_with_or_without_a_password_and_a_database(start_valkey, password, tls):
    server = start_valkey(sentinel=True, password=password, tls=tls)
    scheme, options = "valkeys" if tls else "valkey", server.url.partition("?")[2]
    for login, database in product({LOGIN, LOGIN if password else ""}, ("", "/1")):
        url = f"{scheme}://{login}127.0.0.1:{server.port}{database}?{options}"
        assert "Sentinel" in failure(url)


def test_sentinel_that_refuses_the_password_is_suspected_by_its_port(start_valkey, monkeypatch):
    server = start_valkey(sentinel=True, password="its own")
    monkeypatch.setattr("tierd.runtime.valkey_client._SENTINEL_PORT", server.port)
    cause = failure(f"valkey://{LOGIN}127.0.0.1:{server.port}")
    assert "invalid username-password" in cause and "usually a Sentinel's" in cause


@pytest.mark.parametrize("version", ["TLSv1.2", "TLSv1.3"])
def test_tls_port_that_wants_a_certificate_is_named_as_tls(start_valkey, version):
    server = start_valkey(tls=True, options=["--tls-protocols", version])
    server.client.config_set("tls-ca-cert-file", str(server.folder / "node.crt"))
    server.client.config_set("tls-auth-clients", "yes")
    assert "speaks TLS: write valkeys://" in failure(f"valkey://127.0.0.1:{server.port}")
    assert "does not speak TLS" not in failure(server.url)


def test_other_mistakes_keep_their_own_cause(start_valkey, tmp_path):
    plain, tls = start_valkey(password=PASSWORD), start_valkey(tls=True)
    assert "invalid username-password" in failure(f"valkey://:wrong@127.0.0.1:{plain.port}")
    assert "certificate verify failed" in failure(bare := f"valkeys://127.0.0.1:{tls.port}")
    assert f"ssl_ca_certs, {tmp_path}/no" in failure(f"{bare}?ssl_ca_certs={tmp_path}/no")
    assert "only database 0" in failure(f"{start_valkey(options=cluster_mode()).url}/1")
    assert "TLS" not in failure(f"valkeys://127.0.0.1:{free_port()}")


@pytest.mark.parametrize("tls", [False, True])
def test_server_that_is_only_slow_is_still_reached(start_valkey, tls):
    server = start_valkey(tls=tls)

    async def ping():
        with server.frozen():
            connecting = asyncio.ensure_future(connect(server.url, 10))
            await asyncio.sleep(0.6)
        async with await connecting as client:
            return await client.ping()

    assert asyncio.run(ping())
