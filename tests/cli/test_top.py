"""`tierd top`, into a pipe and on a pseudo-terminal."""

import json
import os
import pty
import select
import subprocess
import termios

import pytest

from tests.support.daemon import TIERD, eventually, free_port, tierd
from tests.support.data import KI, chain, get, put
from tierd.cli.top import percentile, read, summarize
from tierd.core.units import parse_address


def flags(daemon):
    return "top", f"--address={daemon.address}", f"--http={daemon.settings['http']}"


def test_rates_cover_only_the_interval(start_daemon):
    daemon = start_daemon(disk_size="64Mi")
    client, http, keys = daemon.client(), parse_address(daemon.settings["http"]), chain("a", 10)
    blocks = client.namespace("model", 64 * KI)
    put(blocks, keys[:8])
    blocks.demote(keys[5:8])
    blocks.lookup(chain("earlier", 100))
    before = read(client, http)
    blocks.lookup(keys)
    assert get(blocks, keys) == 8
    summary = summarize(before, read(client, http))

    seconds, tiers = summary["interval_seconds"], {t["tier"]: t for t in summary["tiers"]}
    assert summary["hit_rate"] == pytest.approx(0.8)
    assert [tiers[name]["hit_rate"] for name in ("ram", "disk")] == pytest.approx([0.5, 0.3])
    assert tiers["disk"]["read_bytes_per_second"] * seconds == pytest.approx(3 * 64 * KI)
    assert summary["per_second"]["missed"] == pytest.approx({"absent": 2 / seconds})
    assert summary["per_second"]["promoted"] == pytest.approx({"disk": 3 / seconds})
    calls = {call["op"]: call for call in summary["calls"]}
    assert 0 < calls["get"]["p50_seconds"] <= calls["get"]["p99_seconds"]
    assert calls["put"]["p50_seconds"] is None

    daemon.crash_and_restart()
    assert summarize(before, read(daemon.client(), http))["calls"] == []


def test_percentiles_interpolate_within_a_bucket():
    buckets = {"1.0": 0, "2.0": 40, "10.0": 80, "+Inf": 100}
    assert [percentile(each, buckets) for each in (20, 60, 99)] == [1.5, 6, 10]


def test_pipe_gets_one_frame_with_no_control_codes(start_daemon):
    daemon = start_daemon()
    put(daemon.client(pod="pod\x1b[2J").namespace("name\x1b[31m\n", 64 * KI), chain("a", 4))
    text = tierd(*flags(daemon), "--interval=100ms").stdout
    assert "\x1b" not in text and r"pod\x1b[2J" in text and r"name\x1b[31m\n" in text
    summary = json.loads(tierd(*flags(daemon), "--interval=100ms", "--json").stdout)
    assert summary["namespaces"][0]["ram_bytes"] == 256 * KI
    assert summary["clients"] == ["pod\x1b[2J"]  # and not top itself


def test_fill_shows_without_metrics_and_nothing_without_a_daemon(start_daemon):
    daemon = start_daemon()
    result = tierd(*flags(daemon), "--interval=100ms", f"--http=127.0.0.1:{free_port()}")
    assert result.returncode == 0 and "give --http" in result.stdout and "32Mi" in result.stdout
    daemon.kill()
    result = tierd(*flags(daemon))
    assert result.returncode == 1 and result.stderr.startswith("tierd: ")


@pytest.mark.parametrize("ending", ["q", "SIGTERM"])
def test_live_view_outlasts_a_restart_and_gives_the_terminal_back(start_daemon, ending):
    daemon = start_daemon()
    ours, theirs = pty.openpty()
    modes = termios.tcgetattr(theirs)

    def shows(text):
        seen = bytearray()

        def check():
            if select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 65536))
            return text in seen

        eventually(check, 30)

    command = [*TIERD, *flags(daemon), "--interval=100ms"]
    top = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        shows(b"32Mi")
        assert termios.tcgetattr(theirs) != modes
        daemon.kill()
        shows(b"waiting for tierd")
        daemon.start(ram_size="48Mi")
        shows(b"48Mi")
        os.write(ours, b"q") if ending == "q" else top.terminate()
        shows(b"\x1b[?1049l")
        assert top.wait(30) == (0 if ending == "q" else 143)
        assert termios.tcgetattr(theirs) == modes
    finally:
        top.kill()
        top.wait()
        os.close(ours)
        os.close(theirs)
