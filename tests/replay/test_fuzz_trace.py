"""Any file given to `tierd replay` gives sane figures, or one line that says what is wrong."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzz import fuzz, mutated
from tierd.cli import parsing, replay
from tierd.core.errors import StartError
from tierd.replay.trace import read

pytestmark = pytest.mark.abuse

IDS = st.lists(st.integers(0, 6) | st.integers(), max_size=6)
NUMBER = st.integers(0, 2**54) | st.floats() | st.floats(0, 2)
VALUE = st.recursive(
    st.none() | st.booleans() | NUMBER | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("hash_ids"), inner),
    max_leaves=4,
)


def traces(ids, number):
    optional = {"input_length": number, "block_tokens": number}
    return st.lists(st.fixed_dictionaries({"hash_ids": ids}, optional=optional), max_size=6)


def encode(requests):
    return "".join(json.dumps(each) + "\n" for each in requests).encode()


def pack(data):
    return gzip.compress(data, mtime=0)


VALID = traces(IDS, st.integers(1, 10**6))
PLAIN = st.one_of(
    traces(IDS, NUMBER).map(encode),
    traces(IDS | VALUE, VALUE).map(encode),
    mutated(VALID.map(encode)),
    st.binary(),
)


@fuzz(200)
@given(data=PLAIN | PLAIN.map(pack) | mutated(VALID.map(encode).map(pack)))
def test_any_file_is_replayed_or_refused_by_name(tmp_path, capsys, data):
    (path := tmp_path / "trace").write_bytes(data)
    sizing = ["--bytes-per-token=1Ki", "--ram-size=1Mi", "--disk-size=8Mi", "--blocks=3"]
    policies = [f"--policy={name}" for name in replay.NAMES]
    try:
        parsing.run(["replay", str(path), "--json", *sizing, *policies])
    except StartError as error:
        assert str(error).startswith((str(path), "--ram-size is less than one block"))
        assert str(error).isprintable() and "sys.set_" not in str(error)
        return
    report = json.loads(capsys.readouterr().out)
    assert all(0 <= each["hits"] < each["requested"] for each in report["results"])
    assert all(0 <= each["saved_seconds"] <= each["prefill_seconds"] for each in report["sizing"])


@fuzz(60)
@given(requests=VALID.filter(lambda all: any(r["hash_ids"] for r in all)), cut=st.integers(0, 300))
def test_valid_trace_keeps_its_shape_however_it_is_packed(tmp_path, requests, cut):
    data, path = encode(requests), tmp_path / "trace"
    ids = list(dict.fromkeys(id for each in requests for id in each["hash_ids"]))
    for packed in (data, pack(data), pack(data[:cut]) + pack(data[cut:])):
        path.write_bytes(packed)
        chains = [[ids[block - 1] for block in chain] for chain in read(path).chains]
        assert chains == [each["hash_ids"] for each in requests]


def test_null_reads_as_absent(tmp_path):
    (path := tmp_path / "trace").write_text('{"hash_ids": [1], "input_length": null}')
    assert read(path).input_lengths == [float("inf")]
