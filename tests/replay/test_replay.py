import gzip
import json
import math
import random

import pytest

from tests.support.daemon import tierd
from tests.support.traffic import chat, jsonl
from tierd.core.errors import StartError
from tierd.replay.simulate import simulate
from tierd.replay.trace import read


@pytest.fixture
def write(tmp_path):
    def write(content):
        (path := tmp_path / "trace").write_bytes(
            content if isinstance(content, bytes) else jsonl(content).encode()
        )
        return path

    return write


def naive_hits(chains, capacity, policy):
    cached, hits = {}, 0  # each block's depth, least recently used first
    for now, chain in enumerate(chains):
        hits += [*(block in cached for block in chain), False].index(False)
        for depth, block in reversed(list(enumerate(chain))):
            cached.pop(block, None)
            cached[block] = depth
        order = list(cached)
        if policy == "belady":
            future = list(enumerate(chains))[:now:-1]
            next_use = {block: at for at, later in future for block in later}
            order.sort(key=lambda block: (-next_use.get(block, len(chains)), -cached[block]))
        for block in order[:-capacity]:
            del cached[block]
    return hits


@pytest.mark.parametrize("policy", ["lru", "belady"])
def test_hits_are_those_of_a_naive_simulation(write, policy):
    chance, chains = random.Random(0), [[]]
    for number in range(150):
        stem = chance.choice(chains[-20:])[: chance.randint(0, 12)]
        chains.append(stem + [10 * number + at for at in range(chance.randint(0, 5))])
    trace = read(write(chains))
    for capacity in (1, 7, 30, 1000):
        assert simulate(trace, policy, capacity).sum() == naive_hits(chains, capacity, policy)


def test_json_has_a_result_for_each_policy_and_size_and_adaptive_beats_lru(write):
    chains = chat(800)
    flags = "--policy=lru --policy=adaptive --policy=belady --blocks=120 --blocks=9999 --json"
    results = json.loads(tierd("replay", write(chains), *flags.split()).stdout)["results"]
    hits = {(each["policy"], each["blocks"]): each["hits"] for each in results}
    requested = sum(map(len, chains))
    assert {each["requested"] for each in results} == {requested}
    assert 2 * hits["lru", 120] < hits["adaptive", 120] < hits["belady", 120]
    every_repeat = requested - len({block for chain in chains for block in chain})
    assert hits["lru", 9999] == hits["adaptive", 9999] == hits["belady", 9999] == every_repeat


def test_sizing_gives_hits_by_tier_and_time_saved_and_draws_a_chart(write):
    path = write([[1, 2, 3], [1, 2, 3], [4]])
    flags = "--policy=lru --bytes-per-token=1000 --ram-size=1MiB --disk-size=1GB --prefill-rate=512"
    flags = [*flags.split(), "--ram-bandwidth=5.12MB/s", "--disk-bandwidth=1.024MB/s"]
    (sizing,) = json.loads(tierd("replay", path, *flags, "--json").stdout)["sizing"]
    assert sizing == {
        "policy": "lru",
        "ram_hits": 2,
        "disk_hits": 1,
        "misses": 4,
        "prefill_seconds": 7,
        "saved_seconds": pytest.approx(2 * 0.9 + 0.5),
    }
    text = tierd("replay", path, *flags).stdout
    assert "2.3 s of 7.0 s" in text
    top_of_chart = next(line for line in text.splitlines() if line.startswith(" 42.9% |"))
    assert top_of_chart.count("L") == 2
    assert "--bytes-per-token" in tierd("replay", path, "--ram-size=1Gi").stderr


def test_sizing_runs_the_disk_under_its_own_policy(write, tmp_path):
    path, sizes = write(chat(500)), ["--bytes-per-token=8", "--ram-size=128Ki", "--disk-size=1Mi"]
    (config := tmp_path / "tierd.yaml").write_text("disk: {policy: lru}")

    def sized(*flags):
        data = json.loads(tierd("replay", path, "--policy=lru", "--json", *sizes, *flags).stdout)
        return data["disk_policy"], data["sizing"][0]["disk_hits"]

    (default, learned), lru = sized(), sized("--disk-policy=lru")
    assert default == "adaptive" and learned > 1.1 * lru[1] and sized(f"--config={config}") == lru


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_byte_order_mark_crlf_blank_lines_and_repeated_ids_are_fine(write, pack):
    text = "\ufeff\n" + jsonl([[7, 1 << 70], [], [7, 7, -1]]).replace("\n", "\r\n \r\n")
    trace = read(write(pack(text.encode())))
    assert [chain.tolist() for chain in trace.chains] == [[1, 2], [], [1, 1, 3]]
    for policy in ("lru", "adaptive", "belady"):
        assert simulate(trace, policy, 1).tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    "line",
    [
        b'{"hash_ids": [1',
        b"[1]",
        b"{}",
        b'{"hash_ids": 1}',
        b'{"hash_ids": [1.5]}',
        b'{"hash_ids": [true]}',
        b'{"hash_ids": [1], "input_length": "long"}',
        b"\xff\xfe",
        pytest.param(b"[" * 100_000, id="nested"),
    ],
)
def test_malformed_line_is_named_by_number(write, line):
    with pytest.raises(StartError, match="line 3: "):
        read(write(b'{"hash_ids": [1]}\n\n' + line))


def test_cut_or_empty_file_is_refused(write):
    result = tierd("replay", write(gzip.compress(jsonl(chat(50)).encode())[:-20]))
    assert result.returncode == 1 and "damaged gzip data" in result.stderr
    with pytest.raises(StartError, match="no request"):
        read(write(b"\n"))


def requests(ids_and_lengths, **more):
    lines = [{"hash_ids": [*range(n)], "input_length": length} for n, length in ids_and_lengths]
    return "".join(json.dumps(line | more) + "\n" for line in lines).encode()


@pytest.mark.parametrize("size", [1, 16, 48, 64, 500, 512, 1024])
@pytest.mark.parametrize("whole", [math.ceil, math.floor])
def test_block_size_follows_from_the_input_lengths(write, size, whole):
    lengths = random.Random(0).choices(range(1, 200 * size), k=100)
    pairs = [(whole(length / size), length) for length in lengths]
    assert read(write(requests([*pairs, (3, 0), (3, None), (2, 10**6)]))).block_tokens == size
    assert read(write(requests((n, n * size) for n in (1, 2, 3)))).block_tokens == size


def test_block_size_shows_in_a_trace_that_leaves_the_last_token_out(write):
    assert read(write(requests((n - 1, n * 16) for n in range(2, 200)))).block_tokens == 16


def test_stated_block_size_wins_and_512_stands_where_the_lengths_allow_it(write):
    assert read(write(requests([(3, 48)], block_tokens=32))).block_tokens == 32
    for pairs in ([(3, None)], [(1, 16), (1, 30)], [(2, 1000)]):
        assert read(write(requests(pairs))).block_tokens == 512


def test_sizing_uses_the_block_size_that_the_trace_shows_and_warns_of_a_misfit(write):
    flags = "--policy=lru", "--bytes-per-token=1Ki", "--ram-size=1Mi", "--json"
    shown = tierd("replay", write(requests([(40, 640), (50, 790)])), *flags)
    report = json.loads(shown.stdout)
    assert (report["block_tokens"], report["sizing"][0]["ram_hits"], shown.stderr) == (16, 40, "")
    unclear = tierd("replay", write(requests([(40, 640), (2, 9000), (9, 900)])), *flags)
    assert unclear.returncode == 0 and "--block-tokens" in unclear.stderr
