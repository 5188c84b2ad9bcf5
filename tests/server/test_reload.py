"""Settings change while the daemon runs, and bad ones change nothing."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.commands import run, text
from tests.support.daemon import Daemon, eventually, tierd
from tests.support.data import KI, MI, chain, get, put
from tests.support.faulty import FaultyDaemon
from tierd_client import Refused

KEYS, SIZE = chain("a", 8), 128 * KI


class Live:
    """A daemon with a settings file. The tenant NAME has the token NAME-token."""

    def __init__(self, start_daemon, tenants=(), kind=Daemon, **flags):
        self.daemon = daemon = start_daemon(started=False, kind=kind, **flags)
        self.file = daemon.settings["config"] = daemon.folder / "tierd.yaml"
        for name in ("a", "b", "c", "new"):
            (daemon.folder / name).write_text(f"{name}-token")
        self.write(dict(tenants))
        daemon.start()

    def write(self, tenants, **settings):
        folder = self.daemon.folder
        tenants = {name: {"token_file": str(folder / name)} | own for name, own in tenants.items()}
        self.file.write_text(json.dumps({"tenants": tenants or None, **settings}))

    def reload(self, tenants, **settings):
        """Returns once the daemon has taken the settings."""
        before = self.daemon.metric("settings_reloads_total")
        self.write(tenants, **settings)
        self.daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.daemon.metric("settings_reloads_total") > before)

    def blocks(self, tenant, token=None):
        client = self.daemon.client(tenant=tenant, token=f"{token or tenant}-token")
        return client.namespace("m", SIZE)

    def used(self, tenant, tier):
        return self.daemon.metric("tenant_used_bytes", tenant=tenant, tier=tier)


def test_tenants_tokens_and_quotas_change_and_no_other_block_is_lost(start_daemon):
    live = Live(start_daemon, {"a": {}, "b": {}}, disk_size="64Mi")
    a, b, c = map(live.blocks, "abc")
    for blocks in (a, b):
        put(blocks, KEYS)
    assert b.pin(KEYS) == 8
    with pytest.raises(Refused, match="token"):
        put(c, KEYS)

    token = str(live.daemon.folder / "new")
    live.reload({"c": {}, "a": {"ram_quota": "512Ki", "disk_quota": "768Ki", "token_file": token}})
    for locked_out in (a, b):
        with pytest.raises(Refused, match="token"):
            locked_out.lookup(KEYS)
    eventually(lambda: (live.used("a", "ram"), live.used("a", "disk")) == (512 * KI, 768 * KI))
    assert get(live.blocks("a", "new"), KEYS) == 6
    assert get(c, KEYS) == live.used("c", "ram") == live.daemon.metric("pinned_bytes") == 0
    assert live.used("(unlisted)", "ram") == MI
    assert not any(each.labels.get("tenant") == "b" for each in live.daemon.samples())

    live.reload({"a": {}, "b": {}, "c": {}})
    put(c, KEYS)
    assert get(b, KEYS) == get(c, KEYS) == 8 and live.used("b", "ram") == MI


def test_lower_quota_ends_the_pins_that_pass_it_and_lets_a_put_go_on(start_daemon):
    live = Live(start_daemon, {"a": {}}, kind=FaultyDaemon, ram_size="64Mi")
    put(blocks := live.blocks("a"), pinned := chain("pinned", 48))
    assert blocks.pin(pinned) == 48
    with ThreadPoolExecutor() as threads:
        with live.daemon.fault("hung_copy"):
            putting = threads.submit(put, blocks, chain("long", 256))
            live.daemon.wait_until_hanging()
            live.reload({"a": {"ram_quota": "4Mi"}})
        putting.result()
    assert live.daemon.metric("pinned_bytes") == 2 * MI and get(blocks, pinned) >= 16
    assert live.used("a", "ram") <= 4 * MI


def test_stream_ends_when_its_token_is_no_longer_the_admins(start_daemon):
    live = Live(start_daemon, {"a": {}, "b": {}})
    token = str(live.daemon.folder / "new")
    live.reload({"a": {}, "b": {}}, admin_token_file=token)
    next(events := live.daemon.client(tenant="a", token="new-token").watch())
    live.reload({"a": {"token_file": token}, "b": {}})
    put(live.blocks("b"), KEYS)
    with pytest.raises(Refused, match="rights have changed"):
        next(events)


@pytest.mark.abuse
def test_accounts_stay_right_when_tenants_change_under_load(start_daemon, volume):
    flags = {"shared_url": volume.path.as_uri(), "shared_size": "64Mi"}
    live, done = Live(start_daemon, ram_size="8Mi", disk_size="16Mi", **flags), threading.Event()

    def work(blocks):
        for name in range(100_000):
            try:
                put(blocks, chain(name, 8))
                get(blocks, chain(name // 2, 8))
                blocks.pin(chain(name, 1), ttl=0.05)
            except Refused as refusal:
                assert refusal.reason in ("unauthenticated", "no_room", "over_limit")
            if done.is_set():
                return

    with ThreadPoolExecutor() as threads:
        workers = [threads.submit(work, live.blocks(name)) for name in "abc"]
        try:
            for names in ["abc", "a", "cb", "ba", "c", "abc"] * 3:
                live.reload({name: {"ram_quota": f"{at + 2}Mi"} for at, name in enumerate(names)})
        finally:
            done.set()
        assert [each.result() for each in workers] == [None] * 3
    live.daemon.wait_until_written()
    for name in "abc":
        live.daemon.client(tenant=name, token=f"{name}-token").purge_tenant()
    for name in ("tenant_used_bytes", "pinned_bytes", "index_blocks"):
        eventually(lambda name=name: not any(s.value for s in samples(live.daemon, name)))
    put(blocks := live.blocks("a"), keys := chain("whole quota", 16))
    assert blocks.promote(keys) == 16


def samples(daemon, name):
    return [each for each in daemon.samples() if each.name == f"tierd_{name}"]


def test_pin_share_budget_timeouts_and_log_level_change(start_daemon):
    live = Live(start_daemon, kind=FaultyDaemon, disk_size="64Mi")
    daemon, blocks = live.daemon, live.blocks("a")
    live.reload({}, ram={"pin_percent": 1}, disk={"write_budget": "1Mi"})
    put(blocks, KEYS)
    with pytest.raises(Refused, match="pin_percent"):
        blocks.pin(KEYS)
    assert daemon.metric("disk_skipped_blocks_total", reason="budget") == 7

    live.reload({}, log_level="error", disk={"timeout": "200ms"})
    put(blocks, chain("b", 8))
    daemon.wait_until_written()
    assert blocks.pin(KEYS) == 8 and daemon.metric("used_bytes", tier="disk") == 9 * SIZE
    assert "applied ram.pin_percent, disk.write_budget" in daemon.log
    assert "disk.timeout" not in daemon.log
    with daemon.fault("hung"):
        put(blocks, chain("c", 8))
        eventually(lambda: "has not answered for 0.2s" in daemon.log, 5)


def test_bad_settings_change_nothing_and_say_why_until_they_are_mended(start_daemon):
    live = Live(start_daemon, {"a": {}})
    daemon, a = live.daemon, live.blocks("a")
    put(a, KEYS)
    os.mkfifo(daemon.folder / "fifo")
    tight = {"ram_quota": "128Ki"}
    for spoil, cause in (
        (lambda: live.write({"a": tight}, ram={"hold": "soon"}), "ram.hold is 'soon'"),
        (lambda: live.write({}), "never turns authentication off"),
        (lambda: live.file.write_text(""), "is empty"),
        (lambda: live.file.write_text("a: ["), "broken YAML"),
        (live.file.unlink, "cannot read the --config file"),
        (lambda: live.write({"a": tight, "b": {"token_file": "/x\0y"}}), "NUL character"),
        (lambda: live.write({"a": tight, "fifo": {}}), "took over 3s to read"),
        (lambda: live.write({"a": tight, "late": {}}), "tenants.late.token_file"),
    ):
        spoil()
        daemon.process.send_signal(signal.SIGHUP)
        eventually(lambda cause=cause: cause in daemon.log and daemon.metric("settings_error"))
        assert a.lookup(KEYS).prefix == 8
        assert (
            "only the admin" in daemon.client(tenant="a", token="a-token").status().settings_error
        )
        with pytest.raises(Refused, match="token"):
            daemon.client().status()
    (daemon.folder / "late").write_text("late-token")
    eventually(lambda: not daemon.metric("settings_error"))
    put(live.blocks("late"), KEYS)


def test_replaced_file_is_noticed_and_settings_that_need_a_restart_are_named(start_daemon):
    """Kubernetes replaces a link to a folder, and editors on Windows add a BOM and CRLF."""
    live = Live(start_daemon)
    daemon, link = live.daemon, live.daemon.folder / "link"
    (daemon.folder / "v2").write_bytes(b"\xef\xbb\xbfRAM:\r\n  policy: lru\r\n  pin_percent: 0\r\n")
    link.symlink_to("v2")
    link.replace(live.file)
    eventually(lambda: "these settings need a restart: ram.policy\n" in daemon.log)
    assert daemon.metric("settings_restart_needed") == 1
    assert daemon.client().status().restart_needed == ["ram.policy"]
    put(blocks := live.blocks("a"), KEYS)
    with pytest.raises(Refused, match="pin_percent"):
        blocks.pin(KEYS)
    live.reload({})
    assert daemon.metric("settings_restart_needed") == 0
    live.file.write_text("ram: {hold: soon}")
    eventually(lambda: "ram.hold is 'soon'" in daemon.client().status().settings_error)


def test_sighup_harms_no_daemon_that_is_starting_or_has_no_file(start_faulty_daemon):
    daemon = start_faulty_daemon(started=False, fault="hung", disk_size="64Mi").start(wait=False)
    daemon.wait_until_hanging()
    daemon.process.send_signal(signal.SIGHUP)
    result = tierd("status", "--address", daemon.address)
    assert result.returncode == 1 and "starting" in result.stdout + result.stderr
    daemon.set_fault("")
    eventually(lambda: "reloaded the settings: nothing to apply" in daemon.log)
    assert daemon.http("/readyz")[0] == 200


def test_check_validates_beside_a_running_daemon_and_creates_nothing(start_daemon, ram_path):
    daemon = start_daemon(disk_size="64Mi")
    result = tierd("serve", "--check", *daemon.flags, f"--ram-path={ram_path}")
    assert (result.returncode, result.stdout) == (0, "the settings are good\n")
    assert not ram_path.exists()
    for flags, cause in (
        (["--ram-size=1Pi"], "lower one or raise the other"),
        (["--tenants={a: {token_file: /nowhere}}"], "cannot read tenants.a.token_file"),
        (["--shared-url=ftp://x", "--shared-size=1Gi"], "has the scheme 'ftp'"),
        (["--disk-path=/nowhere/disk", "--disk-size=1Gi"], "is it mounted"),
    ):
        result = tierd("serve", "--check", *flags)
        assert result.returncode == 1 and cause in result.stderr


def test_commands_reach_a_daemon_through_a_file_that_it_refuses(start_daemon):
    live = Live(start_daemon)
    daemon = live.daemon
    reach = {name: str(daemon.settings[name]) for name in ("socket", "http")}
    live.write({}, ram={"pin_percent": 150}, rma=1, **reach)
    eventually(lambda: daemon.metric("settings_error"))
    assert "the last reload changed nothing" in text(None, "status", "--config", live.file)
    assert text(None, "top", "--once", "--interval=100ms", "--config", live.file)
    code, out = run(None, "doctor", "--config", live.file)
    assert code == 1 and "fail  settings" in out and "ok    socket" in out


def test_new_tenant_ends_no_pin_and_its_own_outlast_those_over_their_share(start_daemon, ram_path):
    live = Live(start_daemon, {"a": {}}, ram_size="8Mi", ram_path=ram_path)
    put(a := live.blocks("a"), keys := chain("a", 32))
    assert a.pin(keys, label="all") == 32 and a.pin(keys[:2], label="head") == 2
    live.reload({"a": {}, "b": {}})
    put(b := live.blocks("b"), KEYS)
    assert b.pin(KEYS) == 8 and live.daemon.metric("pinned_bytes") == 5 * MI
    live.daemon.restart()
    kept = a.unpin(keys[:24], label="all"), a.unpin(keys, label="head"), b.unpin(KEYS)
    assert kept == (24, 2, 8) and live.daemon.metric("pinned_bytes") == 0
