"""Test blocks. Each one's bytes follow from its identity, so that any mix-up shows."""

from hashlib import sha256

import numpy as np

KI, MI = 1 << 10, 1 << 20


def chain(name, count):
    return [sha256(f"{name}/{at}".encode()).digest() for at in range(count)]


def content(blocks, keys):
    identity = f"{blocks.connection.options.tenant}/{blocks.name}/".encode()
    seeds = (int.from_bytes(sha256(identity + key).digest()) for key in keys)
    words = -(-blocks.block_bytes // 8)
    return b"".join(
        np.random.SFC64(seed).random_raw(words).tobytes()[: blocks.block_bytes] for seed in seeds
    )


def put(blocks, keys, parent=None):
    assert blocks.put(keys, content(blocks, keys), parent) == len(keys)


def get(blocks, keys):
    """Returns the count, after checking those blocks' bytes and that no others were written."""
    out = bytearray(b"\xee") * (len(keys) * blocks.block_bytes)
    count = blocks.get(keys, out)
    end = count * blocks.block_bytes
    right_bytes = out[:end] == content(blocks, keys[:count])
    assert right_bytes
    assert out.count(b"\xee", end) == len(out) - end
    return count
