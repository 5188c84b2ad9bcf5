"""Random data in a client's windows, and checked puts and gets of it."""

import numpy as np

from tierd.cli.measure.rows import check, new_keys, timed
from tierd_client import Client

MIB = 1 << 20


class Transfers:
    def __init__(self, client: Client, size: int) -> None:
        self.client = client
        self.size = size
        self.source = np.frombuffer(client.window(size).buffer, np.uint8)
        self.target = np.frombuffer(client.window(size).buffer, np.uint8)
        self.source.view(np.uint64)[:] = np.random.SFC64().random_raw(size // 8)

    def put(self, block_bytes: int, per_call: int) -> float:
        """Stores all of the data as a new chain."""
        self.blocks = blocks = self.client.namespace("bench", block_bytes)
        self.keys = keys = new_keys(self.size // block_bytes)
        data = self.source.reshape(-1, block_bytes)

        def put_all() -> None:
            for at in range(0, len(keys), per_call):
                blocks.put(
                    keys[at : at + per_call], data[at : at + per_call], keys[at - 1] if at else None
                )

        return timed(put_all)

    def get(self, per_call: int) -> float:
        """Loads the last chain."""
        blocks, keys, out = self.blocks, self.keys, self.target.reshape(len(self.keys), -1)

        def get_all() -> None:
            for at in range(0, len(keys), per_call):
                part = keys[at : at + per_call]
                check(blocks.get(part, out[at : at + per_call]) == len(part), "every block hits")

        self.target.fill(0)
        seconds = timed(get_all)
        check(np.array_equal(self.target.view(np.uint64), self.source.view(np.uint64)), "the bytes")
        return seconds
