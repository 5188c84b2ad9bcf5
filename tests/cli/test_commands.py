import json

import pytest

from tests.support.daemon import tierd
from tests.support.data import KI, chain, content, get, put

KEYS = chain("a", 3)
HEX = [key.hex() for key in KEYS]


@pytest.fixture
def run(client):
    environment = {"TIERD_ADDRESS": client.address, "TIERD_TENANT": client.tenant}
    return lambda *arguments, **options: tierd(*arguments, env=environment, **options)


def test_block_commands_and_status_round_trip(run, client, tmp_path):
    def report(*arguments):
        return json.loads(run(*arguments, "--json").stdout)

    blocks, file = client.namespace("m", KI), tmp_path / "blocks"
    file.write_bytes(content(blocks, KEYS))
    assert report("put", "-n", "m", "--pod", "shell", "-f", file, *HEX) == {"count": 3}
    assert blocks.demote(KEYS[1:]) == 2
    assert report("lookup", "-n", "m", *HEX)["tiers"] == ["ram", "disk", "disk"]
    (holder,) = report("locate", "-n", "m", *HEX)["holders"]
    assert (holder["pod"], holder["tier"], holder["prefix"]) == ("shell", "disk", 3)
    assert report("promote", "-n", "m", *HEX) == {"count": 3}
    assert report("status")["namespaces"][0]["ram_bytes"] == 12 * KI
    assert report("purge", "-n", "m") == {"count": 3}
    assert get(blocks, KEYS) == 0


def test_blocks_go_through_pipes_and_a_miss_exits_with_one(run, client):
    data = content(client.namespace("m", KI), KEYS[:2])
    assert run("put", "-n", "m", *HEX[:2], input=data, text=False).returncode == 0
    result = run("get", "-n", "m", *HEX, text=False)
    assert (result.returncode, result.stdout, result.stderr) == (1, data, b"loaded 2 of 3 blocks\n")


def test_keys_file_may_have_a_byte_order_mark_crlf_and_blank_lines(run, client, tmp_path):
    put(blocks := client.namespace("m", KI), KEYS)
    keys, out = tmp_path / "keys", tmp_path / "out"
    keys.write_bytes(f"{HEX[0].upper()} \r\n\r\n{HEX[1]}\r\n{HEX[2]}".encode("utf-8-sig"))
    assert run("get", "-n", "m", "--keys-file", keys, "-f", out).returncode == 0
    assert out.read_bytes() == content(blocks, KEYS)


def test_status_shows_names_without_letting_them_drive_the_terminal(run, client):
    put(client.namespace("red\x1b[31m", KI), KEYS)
    shown = run("status").stdout
    assert "red\\x1b[31m" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lookup", "-n", "m", "abc"], "'abc' is not a key"),
        (["lookup", "-n", "m", HEX[0]], "give --block-bytes"),
        (["put", "-n", "m", *HEX], "4 bytes do not make 3 blocks"),
        (["purge"], "either --namespace or --whole-tenant"),
        (["status", "--address", "/nonexistent/tierd.sock"], "no tierd at"),
    ],
)
def test_mistake_gets_one_line_that_names_it(run, arguments, cause):
    result = run(*arguments, input="data")
    assert result.returncode == 1
    assert cause in result.stderr and result.stderr.count("\n") == 1
