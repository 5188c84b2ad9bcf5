"""TLS for gRPC over TCP, between real daemons, the client and the commands."""

import asyncio
import codecs
import json
import os
import shutil
import socket
import ssl
from contextlib import suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import BestAvailableEncryption

from tests.support.certificates import Authority, Pair
from tests.support.daemon import eventually, free_port, tierd
from tests.support.data import KI, chain, content, get, put
from tierd.core.errors import StartError
from tierd.runtime import certificates
from tierd.server.daemon import check
from tierd.server.tls import load_credentials
from tierd.settings.load import Source, load
from tierd.settings.schema import TlsSettings
from tierd_client import Client, InvalidArgument, Unavailable
from tierd_client.adapter.options import EngineSettings

KEYS = chain("a", 4)


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path, "ca")


def tcp():
    return f"127.0.0.1:{free_port()}"


def is_served(address, **options):
    with suppress(Unavailable), Client(address, timeout=20, **options) as client:
        return bool(client.status().version)
    return False


def name_shown(address):
    """The name in the certificate that a new connection gets."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection(address.split(":"), 20)) as connection:
        return x509.load_der_x509_certificate(connection.getpeercert(True)).subject.rfc4514_string()


class TestOneDaemon:
    """It requires client certificates, and an intermediate CA has signed its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def ca(cls, tmp_path_factory):
        return Authority(tmp_path_factory.mktemp("tls"), "ca")

    @pytest.fixture(scope="class")
    @classmethod
    def daemon(cls, start_class_daemon, ca):
        pair = Authority(ca.file.parent, "middle", ca).issue("tierd.example")
        for file in (*pair, ca.file):  # This is how an editor on Windows would save them.
            file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n").strip())
        variables = {f"TIERD_{name}": "a" for name in ("CA_FILE", "CERT_FILE", "KEY_FILE")}
        variables["TIERD_SERVER_NAME"] = "a"
        settings = {"grpc": tcp(), "tls_client_ca_file": ca.file, **pair.settings()}
        return start_class_daemon(env=variables, **settings)

    @pytest.fixture
    def address(self, daemon):
        return daemon.settings["grpc"]

    @pytest.fixture
    def good(self, ca):
        return {"ca_file": ca.file, **ca.issue("router").options}

    def test_blocks_cross_and_nothing_shows_on_the_wire(self, daemon, address, good, start_relay):
        relay = start_relay(address.partition(":")[2])
        blocks = daemon.client(address=relay.address, **good).namespace("a-model", 64 * KI)
        put(blocks, KEYS)
        assert get(blocks, KEYS) == 4 and len(relay.seen) > 4 * 64 * KI
        assert content(blocks, KEYS)[:32] not in relay.seen

    def test_address_that_locate_gives_can_be_dialed_and_watched(self, daemon, address, good):
        put(blocks := daemon.client().namespace("located", KI), KEYS)
        (holder,) = blocks.locate(KEYS)
        assert holder.address == f"tls://{address}"
        assert next(daemon.client(address=holder.address, **good).watch())

    def test_unix_socket_needs_no_tls_and_ignores_its_options(self, daemon):
        assert is_served(daemon.address, transport="grpc", ca_file="/missing", server_name="other")

    def test_daemon_knows_the_clients_variables(self, daemon):
        assert "unknown variable" not in daemon.log

    def test_server_name_and_one_file_with_both_parts_work(self, address, ca, tmp_path):
        pair = ca.issue("router")
        (both := tmp_path / "both.pem").write_bytes(pair.key.read_bytes() + pair.cert.read_bytes())
        options = {"ca_file": ca.file, "cert_file": both, "server_name": "tierd.example"}
        assert is_served(f"TLS://{address}/", **options)

    def test_each_mistake_names_its_likely_cause(self, daemon, address, ca, good, tmp_path):
        other = Authority(tmp_path, "other")
        for options, cause in (
            ({}, f"use tls://{address}"),
            ({"address": f"tls://{address}"}, "set ca_file"),
            (good | {"ca_file": other.file}, "not signed by a CA in ca_file"),
            (good | {"server_name": "wrong.example"}, "does not name wrong.example"),
            ({"ca_file": ca.file}, "requires a client certificate"),
            (good | other.issue("stranger").options, "refuses the client certificate"),
            (good | ca.issue("expired", days=(-2, -1)).options, "refuses the client certificate"),
        ):
            with pytest.raises(Unavailable, match=cause) as raised:
                daemon.client(**{"address": address, **options}).status()
            assert raised.value.reason == ("tls" if options else "unavailable")

    def test_engines_take_options_or_variables(self, address, good, monkeypatch):
        options = {"address": address, **{name: str(path) for name, path in good.items()}}
        with EngineSettings.parse(options, "a test").client() as client:
            assert client.status().version
        for name, value in options.items():
            monkeypatch.setenv(f"TIERD_{name.upper()}", value)
        monkeypatch.setenv("TIERD_SERVER_NAME", " ")
        with EngineSettings().client() as client:
            assert client.status().version

    def test_commands_take_flags(self, address, good):
        flags = [f"--{name.replace('_', '-')}={path}" for name, path in good.items()]
        result = tierd("status", "--json", f"--address=tls://{address}", *flags)
        assert json.loads(result.stdout)["address"] == f"tls://{address}"
        result = tierd("doctor", f"--address={address}", flags[0])
        assert result.returncode == 1 and "requires a client certificate" in result.stdout


