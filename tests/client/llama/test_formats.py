"""The names and the bytes under which releases have stored llama.cpp's state never change."""

import struct
from hashlib import sha256

import numpy as np

from tierd_client.llama.flags import Flags
from tierd_client.llama.setup import Engine, name_blocks
from tierd_client.llama.state import Array, Layout, NewState, Section
from tierd_client.llama.storage import Chain, Storage
from tierd_client.llama.weights import WeightFiles

# It has one layer, with four keys and four transposed values of two bytes for each token.
_ARRAYS = Array(struct.pack("<iQ", 1, 8), 1, 8), Array(struct.pack("<iII", 1, 2, 4), 4, 2)
_SECTION = Section(3, struct.pack("<II", 1, 1), _ARRAYS)
LAYOUT = Layout((_SECTION,), (), recurrent_bytes=20, streams=2)
TOKENS = np.arange(40, dtype=np.int32)


def short(data):
    return sha256(data).hexdigest()[:16]


def test_names(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in "model", "vector", "adapter":
        (tmp_path / name).write_text(name)
    flags = Flags(["--yarn-orig-ctx", "8", "--rope-scale", "2", "--control-vector", "vector"], {})
    properties = {"model_path": "model", "build_info": "b1"}
    properties["default_generation_settings"] = {"n_ctx": 512}
    engine = Engine(flags, tmp_path, properties, [{"path": "adapter"}], LAYOUT)
    names = name_blocks(engine, WeightFiles(Flags([], {})))
    assert names.namespace == "llama/cc8c0ebdfa9e03c06e837987aae6cd80"
    assert names.salt((0.5,)) == '[["e2ad19e5a956a2848e5a6fbb57ac324c", 0.5]]'


def test_keys_and_bytes(tmp_path, client):
    path, blocks = tmp_path / "state", (np.arange(3 * 256) % 251).astype(np.uint8).reshape(3, -1)
    tail = blocks[2].tobytes() + struct.pack("<IiIII", 1, 39, 0, 0, 7)
    NewState(path, LAYOUT, 1, TOKENS, np.frombuffer(tail, np.uint8)).write_blocks(0, blocks[:2])
    assert short(path.read_bytes()) == "fd9f258dcccc0200"

    Storage(client, "llama/x", "model", LAYOUT).store(path, 40, "salt", "request")
    chain, stored = Chain(TOKENS, "salt"), bytearray(3 << 16)
    assert client.namespace("llama/x/blocks", 256).get(chain.keys, stored) == 2
    assert stored[:512] == blocks[:2].tobytes()
    tails = client.namespace("llama/x/tails", 1 << 16)
    assert tails.get([chain.ending(40)], stored) == 1
    keys = chain.tail(40, bytes(stored[:16]), 1)
    assert tails.get(keys, stored) == 3
    assert (short(b"".join(chain.keys + keys)), short(stored)) == (
        "245dd1b1bbf565eb",
        "1252bc22886accec",
    )


def test_short_blocks(tmp_path, client):
    path, blocks = tmp_path / "state", np.ones((3, 256), np.uint8)
    layout = LAYOUT._replace(recurrent_bytes=0)
    NewState(path, layout, 0, TOKENS, blocks[2]).write_blocks(0, blocks[:2])
    Storage(client, "llama/x", "model", layout).store(path, 19, "", "request")
    stored = np.empty(256, np.uint8)
    for length, cells in (19, 3), (40, 8):
        key = Chain(TOKENS, "").ending(length)
        assert client.namespace("llama/x/blocks", 256).get([key], stored) == 1
        keys, values = [1] * 8 * cells, [1] * 2 * cells
        assert (
            stored.tolist()
            == keys + [0] * (128 - 8 * cells) + (values + [0] * (32 - 2 * cells)) * 4
        )
