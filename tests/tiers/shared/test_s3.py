"""s3://, before a real SeaweedFS. What only AWS or a fault would answer comes from a stand-in."""

import asyncio
import json
import os
import shutil
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.daemon import eventually, free_port
from tests.support.data import MI, get, put
from tests.support.s3 import ENVIRONMENT, KEY_ID, S3, SECRET
from tests.support.s3_proxy import Proxy, Reply, error
from tests.support.tools import SAMPLES, run
from tests.support.valkey import make_certificate
from tests.tiers.shared.backend_cases import (
    KEYS,
    Cases,
    all_that_it_shows,
    blocks_of,
    error_of,
    fill,
    objects,
    start_node,
    with_backend,
)
from tierd.core.errors import StartError
from tierd.tiers.shared import remote
from tierd.tiers.shared.conformance import Conformance
from tierd.tiers.shared.s3 import ledgers

pytestmark = pytest.mark.fleet


@pytest.fixture(scope="module")
def server():
    server = S3(folder := Path(tempfile.mkdtemp(prefix="tierd-", dir="/var/tmp")))
    try:
        yield server.start()
    finally:
        server.kill()
        shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def url(server):
    return server.new_url()


@pytest.fixture
def proxy(server):
    with closing(Proxy(server)) as proxy:
        yield proxy


class TestConformance(Conformance):
    pass


class TestDaemons(Cases):
    def stored(self, server, url):
        return server.objects(url, "blocks/")

    def load_sample(self, server, url):
        for line in (SAMPLES / "s3-1.jsonl").read_text().splitlines():
            key, metadata, body = json.loads(line)
            key, body = f"{urlsplit(url).path.strip('/')}/{key}", body.encode("latin-1")
            server.client.put_object(Bucket=server.bucket, Key=key, Body=body, Metadata=metadata)

    def damage(self, server, name, change):
        server.write(name, change(server.read(name)))


def stored_bytes(server, url):
    return sum(server.objects(url, "blocks/").values())


def puts_block(request):
    return request.command == "PUT" and request.path.count("/blocks/") == 2


def test_many_ledgers_keep_the_limit_and_follow_it_down(server, url, monkeypatch):
    monkeypatch.setattr(ledgers, "_LEDGER_BYTES", MI)

    async def flood(backend):
        await asyncio.gather(*(fill(backend, name, 80, 100_000, batch=2) for name in "ab"))
        return [await backend.used_bytes() for _ in range(4)][-1]

    used = with_backend(url, flood)
    assert 7 * MI < stored_bytes(server, url) < used <= 8 * MI
    assert len(server.objects(url, "ledgers/")) == 8
    with_backend(url, lambda backend: fill(backend, "c", 4, 100_000), 4 * MI)
    assert 3 * MI < stored_bytes(server, url) <= 4 * MI


