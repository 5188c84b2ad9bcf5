import socket

import pytest

from tests.support.daemon import eventually, free_port, tierd
from tests.support.data import KI, chain, get, put
from tierd.cli.child import ChildDaemon


def test_long_socket_path_is_refused_with_the_limit(start_daemon):
    daemon = start_daemon(started=False)
    assert "107" in daemon.refusal(socket=daemon.folder / ("s" * 150))


def test_file_in_the_way_of_the_socket_is_left_alone(start_daemon):
    daemon = start_daemon(started=False)
    daemon.settings["socket"].write_text("mine")
    assert "is not a socket" in daemon.refusal()
    assert daemon.settings["socket"].read_text() == "mine"


def test_second_daemon_is_refused_and_the_first_is_unharmed(start_daemon):
    daemon = start_daemon(disk_size="16Mi", grpc=f"127.0.0.1:{free_port()}")
    put(daemon.client().namespace("m", KI), keys := chain("a", 2))
    apart = {"socket": daemon.folder / "second.sock"}
    assert "another tierd is running" in daemon.refusal()
    assert "locked by another tierd" in daemon.refusal(**apart)
    assert "(http)" in daemon.refusal(**apart, http=daemon.settings["http"])
    assert "(grpc)" in daemon.refusal(**apart, disk_path="off")
    blocks = daemon.client().namespace("m", KI)
    assert blocks.demote(keys) == get(blocks, keys) == 2


def test_disk_folder_needs_its_parent(start_daemon):
    daemon = start_daemon(started=False, disk_size="16Mi")
    assert "is it mounted?" in daemon.refusal(disk_path=daemon.folder / "mount" / "tierd")


def test_awkward_socket_path_works(start_daemon, monkeypatch):
    daemon = start_daemon(started=False)
    daemon.start(socket=daemon.folder / "a b%40?#.sock")
    monkeypatch.chdir(daemon.folder)
    for address in (f"unix://{daemon.settings['socket']}", "a b%40?#.sock"):
        assert daemon.client(address=address).status().version


def test_healthz_answers_while_the_disk_is_still_opening(start_faulty_daemon):
    daemon = start_faulty_daemon(started=False, fault="hung", disk_size="16Mi").start(wait=False)
    daemon.wait_until_hanging()
    statuses = [daemon.http(path)[0] for path in ("/healthz", "/metrics", "/readyz", "/other")]
    assert statuses == [200, 200, 503, 404]
    daemon.set_fault("")
    eventually(lambda: daemon.http("/readyz")[0] == 200)


def test_sigterm_does_not_wait_for_the_disk_to_open(start_faulty_daemon):
    daemon = start_faulty_daemon(started=False, fault="hung", disk_size="16Mi", disk_timeout="1h")
    daemon.start(wait=False).wait_until_hanging()
    assert daemon.stop() == 0


@pytest.mark.parametrize(
    ("membership", "limit"),
    [("0::/pod/tierd", "pod/memory.max"), ("4:memory:/pod", "memory/memory.limit_in_bytes")],
)
def test_arena_over_the_cgroup_limit_is_refused_with_both_numbers(
    start_faulty_daemon, membership, limit
):
    daemon = start_faulty_daemon(started=False, ram_size="1Gi")
    for name, text in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{limit}": 512 << 20}.items():
        (daemon.folder / name).parent.mkdir(parents=True)
        (daemon.folder / name).write_text(f"{text}\n")
    assert "ram.size is 1Gi but the container's limit is 512Mi" in daemon.refusal()


def test_ipv6_addresses_work(start_daemon):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    address = f"[::1]:{free_port()}"
    daemon = start_daemon(grpc=address, http=f"[::1]:{free_port()}")
    put(blocks := daemon.client(address=address).namespace("m", KI), keys := chain("a", 2))
    assert get(blocks, keys) == daemon.metric("served_blocks_total") == 2
    assert blocks.locate(keys)[0].address == address


def test_daemon_runs_with_its_own_glibc_setting_and_then_the_users(start_daemon):
    daemon = start_daemon(env={"GLIBC_TUNABLES": "glibc.malloc.arena_max=4"})
    variables = daemon.proc("environ").read_text().replace("\0glibc", ":glibc").split("\0")
    (tunables,) = [each for each in variables if each.startswith("GLIBC_TUNABLES=")]
    assert "x86_non_temporal_threshold=0x80000:" in tunables and tunables.endswith("arena_max=4")


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("PROMETHEUS_MULTIPROC_DIR", "."),
        ("prometheus_multiproc_dir", "missing"),
        ("PROMETHEUS_MULTIPROC_DIR", ""),
    ],
)
def test_engines_variables_change_nothing(start_daemon, tmp_path, monkeypatch, name, folder):
    monkeypatch.chdir(tmp_path)
    proxy, address = f"http://127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    variables = {
        name: folder,
        "PROMETHEUS_DISABLE_CREATED_SERIES": "false",
        "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "cpp",
        **dict.fromkeys(("GRPC_POLL_STRATEGY", "GRPC_DNS_RESOLVER", "no_proxy", "NO_PROXY"), ""),
        **dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), proxy),
    }
    daemon = start_daemon(env=variables, grpc=address)
    put(blocks := daemon.client().namespace("m", KI), keys := chain("a", 2))
    assert get(blocks, keys) == daemon.metric("served_blocks_total") == 2
    assert "_created" not in daemon.http("/metrics")[1]
    doctor = tierd("doctor", "--address", address, env=variables)
    assert (doctor.returncode, doctor.stderr) == (0, "")
    assert not list(tmp_path.iterdir())


def test_child_daemon_starts_among_an_engines_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with ChildDaemon(4 << 20) as child:
        assert tierd("status", "--address", child.address).returncode == 0


def test_commands_find_the_daemon_by_the_variable_that_it_read(start_daemon):
    daemon = start_daemon(started=False)
    daemon.env = {"HOME": str(daemon.folder), "TIERD_SOCKET": "~/a.sock/\n", "TIERD_ADDRESS": " "}
    daemon.start(socket="")
    assert tierd("status", env=daemon.env).returncode == 0
    assert (daemon.folder / "a.sock").is_socket()
