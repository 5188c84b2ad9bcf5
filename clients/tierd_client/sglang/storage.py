"""The class that SGLang loads. Its ranks wait for each other, so every call has a deadline."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolName,
    PoolTransfer,
    PoolTransferResult,
    l3_page_span,
)

from tierd_client.blocks import Found
from tierd_client.engine_keys import sglang_scheme
from tierd_client.engine_settings import EngineSettings
from tierd_client.errors import InvalidArgument, TierdError, Timeout, Unsupported
from tierd_client.fence import Fence
from tierd_client.link import Link, as_label, failure
from tierd_client.misses import log
from tierd_client.sglang.hits import resumable
from tierd_client.sglang.metrics import Metrics
from tierd_client.sglang.names import model_id, pool_namespace
from tierd_client.sglang.pages import Pages, span_sizes

_WHERE = "--hicache-storage-backend-extra-config"
_SGLANG_OPTIONS = ("backend_name", "module_path", "class_name", "interface_v1", "allocator")
_SMALL_PAGE_BYTES = 256 << 10

Extra: TypeAlias = HiCacheStorageExtraInfo | None


@dataclass(frozen=True)
class Settings(EngineSettings):
    allow_clear: bool = False


class TierdStorage(HiCacheStorage):
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _factory_options: object = None) -> None:
        self._config = config
        self._settings = Settings.parse(config.extra_config, _WHERE, _SGLANG_OPTIONS)
        if not self._settings.weights_id:
            raise InvalidArgument(
                f'SGLang does not show tierd its weights: set "weights_id" in {_WHERE} to a name '
                "that changes with the weights, their quantisation and the RoPE settings"
            )
        config.extra_config["interface_v1"] = 1  # SGLang reads this next, to pick the batch calls
        self._client = self._settings.client()
        self._pools: dict[str, Pages] = {}
        self._threads = ThreadPoolExecutor(2, "tierd-lookup")
        self._overdue: Future[Any] | None = None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        config, self._page_tokens = self._config, l3_page_span(mem_pool_host)
        name = as_label(config.model_name or "")
        self._link = Link(self._client, name, [sglang_scheme(self._page_tokens)])
        self._metrics = Metrics(self._link, config.dp_rank, config.pp_rank, config.tp_rank)
        self._model_id = model_id(config, self._settings.weights_id, mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        name, sizes = str(host_pool_name), span_sizes(host_pool)
        blocks = self._client.namespace(
            pool_namespace(self._config, self._model_id, name, host_pool, sizes),
            sum(sizes) or 1,
            model=self._link.model,
            key_scheme=sglang_scheme(self._page_tokens),
        )
        if name in self._pools:
            self._pools[name].close()
        elif name == PoolName.KV and 0 < sum(sizes) < _SMALL_PAGE_BYTES:
            log.warning("tierd: pages of %d bytes move slowly: raise --page-size", sum(sizes))
        self._pools[name] = Pages(blocks, host_pool, sizes)

    def exists(self, key: str) -> bool:
        return bool(self.batch_exists([key]))

    def batch_exists(self, keys: list[str], extra_info: Extra = None) -> int:
        return int(self.batch_exists_v2(keys, None, extra_info).kv_hit_pages)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: Extra = None,
    ) -> PoolTransferResult:
        transfers = pool_transfers or []
        if not (found := self._look_up(_binary(keys), transfers, _request_id(extra_info))):
            self._link.count("skipped_loads", "unavailable")
            return PoolTransferResult.empty()
        result, seconds = resumable(found, transfers), found[PoolName.KV].load_seconds
        tokens = found[PoolName.KV].prefix * self._page_tokens
        if result.kv_hit_pages and self._settings.recomputing_is_sooner(tokens, seconds):
            self._link.count("skipped_loads", "slower")
            return PoolTransferResult.empty()
        if any(tier != "ram" for tier in found[PoolName.KV].tiers[: result.kv_hit_pages]):
            self._threads.submit(self._promote, _binary(keys[: result.kv_hit_pages]))
        return result

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Extra = None
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self.batch_get_v2([transfer], extra_info)[PoolName.KV]

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Extra = None
    ) -> list[bool]:
        transfer = PoolTransfer(PoolName.KV, host_indices, keys=keys)
        return self.batch_set_v2([transfer], extra_info)[PoolName.KV]

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: Extra = None
    ) -> dict[str, list[bool]]:
        return self._move("load", transfers, extra_info)

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: Extra = None
    ) -> dict[str, list[bool]]:
        return self._move("store", transfers, extra_info)

    def _copying_call(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("tierd moves pages only through the batch calls _v1 and _v2")

    get = batch_get = set = batch_set = _copying_call

    def clear(self) -> None:
        """Removes this rank's pages from the daemon, for every engine with the same weights."""
        if not self._settings.allow_clear:  # SGLang also calls this by itself, on a role switch
            log.warning('tierd: keeping pages that engines share: set "allow_clear" in %s', _WHERE)
            return
        for pages in self._pools.values():
            pages.blocks.purge()

    def get_stats(self) -> None:
        """SGLang calls this at each turn of its loop, when its metrics are on."""
        self._metrics.publish()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for pages in self._pools.values():
            pages.close()
        self._link.close()

    def _look_up(
        self, keys: list[bytes], transfers: Sequence[PoolTransfer], request_id: str | None
    ) -> dict[str, Found]:
        def ask() -> dict[str, Found]:
            names = dict.fromkeys([PoolName.KV, *(transfer.name for transfer in transfers)])
            pools = {name: self._pools[name].blocks for name in names}
            return {name: each.lookup(keys, request_id=request_id) for name, each in pools.items()}

        if self._overdue and not self._overdue.done():
            return {}
        asking, seconds = self._threads.submit(ask), self._settings.lookup_timeout
        try:
            return asking.result(seconds)
        except TimeoutError:
            self._overdue = asking
            self._link.failed("lookup", Timeout(f"a lookup took over {seconds:g}s"))
        except TierdError as error:
            self._link.failed("lookup", error)
        return {}

    def _promote(self, keys: list[bytes]) -> None:
        try:
            self._pools[PoolName.KV].blocks.promote(keys, wait=False)
        except TierdError as error:
            self._link.failed("promote", error)

    def _move(
        self, operation: str, transfers: list[PoolTransfer], extra: Extra
    ) -> dict[str, list[bool]]:
        deadline, fence = time.monotonic() + self._settings.timeout, Fence()
        store, request_id = operation == "store", _request_id(extra)
        parent = bytes.fromhex(extra.prefix_keys[-1]) if extra and extra.prefix_keys else None
        try:
            moves = [
                self._pools[each.name].move(
                    store, _binary(each.keys or ()), each.host_indices, parent, request_id, fence
                )
                for each in transfers
            ]
            late = wait(moves, deadline - time.monotonic()).not_done
        finally:
            fence.close(0)  # SGLang may reuse the pages as soon as this returns
        done: dict[str, list[bool]] = {each.name: [] for each in transfers}
        for each, move in zip(transfers, moves):
            count = 0 if move in late else move.result()
            done[each.name] += [at < count for at in range(len(each.keys or ()))]
        if late:
            self._link.failed(operation, Timeout(f"a {operation} missed its deadline"))
        elif not all(map(all, done.values())):
            self._link.count(*failure(operation, fence.error))
        return done


def _binary(keys: Sequence[str]) -> list[bytes]:
    return [bytes.fromhex(key) for key in keys]


def _request_id(extra: Extra) -> str | None:
    given = extra and extra.extra_info and extra.extra_info.get("request_id")
    return as_label(str(given)) if given else None
