"""Made-up request traces, and a way to play them to a daemon."""

import json
import random
from itertools import count

import pytest

both_policies = pytest.mark.parametrize("policy", ["adaptive", "lru"])


def chat(requests, seed=0):
    """Conversations that return after a pause, among long prompts that never do.

    Chains are lists of block ids, and all start with the same one.
    """
    chance, ids, waiting, chains = random.Random(seed), count(1), {}, []
    for now in range(requests):
        chain, turns = waiting.pop(now, None) or ([0], chance.choice((0, 0, 8)))
        fresh = (3 if len(chain) == 1 else 1) if turns or len(chain) > 1 else 20
        chains.append(chain := chain + [next(ids) for _ in range(fresh)])
        if turns:
            due = next(at for at in count(now + chance.randint(20, 30)) if at not in waiting)
            waiting[due] = chain, turns - 1
    return chains


def keys_of(ids):
    return [id.to_bytes(16) for id in ids]


def play(blocks, chains, piece=4, with_ids=False, whole=False):
    """Each chain is a lookup, a get, and puts of the rest or of the `whole`. Returns the hits."""
    hits, size = 0, blocks.block_bytes
    for number, keys in enumerate(map(keys_of, chains)):
        id = str(number) if with_ids else None
        if found := blocks.lookup(keys, request_id=id).prefix:
            hits += blocks.get(keys[:found], bytearray(found * size), request_id=id)
        for at in range(0 if whole else found, len(keys), piece):
            part, parent = keys[at : at + piece], keys[at - 1] if at else None
            blocks.put(part, bytes(len(part) * size), parent, request_id=id)
    return hits


def jsonl(chains):
    return "".join(
        json.dumps({"timestamp": at, "input_length": 512 * len(ids), "hash_ids": ids}) + "\n"
        for at, ids in enumerate(chains)
    )
