import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.daemon import eventually, free_port, python
from tests.support.data import KI, MI, chain, content, get, put
from tierd_client import Client, InvalidArgument, Unavailable


@pytest.mark.parametrize("size", [1, 1000, 4096, 4097, 64 * KI, 3 * MI + 5, 20 * MI])
def test_blocks_of_any_size_come_back_from_ram_and_from_disk(client, size):
    blocks, keys = client.namespace("m", size), chain("a", 4)
    put(blocks, keys)
    assert blocks.lookup(keys).tiers == ["ram"] * 4
    assert get(blocks, keys) == 4
    assert blocks.demote(keys) == 4
    assert blocks.lookup(keys).tiers == ["disk"] * 4
    assert get(blocks, keys) == 4
    assert blocks.lookup(keys).tiers == ["ram"] * 4


def test_get_stops_at_the_first_miss_even_across_batches(client):
    blocks, keys = client.namespace("m", MI), chain("a", 40)
    put(blocks, keys[:11] + keys[12:])
    assert get(blocks, keys) == 11
    assert blocks.lookup(keys).prefix == 11
    assert blocks.lookup(keys).tiers[10:13] == ["ram", None, "ram"]


def test_calls_longer_than_a_batch_are_split(client):
    blocks, keys = client.namespace("m", 8), chain("a", 17_000)
    put(blocks, keys)
    assert blocks.lookup([*keys, b"x" * 16]).prefix == 17_000
    assert get(blocks, keys) == 17_000
    assert blocks.demote(keys) == blocks.promote(keys) == 17_000


def test_buffers_inside_a_window_need_no_staging(client):
    blocks, keys = client.namespace("m", 5000), chain("a", 3)
    window = client.window(MI)
    window.buffer[7:15007] = content(blocks, keys)
    assert blocks.put(keys, window.buffer[7:15007]) == 3
    assert blocks.get(keys, np.frombuffer(window.buffer, np.float16)[50_000:]) == 3
    assert window.buffer[100_000:115_000] == content(blocks, keys)
    assert [each.windows for each in client.status().clients] == [1]
    window.close()
    eventually(lambda: client.status().clients[0].windows == 0)


def test_tcp_carries_bytes_inline(start_daemon):
    address = f"127.0.0.1:{free_port()}"
    client = start_daemon(grpc=address).client(address=address)
    blocks, keys = client.namespace("m", 5 * MI), chain("a", 3)
    put(blocks, keys)
    assert get(blocks, [*keys, b"x" * 16]) == 3
    window = client.window(5 * MI)
    assert blocks.get(keys[1:2], window.buffer) == 1
    assert window.buffer == content(blocks, keys[1:2])


def test_threads_share_one_client(client):
    blocks = client.namespace("m", 256 * KI)

    def round_trip(name):
        put(blocks, keys := chain(name, 40))
        return get(blocks, keys)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(round_trip, range(8))) == [40] * 8


def test_empty_calls_do_nothing(client):
    blocks = client.namespace("m", 16)
    assert blocks.put([], b"") == blocks.get([], bytearray()) == blocks.lookup([]).prefix == 0
    assert blocks.promote([]) == blocks.demote([]) == blocks.pin([]) == blocks.unpin([]) == 0
    assert blocks.locate([]) == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda blocks, keys: blocks.put(keys, bytes(31)), "31 bytes, but 2 blocks of 16 need 32"),
        (lambda blocks, keys: blocks.put([keys[0], b"short"], bytes(32)), "a key has 5 bytes"),
        (lambda blocks, keys: blocks.put(["x" * 16], bytes(16)), "one is str"),
        (lambda blocks, keys: blocks.put(keys, bytes(32), parent=b"p"), "a key has 1 bytes"),
        (lambda blocks, keys: blocks.put(keys, np.zeros(64, np.uint8)[::2]), "contiguous"),
        (lambda blocks, keys: blocks.get(keys, bytes(32)), "read-only"),
        (lambda blocks, keys: blocks.get(keys, bytearray(16)), "out has 16 bytes"),
        (lambda blocks, keys: blocks.pin(keys, ttl=-1), "ttl"),
    ],
)
def test_bad_arguments_name_the_cause_and_store_nothing(client, call, cause):
    with pytest.raises(InvalidArgument, match=cause):
        call(client.namespace("m", 16), chain("a", 2))
    assert not client.status().namespaces


def test_client_connects_lazily_and_reads_its_environment(start_daemon, monkeypatch):
    daemon = start_daemon(started=False)
    for name, value in {"ADDRESS": daemon.address, "POD": "llama-0", "TENANT": "acme"}.items():
        monkeypatch.setenv(f"TIERD_{name}", value)
    with Client() as client:
        with pytest.raises(Unavailable, match="no tierd at"):
            client.status()
        daemon.start()
        status = client.status()
    assert (status.tenants[0].name, status.clients[0].pod) == ("acme", "llama-0")
    with pytest.raises(Unavailable, match="closed"):
        client.status()


def test_python_that_is_built_without_memfd_as_in_conda_moves_blocks(start_daemon):
    stand_in = (
        "import fcntl, os, sys\n"
        "for module in fcntl, os:\n"
        "    for name in dir(module):\n"
        "        if 'SEAL' in name or name.lower().startswith(('memfd', 'mfd')):\n"
        "            delattr(module, name)\n"
    )
    serve = stand_in + "from tierd.cli.main import main; sys.exit(main())"
    daemon = start_daemon(command=(sys.executable, "-c", serve))
    engine = stand_in + (
        "from tierd_client import Client\n"
        "blocks, out = Client(sys.argv[1]).namespace('m', 2), bytearray(2)\n"
        "print(blocks.put([bytes(16)], b'ab'), blocks.get([bytes(16)], out), out.decode())"
    )
    with python(engine, daemon.address) as process:
        assert process.stdout.read() == "1 1 ab\n"
