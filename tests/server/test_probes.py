"""When the ground moves or a task dies, the daemon heals, or its probes say why it cannot."""

import shutil

import pytest

from tests.support.daemon import eventually
from tests.support.data import KI, chain, get, put

KEYS = chain("a", 3)


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon(started=False)
    (folder := daemon.folder / "run").mkdir(0o750)
    daemon.address = f"unix://{folder}/tierd.sock"
    return daemon.start(socket=folder / "tierd.sock")


def empty(folder):
    for path in folder.iterdir():
        path.unlink()


def probes(daemon):
    return [daemon.http(path)[0] for path in ("/healthz", "/readyz")]


def test_sockets_come_back_each_time_that_they_are_removed(daemon):
    folder = daemon.settings["socket"].parent
    put(early := daemon.client().namespace("m", KI), KEYS)
    for times, remove in (3, shutil.rmtree), (6, empty):
        with daemon.frozen():
            remove(folder)
        eventually(lambda times=times: daemon.log.count("bound again") == times)
        for transport in "auto", "grpc":
            assert get(daemon.client(transport=transport).namespace("m", KI), KEYS) == 3
        assert get(early, KEYS) == 3 and probes(daemon) == [200, 200]
    assert folder.stat().st_mode & 0o777 == 0o750
    assert {each.stat().st_mode & 0o777 for each in folder.iterdir() if each.is_socket()} == {0o666}
    assert "another tierd" in daemon.refusal()
    assert daemon.stop() == 0 and [each.name for each in folder.iterdir()] == ["tierd.sock.lock"]


def test_socket_that_another_daemon_took_is_left_to_it_and_fails_the_probes(daemon, start_daemon):
    path = daemon.settings["socket"]
    with daemon.frozen():
        shutil.rmtree(path.parent)
        other = start_daemon(socket=path)
    eventually(lambda: "another tierd" in daemon.http("/healthz")[1])
    assert probes(daemon) == [503, 503]
    put(other.client().namespace("m", KI), KEYS)
    assert other.metric("used_bytes", tier="ram") and not daemon.metric("used_bytes", tier="ram")
    other.kill()
    eventually(lambda: probes(daemon) == [200, 200])
    put(daemon.client().namespace("m", KI), KEYS)


def test_background_task_that_dies_fails_the_probes_and_is_named(start_faulty_daemon):
    daemon = start_faulty_daemon()
    with daemon.fault("odd_bug"):
        eventually(lambda: probes(daemon) == [503, 503])
    assert "keep_expiring has stopped: ValueError" in daemon.http("/healthz")[1]
    assert daemon.stop() == 0 and "Traceback" in daemon.log
    (daemon.folder / "log").write_text("")
