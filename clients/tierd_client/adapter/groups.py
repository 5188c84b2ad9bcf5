"""Names an engine's namespaces: its layers fall into KV groups, with a namespace for each shard."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tierd_client.blocks import Blocks, Found

SHARD_NAME = re.compile(
    r"(?P<model>(?:vllm|sglang)/\w+)/(?P<group>[^/]+)/w(?P<window>\d+)/\d+of(?P<shards>\d+)(/\w+)?"
)


def shard_name(model_id: str, group: str, window: int, shard: int, shards: int) -> str:
    return f"{model_id}/{group}/w{window}/{shard}of{shards}"


class Group(NamedTuple):
    """One KV group, whose calls count a block only if every shard has it.

    `window` is how many blocks before its end a hit needs, or 0 if it needs all of them.
    """

    shards: Sequence[Blocks]
    window: int

    def lookup(
        self, keys: Sequence[bytes], request_id: str | None = None, nodes: Sequence[str] = ()
    ) -> Found:
        return self.shards[0].lookup(keys, also=self.shards[1:], request_id=request_id, nodes=nodes)

    def promote(self, keys: Sequence[bytes], wait: bool, request_id: str | None = None) -> int:
        return self.shards[0].promote(keys, also=self.shards[1:], wait=wait, request_id=request_id)

    def needed(self, stored: Sequence[object]) -> range:
        """Returns the positions that a chain's longest hit would load, given which are stored."""
        if not self.window:
            return range(next((at for at, has in enumerate(stored) if not has), len(stored)))
        run = 0
        for at in reversed(range(len(stored))):
            run = run + 1 if stored[at] else 0
            if run == self.window:
                return range(at, at + run)
        return range(run)
