"""LMCache's multiprocess server, in the mode where the client copies through shared memory."""

import secrets
import sys
from contextlib import ExitStack, closing

import numpy as np
import torch
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.transfer_context import create_transfer_context
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

from benchmarks.peers.base import HOST, TIMEOUT_SECONDS, Bytes, Chain, Store, in_layers, serve
from benchmarks.peers.rows import ROUND_BYTES, STORE_BYTES, Shape

_PORT = 7005
_BLOCK_TOKENS = 16


class LMCache(Store):
    """One of LMCache's chunks is one block. It moves only paged tensors, so plain is one layer.

    A retrieve needs the locks that a lookup takes. A round's lookups take them, outside its gets.
    """

    def __init__(self, stack: ExitStack) -> None:
        serve(
            stack,
            _PORT,
            *(sys.executable, "-m", "lmcache.v1.multiprocess.server"),
            f"--host={HOST}",
            f"--port={_PORT}",
            f"--chunk-size={_BLOCK_TOKENS}",
            f"--l1-size-gb={STORE_BYTES / 2**30}",
            "--no-l1-use-lazy",
            "--eviction-policy=LRU",
            "--supported-transfer-mode=engine_driven",
            "--shm-name=peers",
            "--disable-observability",
        )
        self._stack, self._instance = stack, 0
        self._client = stack.enter_context(closing(RequestClientFactory.create(f"{HOST}:{_PORT}")))
        self._memories = [torch.empty(ROUND_BYTES, dtype=torch.uint8).numpy() for _ in range(2)]
        self._random = np.random.default_rng(0)

    def open(self, shape: Shape) -> tuple[Bytes, Bytes]:
        source, target = (in_layers(memory, shape) for memory in self._memories)
        # Plain blocks have no dtype, and LMCache scatters wide values faster than narrow ones.
        dtype = torch.bfloat16 if shape.paged else torch.float32
        self._source, self._target = _tensors(source, dtype), _tensors(target, dtype)
        self._instance += 1
        self._model = f"peers-{self._instance}"  # The server keeps one layout for each model.
        self._context = create_transfer_context(
            self._source, instance_id=self._instance, req_client=self._client, mode="engine_driven"
        )
        self._stack.callback(self._context.close)
        self._context.register(
            self._source, self._model, world_size=1, blocks_in_chunk=1, mq_timeout=TIMEOUT_SECONDS
        )
        return source, target

    def chain(self, source_ids: list[int], target_ids: list[int]) -> Chain:
        client, context, count = self._client, self._context, len(source_ids)
        request = secrets.token_hex(16)
        tokens = self._random.integers(1 << 16, size=count * _BLOCK_TOKENS).tolist()
        key = IPCCacheServerKey.from_token_ids(
            self._model, 1, 0, tokens, end=len(tokens), request_id=request
        )
        lookup_key = key.no_worker_id_version()

        def put() -> bool:
            stored = context.submit_store(request, key, self._source, [source_ids], None, 1)
            return stored.result(TIMEOUT_SECONDS)

        def lookup() -> bool:
            client.lookup(lookup_key, 1).result(TIMEOUT_SECONDS)
            found = client.wait_prefetch_status(request, TIMEOUT_SECONDS)
            return found.result(TIMEOUT_SECONDS) == count

        def get() -> bool:
            loaded = context.submit_retrieve(request, key, self._target, [target_ids], None, 1)
            return loaded.result(TIMEOUT_SECONDS)

        return Chain(put, lookup, get)

    def clear(self) -> None:
        self._client.clear(force=True).result(TIMEOUT_SECONDS)


def _tensors(layers: Bytes, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Each layer by block, token and value: the layout that LMCache copies fastest on a CPU."""
    values = torch.from_numpy(layers).view(dtype).unflatten(2, (_BLOCK_TOKENS, -1))
    return {f"layer.{number}": layer for number, layer in enumerate(values)}
