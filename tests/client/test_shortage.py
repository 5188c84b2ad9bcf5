"""The client or the daemon has no descriptors, threads or address space left."""

import json
import os
import resource
import socket
import time

import pytest

from tests.support.daemon import eventually, free_port, python
from tests.support.data import KI, MI, chain, get, put
from tests.support.shortage import (
    address_space,
    failed_cases,
    limited,
    start_daemon_for_cases,
    works,
)
from tierd_client import Refused, Timeout


def test_client_that_runs_short_raises_its_own_errors_and_recovers(start_daemon):
    """test_shortage_sweep.py has the long form."""
    cases = [
        ("descriptors", 0, "socket", "new", "put"),
        ("descriptors", 0, "socket", "used", "window"),
        ("descriptors", 2, "tcp", "unused", "lookup"),
        ("descriptors", 0, "tcp", "at_fork", "get"),
        ("threads", 0, "socket", "new", "report"),
        ("threads", 0, "grpc", "used", "watch"),
        ("address_space", 0, "tcp", "used", "put"),
    ]
    assert failed_cases(start_daemon_for_cases(start_daemon), cases) == []


def test_call_that_could_not_be_sent_leaves_its_window_usable(roomy_daemon, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    script = """
        import sys, pytest
        from tests.support.data import chain
        from tests.support.shortage import descriptors
        from tierd_client import Client, OutOfResources
        with descriptors(0):
            client = Client(sys.argv[1], tenant="short", transport="grpc")
            with pytest.raises(OutOfResources, match="TIERD_TOKEN_FILE.*open files"):
                client.status()
        blocks, window = client.namespace("m", 64), client.window(64)
        with descriptors(3), pytest.raises(OutOfResources, match="descriptors"):
            blocks.put(chain("a", 1), window.buffer)
        print(blocks.put(chain("a", 1), window.buffer), client.purge_tenant())
    """
    environment = {**os.environ, "TIERD_TOKEN_FILE": str(token)}
    with python(script, roomy_daemon.address, env=environment) as engine:
        assert engine.stdout.read() == "1 1\n"


def test_timeout_with_no_thread_for_the_probe_is_not_the_end_of_the_client(start_daemon):
    daemon = start_daemon()
    daemon.folder.chmod(0o755)
    script = """
        import sys, pytest
        from tests.support.daemon import eventually
        from tests.support.shortage import leave_root, threads, works
        from tierd_client import Client, OutOfResources, Timeout
        leave_root()
        client = Client(sys.argv[1], timeout=0.5)
        eventually(lambda: works(client.status))
        print("attached", flush=True)
        input()
        with threads(0):
            with pytest.raises(Timeout):
                client.status()
            with pytest.raises(OutOfResources, match="threads"):
                client.status()
        print("timed out", flush=True)
        eventually(lambda: works(client.status))
    """
    with python(script, daemon.address) as engine:
        assert engine.stdout.readline() == "attached\n"
        with daemon.frozen():
            print(file=engine.stdin, flush=True)
            assert engine.stdout.readline() == "timed out\n"
    assert engine.returncode == 0


def descriptors_left(daemon, left):
    used = {int(each.name) for each in daemon.proc("fd").iterdir()}
    free = [fd for fd in range(len(used) + left + 1) if fd not in used]
    return limited(resource.RLIMIT_NOFILE, free[left], daemon.process.pid)


def cpu_seconds(daemon):
    ticks = daemon.proc("stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@pytest.mark.abuse
def test_daemon_with_no_descriptors_serves_attached_clients_and_recovers(start_daemon, tmp_path):
    (secret := tmp_path / "secret").write_text("s" * 32)
    ports = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    daemon = start_daemon(grpc=ports[0], cluster_listen=ports[1], cluster_secret_file=secret)
    client, keys = daemon.client(), chain("a", 3)
    put(blocks := client.namespace("m", KI), keys)
    for left in (1, 0):  # One is enough to receive a window, but not to map it.
        with descriptors_left(daemon, left), pytest.raises(Refused, match="daemon has no descr"):
            client.window(KI)
    late = [daemon.client(timeout=0.5), daemon.client(address=ports[0], timeout=0.5)]
    with limited(resource.RLIMIT_NOFILE, 3, daemon.process.pid):
        began, cpu, log = time.monotonic(), cpu_seconds(daemon), daemon.log
        addresses = (each.split(":") for each in (ports[1], daemon.settings["http"]))
        waiting = [socket.create_connection(each) for each in addresses]
        for each in late:
            with pytest.raises(Timeout):
                each.status()
        assert get(blocks, keys) == 3
        seconds = time.monotonic() - began
        assert cpu_seconds(daemon) - cpu < seconds / 4  # No loop spins.
        assert len(daemon.log.removeprefix(log).splitlines()) <= 3 * (seconds + 1)
    for each in waiting:
        each.close()
    for each in late:
        eventually(lambda: works(each.status))  # noqa: B023
        assert get(each.namespace("m", KI), keys) == 3
    client.window(KI).close()
    assert daemon.http("/healthz")[0] == 200


def test_daemon_with_no_room_for_a_thread_refuses_only_what_does_not_fit(start_daemon):
    daemon = start_daemon()
    client, keys = daemon.client(), chain("a", 3)
    blocks = client.namespace("m", KI)
    assert blocks.lookup(keys).prefix == 0
    with address_space(6, daemon.process.pid):
        with pytest.raises(Refused, match=r"daemon has no .*address space"):
            client.window(64 * MI)
        put(blocks, keys)
        assert get(blocks, keys) == 3
        assert [daemon.http("/healthz")[0] for _ in range(3)] == [200] * 3
    client.window(64 * MI).close()


def test_daemon_that_cannot_open_its_token_files_locks_nobody_out(start_daemon, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    daemon = start_daemon(tenants=json.dumps({"t": {"token_file": str(token)}}))
    blocks = daemon.client(tenant="t", token="secret").namespace("m", KI)
    put(blocks, keys := chain("a", 3))
    with limited(resource.RLIMIT_NOFILE, 3, daemon.process.pid):
        time.sleep(1.3)  # It reads them each second.
        assert get(blocks, keys) == 3
