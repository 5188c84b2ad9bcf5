"""Mooncake Store: a master that keeps the index, and a holder process that keeps the blocks."""

import ctypes
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator

from benchmarks.peers.base import HOST, Bytes, Chain, Store, check, in_layers, serve
from benchmarks.peers.isolation import is_isolated
from benchmarks.peers.rows import ROUND_BYTES, STORE_BYTES, Shape

_PROGRAMS = Path(sys.prefix) / "bin"
_NO_METADATA_SERVER = "P2PHANDSHAKE"


class _Mooncake(Store):
    """Runs servers of its own. All blocks, paged or not, are in buffers that it has registered."""

    def __init__(self, stack: ExitStack, master_port: int, holder_port: int) -> None:
        check(is_isolated(), "Mooncake starts only where loopback is the whole network")
        self._master, self._holder = f"{HOST}:{master_port}", f"{HOST}:{holder_port}"
        serve(
            stack,
            master_port,
            _PROGRAMS / "mooncake_master",
            f"--rpc_address={HOST}",
            f"--rpc_port={master_port}",
            f"--metrics_host={HOST}",
            "--metrics_port=0",
        )
        serve(
            stack,
            holder_port,
            _PROGRAMS / "mooncake_client",
            f"--host={HOST}",
            f"--port={holder_port}",
            f"--metadata_server={_NO_METADATA_SERVER}",
            f"--master_server_address={self._master}",
            f"--global_segment_size={STORE_BYTES}",
        )
        self._client, self._allocator = MooncakeDistributedStore(), MooncakeHostMemAllocator()
        stack.callback(self._client.close)

    def open(self, shape: Shape) -> tuple[Bytes, Bytes]:
        self._shape = shape
        self._source, self._target = (in_layers(buffer, shape) for buffer in self._buffers)
        return self._source, self._target

    def chain(self, source_ids: list[int], target_ids: list[int]) -> Chain:
        client, shape, count = self._client, self._shape, len(source_ids)
        keys = [secrets.token_hex(16) for _ in range(count)]
        sources = _addresses(self._source, source_ids)
        targets = _addresses(self._target, target_ids)
        sizes = [[shape.block_bytes // shape.layers] * shape.layers] * count
        put, get = client.batch_put_from_multi_buffers, client.batch_get_into_multi_buffers
        if not shape.paged:
            put, get = client.batch_put_from, client.batch_get_into
            sources, targets, sizes = ([x for (x,) in each] for each in (sources, targets, sizes))
        stored, found, loaded = [0] * count, [1] * count, [shape.block_bytes] * count
        return Chain(
            put=lambda: put(keys, sources, sizes) == stored,
            lookup=lambda: client.batch_is_exist(keys) == found,
            get=lambda: get(keys, targets, sizes) == loaded,
        )

    def clear(self) -> None:
        # Without force, a block stays for as long as the lease that its last get took.
        check(self._client.remove_all(force=True) >= 0, "Mooncake removes its blocks")

    def _register_buffers(self) -> None:
        self._buffers: list[Bytes] = []
        for _ in range(2):
            address = self._allocator.alloc(ROUND_BYTES)
            check(self._client.register_buffer(address, ROUND_BYTES) == 0, "a buffer registers")
            memory = (ctypes.c_uint8 * ROUND_BYTES).from_address(address)
            self._buffers.append(np.frombuffer(memory, np.uint8))


class SharedMemory(_Mooncake):
    """Every call goes to the holder, which copies to and from the client's shared buffers."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__(stack, master_port=7001, holder_port=7002)
        check(self._client.setup_dummy(0, 0, self._holder) == 0, "Mooncake's client connects")
        self._register_buffers()


class Tcp(_Mooncake):
    """The client asks the master itself, and moves bytes to and from the holder over TCP."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__(stack, master_port=7003, holder_port=7004)
        status = self._client.setup(HOST, _NO_METADATA_SERVER, 0, 0, "tcp", "", self._master)
        check(status == 0, "Mooncake's client connects")
        self._register_buffers()


def _addresses(layers: Bytes, ids: list[int]) -> list[list[int]]:
    """For each block, where its slice of each layer starts."""
    return [[layer[block].ctypes.data for layer in layers] for block in ids]