def test_client_that_was_asked_for_tls_never_speaks_clear_text(start_daemon, ca):
    daemon = start_daemon(grpc=(address := tcp()))
    assert is_served(address)
    for options in (
        {"address": f"tls://{address}"},
        {"ca_file": ca.file},
        {"server_name": "tierd.example"},
        ca.issue("router").options,
    ):
        with pytest.raises(Unavailable, match=r"tls\.cert_file"):
            daemon.client(**{"address": address, **options}).status()


def test_renewals_need_no_restart_and_bad_ones_keep_the_last_good_files(start_daemon, ca, tmp_path):
    served, clients, new_ca = ca.issue("first"), tmp_path / "clients", Authority(tmp_path, "new")
    shutil.copy(ca.file, clients)
    daemon = start_daemon(grpc=(address := tcp()), tls_client_ca_file=clients, **served.settings())
    old, new = (
        {"ca_file": ca.file, **it.issue(name).options} for it, name in ((ca, "a"), (new_ca, "b"))
    )
    events = (connected := daemon.client(address=address, **old)).watch()
    next(events)

    second = ca.issue("second")
    for contents, reason in (
        (second.cert.read_bytes()[:300], "is cut off"),
        (second.cert.read_bytes(), "key that matches"),
    ):
        served.cert.write_bytes(contents)
        eventually(lambda: reason in daemon.log)  # noqa: B023
        assert name_shown(address) == "CN=first" and is_served(address, **old)
    assert not is_served(address, **new)

    served.take(second)
    shutil.copy(new_ca.file, clients)
    eventually(lambda: is_served(address, **new))
    assert name_shown(address) == "CN=second" and not is_served(address, **old)
    put(connected.namespace("m", KI), KEYS)  # A connection that was open goes on.
    assert next(events) and daemon.log.count("the last good certificates stay in use") == 2


def test_certificate_that_expires_in_use_is_logged_once(ca, monkeypatch, caplog):
    async def serve():
        await load_credentials(TlsSettings(*ca.issue("brief", days=(-1, 1.7 / 86400))))
        assert not caplog.messages
        async with asyncio.timeout(10):
            while not caplog.messages:
                await asyncio.sleep(0.02)
        await asyncio.sleep(0.2)

    monkeypatch.setattr(certificates, "_EXPIRY_SECONDS", 0.02)
    asyncio.run(serve())
    (message,) = caplog.messages
    assert "tls.cert_file" in message and "has expired" in message


def test_long_lived_client_reconnects_with_its_renewed_files(start_daemon, ca, tmp_path):
    own, trusted = ca.issue("router"), shutil.copy(ca.file, tmp_path / "trusted")
    daemon = start_daemon(grpc=tcp(), tls_client_ca_file=ca.file, **ca.issue("first").settings())
    client, unused = (
        daemon.client(address=daemon.settings["grpc"], ca_file=trusted, **own.options) for _ in "ab"
    )
    assert client.status().version
    own.key.write_bytes(b"")
    assert unused.status().version  # It connects halfway through a renewal.

    new_ca = Authority(tmp_path, "new")
    own.take(new_ca.issue("renewed"))
    shutil.copy(new_ca.file, trusted)
    daemon.crash_and_restart(tls_client_ca_file=new_ca.file, **new_ca.issue("second").settings())
    try:
        client.status()
    except Unavailable as error:  # An older gRPC finds a dead connection only by using it.
        assert error.reason != "tls" and "failed to connect" not in str(error)
    assert client.status().version and next(unused.watch())


def refusal(**settings):
    flags = {f"tls.{name}": str(path) for name, path in settings.items()}
    with pytest.raises(StartError) as raised:
        check(load(None, {}, {"grpc": "127.0.0.1:0", **flags}))
    return str(raised.value)


