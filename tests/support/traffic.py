"""Made-up request traces."""

import json
import random
from itertools import count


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


def jsonl(chains):
    return "".join(
        json.dumps({"timestamp": at, "input_length": 512 * len(ids), "hash_ids": ids}) + "\n"
        for at, ids in enumerate(chains)
    )
