"""Requests that no checked client would send get a status that names the cause."""

import os

import grpc
import pytest

from tests.support.data import chain
from tests.support.raw import Raw, ask
from tierd.v1 import block_store_pb2 as pb

NAMESPACE = {"name": "m", "block_bytes": 16}
KEYS = chain("a", 2)


@pytest.fixture
def raw(roomy_daemon, client):
    with Raw(roomy_daemon, client.tenant) as raw:
        yield raw


@pytest.mark.parametrize(
    ("method", "fields", "cause"),
    [
        ("Put", {"data": bytes(31)}, "wrong length: 31 bytes"),
        ("Put", {"data": bytes(33)}, "wrong length: 33 bytes"),
        ("Put", {"data": bytes(32), "span": {}}, "not both"),
        ("Put", {"data": bytes(32), "parent": b"p"}, "the parent has 1 bytes"),
        ("Put", {"data": bytes(32), "keys": [KEYS[0], b""]}, "a key has 0 bytes"),
        ("Get", {"keys": [bytes(65)]}, "a key has 65 bytes"),
        ("Get", {"namespace": {"name": "m", "block_bytes": 256 << 20}}, "inline limit"),
        ("Get", {"namespace": {"name": "m", "block_bytes": 2**64 - 1}}, "block_bytes"),
        ("Lookup", {"namespace": {"name": "m"}}, "block_bytes is 0"),
        ("Lookup", {"namespace": None}, "namespace.name"),
        ("Lookup", {"namespace": {**NAMESPACE, "name": "m" * 1025}}, "namespace.name"),
        ("Lookup", {"namespace": {**NAMESPACE, "model": "m" * 254}}, "namespace.model"),
        ("Lookup", {"caller": {"pod": "p" * 254}}, "caller.pod"),
        ("Lookup", {"also": [NAMESPACE] * 256}, "at most 256 namespaces"),
        ("Pin", {"ttl_seconds": float("nan")}, "ttl_seconds"),
        ("Pin", {"ttl_seconds": -1}, "ttl_seconds"),
        *[
            (method, {"keys": KEYS * 8193}, "16386 keys, over the limit of 16384")
            for method in ("Put", "Get", "Lookup", "Promote", "Demote", "Pin", "Unpin", "Locate")
        ],
    ],
)
def test_bad_request_names_the_cause_and_changes_nothing(raw, method, fields, cause):
    code, message = raw.refusal(method, **{"namespace": NAMESPACE, "keys": KEYS, **fields})
    assert code == "INVALID_ARGUMENT"
    assert cause in message
    assert not raw.call("Status").namespaces


@pytest.mark.parametrize("fields", [{}, {"namespace": NAMESPACE, "whole_tenant": True}])
def test_ambiguous_purge_removes_nothing(raw, fields):
    raw.call("Put", namespace=NAMESPACE, keys=KEYS, data=bytes(32))
    assert raw.refusal("Purge", **fields)[0] == "INVALID_ARGUMENT"
    assert raw.call("Lookup", namespace=NAMESPACE, keys=KEYS).prefix == 2


@pytest.mark.parametrize("method", ["Put", "Get"])
def test_span_must_lie_in_a_window_of_the_caller(raw, method):
    (mine, memory), (theirs, _) = raw.window(64), raw.window(64)
    raw.call("Put", namespace=NAMESPACE, keys=KEYS[:1], data=b"x" * 16)

    def refusal(**fields):
        code, message = raw.refusal(method, namespace=NAMESPACE, keys=KEYS, **{**mine, **fields})
        return f"{code}: {message}"

    for offset in (33, 64, 2**64 - 1):
        assert "outside the window" in refusal(span={**mine["span"], "offset": offset})
    assert "NOT_FOUND: unknown window" in refusal(span={"window_id": "guess"})
    assert "NOT_FOUND: unknown window" in refusal(span=theirs["span"])
    assert "NOT_FOUND: unknown client" in refusal(caller={"client_id": "guess"})
    tenant, raw.tenant = raw.tenant, "stranger"
    assert "NOT_FOUND: unknown client" in refusal()
    raw.tenant = tenant
    assert memory[:] == bytes(64)
    assert raw.call("Lookup", namespace=NAMESPACE, keys=KEYS).prefix == 1


def test_report_needs_an_attached_client_and_a_kind(raw):
    assert raw.refusal("Report", namespace=NAMESPACE, kind="KIND_HOLDS")[0] == "NOT_FOUND"
    caller = {"client_id": raw.attach()[1]}
    assert "kind must be" in raw.refusal("Report", namespace=NAMESPACE, caller=caller, kind=99)[1]


def test_bytes_that_are_no_request_are_an_invalid_argument(raw):
    error = raw.start("Put", b"\xff\xff\xff").exception()
    assert error.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert "not a PutRequest" in error.details()


def test_unknown_field_from_a_newer_client_is_ignored(raw):
    request = pb.PutRequest(namespace=NAMESPACE, keys=KEYS, data=bytes(32)).SerializeToString()
    assert raw.start("Put", request + b"\xf8\x7f\x01").result().count == 2
    hello_and_field_2047 = b"\x0a\x00\xf8\x7f\x01"
    assert ask(raw.connect(), data=hello_and_field_2047).id


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"data": b"\xff\xff\xff"}, "not an AttachRequest"),
        ({"data": bytes(5000)}, "at most 4096 bytes"),
        ({"add_window": {"size": 1}}, "must be a Hello"),
        ({"hello": {"tenant": "t" * 254}}, "the tenant is over the limit"),
    ],
)
def test_bad_first_attach_message_is_answered_and_ends_the_connection(raw, message, cause):
    connection = raw.connect()
    assert cause in ask(connection, **message).error
    assert connection.recv(1) == b""


def test_bad_window_is_refused_leaks_no_descriptor_and_keeps_the_connection(start_daemon):
    daemon = start_daemon()
    with Raw(daemon) as raw, open(os.devnull) as no_memfd:
        (connection, _), good = raw.attach(), raw.memfd(4096)
        descriptors = len(list(daemon.proc("fd").iterdir()))
        for fds, size, cause in [
            ([], 4096, "one memfd"),
            ([good, good], 4096, "one descriptor"),
            ([no_memfd.fileno()], 4096, "not a writable, sealed memfd"),
            ([raw.memfd(4096, sealed=False)], 4096, "not sealed"),
            ([raw.memfd(4096, allocated=False)], 4096, "not allocated"),
            ([good], 4097, "the window needs 8193"),
            ([good], 0, "1 byte to 64Gi"),
            ([good], 2**63, "1 byte to 64Gi"),
        ]:
            assert cause in ask(connection, fds, add_window={"size": size}).error
        assert "unknown window" in ask(connection, release_window={"window_id": "guess"}).error
        assert "expected AddWindow" in ask(connection, hello={}).error
        assert len(list(daemon.proc("fd").iterdir())) <= descriptors
        errors = [ask(connection, [good], add_window={"size": 4096}).error for _ in range(257)]
        assert errors == [""] * 256 + ["a client may have 256 windows: close some"]