def test_check_names_the_bad_file_and_its_fault(ca, tmp_path):
    def written(data):
        (path := tmp_path / "written").write_bytes(data)
        return path

    good, lock = ca.issue("good"), BestAvailableEncryption(b"password")
    lines = good.cert.read_bytes().splitlines(keepends=True)
    damaged, rsa_key = b"".join(lines[:2] + lines[3:]), rsa.generate_private_key(65537, 2048)
    for pair, fault in (
        (Pair(tmp_path / "missing", good.key), "cannot read tls.cert_file"),
        (Pair(good.cert, tmp_path), "cannot read tls.key_file"),
        (Pair(good.key, good.cert), "holds no certificate"),
        (Pair(good.cert, ""), "holds no private key"),
        (Pair(written(damaged), good.key), "is damaged"),
        (Pair(good.cert, ca.issue("other").key), "key that matches"),
        (Pair(good.cert, ca.issue("rsa", key=rsa_key).key), "key that matches"),
        (ca.issue("locked", password=lock), "has a password"),
        (ca.issue("expired", days=(-2, -1)), "has expired"),
        (ca.issue("early", days=(1, 2)), "not yet valid"),
        (ca.issue("ed", key=ed25519.Ed25519PrivateKey.generate()), "kind of key"),
        (ca.issue("p521", key=ec.generate_private_key(ec.SECP521R1())), "kind of key"),
    ):
        assert fault in refusal(**pair.options)
    for data in b"", damaged, b"".join(lines + lines[:2]):
        assert "tls.client_ca_file" in refusal(**good.options, client_ca_file=written(data))
    for key in rsa_key, ec.generate_private_key(ec.SECP384R1()):
        cert, key = map(str, ca.issue("good", key=key))
        check(load(None, {}, {"tls.cert_file": cert, "tls.key_file": key}))


def test_daemon_with_a_bad_pair_does_not_start(start_daemon, ca):
    pair = Pair(ca.issue("a").cert, ca.issue("b").key)
    assert "key that matches" in start_daemon(started=False).refusal(grpc=tcp(), **pair.settings())


def test_certificate_without_a_tcp_port_draws_a_warning():
    load(None, {}, {"tls.cert_file": "/a"}, (warnings := []).append)
    assert ["protects nothing" in each for each in warnings] == [True]


def test_tls_for_grpc_but_not_between_peers_draws_a_warning():
    served, fleet = {"grpc": "127.0.0.1:0", "tls.cert_file": "/a"}, {"cluster.secret_file": "/s"}
    for flags, count in (
        (served | fleet, 1),
        (served | fleet | {"cluster.listen": "127.0.0.1:0"}, 1),
        (served | fleet | {"cluster.tls_cert_file": "/a"}, 0),
        (served, 0),
        (fleet, 0),
    ):
        load(None, {}, flags, (warnings := []).append)
        assert ["between peers in clear text" in each for each in warnings] == [True] * count


@pytest.mark.parametrize("name", ["CERT_FILE", "KEY_FILE"])
def test_clients_variable_draws_a_warning_only_from_a_daemon_in_clear_text(monkeypatch, name):
    clear, warnings = {"grpc": "127.0.0.1:0"}, []
    monkeypatch.setenv(f"TIERD_{name}", " ")
    Source(None, clear).load(warnings.append)
    monkeypatch.setenv(f"TIERD_{name}", "/a")
    for flags in {}, clear | {"tls.cert_file": "/b"}:
        Source(None, flags).load(warnings.append)
    load(None, os.environ, clear, warnings.append)  # This is how a command reads the settings.
    assert not warnings
    Source(None, clear).load(warnings.append)
    assert [f"TIERD_TLS_{name}" in each for each in warnings] == [True]


def test_client_refuses_bad_options_at_once(ca):
    a, b = ca.issue("a"), ca.issue("b")
    for options, fault in (
        ({"address": "tls://host"}, "HOST:PORT"),
        ({"address": "tls:///run/tierd.sock"}, "HOST:PORT"),
        ({"ca_file": "/missing"}, "cannot read ca_file"),
        ({"ca_file": a.key}, "holds no certificate"),
        ({"key_file": a.key}, "cert_file"),
        ({"cert_file": a.cert, "key_file": b.key}, "key that matches"),
        (ca.issue("ed", key=ed25519.Ed25519PrivateKey.generate()).options, "kind of key"),
        (ca.issue("p521", key=ec.generate_private_key(ec.SECP521R1())).options, "kind of key"),
    ):
        with pytest.raises(InvalidArgument, match=fault):
            Client(**{"address": "127.0.0.1:1", **options})