def test_batch_costs_a_few_requests_and_lists_nothing(proxy):
    async def work(backend):
        await fill(backend, "a", 32, MI // 4, batch=16)
        proxy.requests.clear()
        new = objects("b", range(1000, 1016), MI // 4)
        assert await backend.write(new) == 16
        await backend.touch([(each.name, each.stamp + 1) for each in new])

    with_backend(proxy.url, work, 8 * MI + 100_000)
    assert Counter(each.command for each in proxy.requests) == {"GET": 2, "PUT": 18, "POST": 1}
    assert not any("list-type" in each.path for each in proxy.requests)


def test_dead_writers_room_comes_back(server, proxy, monkeypatch):
    """The store falls silent for it, once it has reserved the room and written its objects."""
    monkeypatch.setattr(remote, "RESERVE_SECONDS", 0.2)
    monkeypatch.setattr(remote, "WRITE_SECONDS", 3)

    def cut_off(request):
        if not puts_block(request) and any(map(puts_block, proxy.requests)):
            return error(400, "Gone")
        return None

    async def work(backend):
        proxy.rule = cut_off
        with pytest.raises(OSError, match="Gone"):
            await backend.write(objects("a", [1], 4 * MI))
        proxy.rule = lambda request: None
        with pytest.raises(OSError, match="other writers have reserved"):
            await backend.write(objects("b", [2], 4 * MI))
        monkeypatch.setattr(remote, "RESERVE_SECONDS", 10)
        return await backend.write(objects("b", [2], 4 * MI))

    assert with_backend(proxy.url, work) == 1
    assert stored_bytes(server, proxy.url) == 4 * MI


@pytest.mark.parametrize(
    ("reply", "after_it_took_effect"),
    [
        (error(503, "SlowDown"), False),
        (error(500, "InternalError"), True),
        (error(409, "ConditionalRequestConflict"), False),
    ],
    ids=["throttled", "reply lost", "conflict"],
)
def test_passing_errors_are_retried(server, proxy, reply, after_it_took_effect):
    seen = set()

    def fail_once(request):
        conditional = request.headers["If-Match"] or request.headers["If-None-Match"]
        which = (request.command, request.path, conditional)
        if which in seen or (reply.status == 409 and not conditional):
            return None
        seen.add(which)
        if after_it_took_effect:
            request.forward()
        return reply

    async def work(backend):
        proxy.rule = fail_once
        await fill(backend, "a", 3, 3 * MI)
        await backend.raise_generation("a", 7)
        return await backend.sizes(["a-0000", "a-0002"]), await backend.generations(["a"])

    assert with_backend(proxy.url, work) == ([0, 3 * MI], [7])
    assert seen and stored_bytes(server, proxy.url) == 6 * MI


def test_lasting_throttling_is_an_error_after_a_few_tries(proxy):
    async def work(backend):
        proxy.requests.clear()
        proxy.rule = lambda request: error(503, "SlowDown")
        await backend.generations(["a"])

    with pytest.raises(OSError, match=r"503 Service Unavailable \(SlowDown\)"):
        with_backend(proxy.url, work)
    assert len(proxy.requests) == 6


def test_key_that_a_bulk_delete_refuses_stays_counted(server, proxy):
    def refuse(request):
        if request.command != "POST":
            return None
        key = request.body.partition(b"<Key>")[2].partition(b"</Key>")[0]
        failure = b"<Key>%s</Key><Code>AccessDenied</Code><Message>Denied</Message>" % key
        return Reply(200, b"<DeleteResult><Error>%s</Error></DeleteResult>" % failure)

    async def work(backend):
        await fill(backend, "a", 7)
        proxy.rule = refuse
        with pytest.raises(OSError, match="AccessDenied"):
            await backend.write(objects("b", [10], 2 * MI))
        assert stored_bytes(server, proxy.url) == 7 * MI < await backend.used_bytes()

    with_backend(proxy.url, work)


def test_403_for_an_absent_object_is_never_read_as_no_purge(proxy):
    def no_list_permission(request):
        return error(403, "AccessDenied") if (reply := request.forward()).status == 404 else reply

    async def work(backend):
        proxy.rule = no_list_permission
        for call in (backend.generations, backend.sizes):
            with pytest.raises(OSError, match=r"403 .* ListBucket"):
                await call(["a"])

    with_backend(proxy.url, work)


def test_server_that_ignores_conditions_is_refused(proxy):
    def ignore(request):
        return Reply(200, headers=[("ETag", '"1"')]) if request.headers["If-Match"] else None

    proxy.rule = ignore
    with pytest.raises(StartError, match="ignores If-Match"):
        with_backend(proxy.url, None)


def test_damaged_records_neither_undo_a_purge_nor_stop_writes(server, url):
    async def work(backend):
        await backend.raise_generation("a", 7)
        await fill(backend, "a", 1)
        for key in (*server.objects(url, "purges/"), *server.objects(url, "ledgers/")):
            server.write(key, b"\xff garbage")
        await fill(backend, "b", 1)
        return await backend.generations(["a"])

    assert with_backend(url, work)[0] > 7
    (marker,) = (key for key in server.objects(url) if key.endswith("/FORMAT"))
    server.write(marker, b"tierd s3 format 2\n")
    with pytest.raises(StartError, match="format 2', but this version reads"):
        with_backend(url, None)
    assert server.read(marker) == b"tierd s3 format 2\n"


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", None])
def test_endpoint_region_and_keys_come_from_the_usual_places(
    proxy, monkeypatch, tmp_path, variable
):
    keys = {"Version": 1, "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET}
    (tmp_path / "keys").write_text(json.dumps(keys))
    profile = f"[default]\nregion = eu-west-3\ncredential_process = cat {tmp_path}/keys\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    nobody = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", nobody)
    monkeypatch.setenv(variable or "AWS_ENDPOINT_URL_S3", proxy.endpoint if variable else nobody)
    url = proxy.url.partition("?")[0] if variable else f"{proxy.url}&region=ap-south-1"
    with_backend(url, lambda backend: fill(backend, "a", 1))
    region = "eu-west-3" if variable else "ap-south-1"
    assert f"/{region}/s3/" in proxy.requests[-1].headers["Authorization"]


def test_keys_may_end_in_a_newline(server, url, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{KEY_ID}\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", f"{SECRET}\n")
    with_backend(url, lambda backend: fill(backend, "a", 1))
    assert stored_bytes(server, url) == MI


def test_https_needs_a_trusted_certificate(server, tmp_path, monkeypatch):
    authority, certificate = make_signed_certificate(tmp_path)
    with closing(Proxy(server, certificate)) as proxy:
        with pytest.raises(OSError, match="Certificate"):
            with_backend(proxy.url, None)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(authority))
        with_backend(proxy.url, lambda backend: fill(backend, "a", 1))
        assert stored_bytes(server, proxy.url) == MI


def make_signed_certificate(folder):
    authority, its_key = make_certificate(folder, "authority")
    cert, key = folder / "server.crt", folder / "server.key"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-nodes", "-days", 2, "-subj", "/CN=server", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-addext", "basicConstraints=CA:FALSE", "-CA", authority, "-CAkey", its_key),
        *("-keyout", key, "-out", cert),
    )
    return authority, (cert, key)


def test_absent_bucket_wrong_region_and_missing_keys_are_named(proxy, monkeypatch):
    for reply, cause in (
        (error(404, "NoSuchBucket"), "NoSuchBucket"),
        (error(301, "PermanentRedirect"), "set the bucket's region"),
    ):
        proxy.rule = lambda request, reply=reply: reply
        with pytest.raises(OSError, match=cause):
            with_backend(proxy.url, None)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(OSError, match="no AWS credentials"):
        with_backend(proxy.url, None)


def test_wrong_keys_fail_the_tier_and_no_secret_shows(start_daemon, proxy):
    """For a bad signature, AWS quotes the request that it expected, with its session token."""
    secrets = {"AWS_SECRET_ACCESS_KEY": "wrong-secret", "AWS_SESSION_TOKEN": "session-token"}
    daemon = start_node(start_daemon, proxy.url, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    eventually(lambda: "403 Forbidden (SignatureDoesNotMatch): check the keys" in error_of(daemon))
    put(blocks := blocks_of(daemon), KEYS)
    assert get(blocks, KEYS) == 5
    proxy.rule = lambda request: error(403, "SignatureDoesNotMatch", str(request.headers))
    other = start_node(start_daemon, proxy.url, secrets)
    eventually(lambda: "SignatureDoesNotMatch" in error_of(other))
    assert any(each.headers["x-amz-security-token"] for each in proxy.requests)
    shown = all_that_it_shows(daemon) + all_that_it_shows(other)
    assert not any(secret in shown for secret in (KEY_ID, *secrets.values()))


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://key:p%40ss@blocks/kv?endpoint_url={0}", "Keys come from the environment"),
        ("s3:///kv?endpoint_url={0}", "must look like"),
        ("s3://blocks/../kv?endpoint_url={0}", "must look like"),
        ("s3://blocks/kv?endpoint_url={0}&secret=p%40ss", "takes the options"),
        ("s3://blocks/kv?endpoint_url={0}&region=a+b", "region must be"),
        ("s3://blocks/kv?endpoint_url=http://me:p%40ss@127.0.0.1:1", "no user or password"),
        ("s3://blocks/kv?endpoint_url=127.0.0.1:1", "must look like https"),
    ],
)
def test_unusable_url_is_refused_and_not_repeated(server, url, cause):
    with pytest.raises(StartError, match=cause) as refusal:
        with_backend(url.format(server.endpoint), None)
    assert "p%40ss" not in str(refusal.value) and "p@ss" not in str(refusal.value)
