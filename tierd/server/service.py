"""The RPCs: messages in, one call to the store, messages out."""

import math
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any

import numpy as np

from tierd.core.errors import Invalid, OverLimit
from tierd.runtime.tasks import spawn
from tierd.server import requests
from tierd.server.clients import Clients
from tierd.server.status import describe
from tierd.store.call import Call
from tierd.store.locate import locate
from tierd.store.purge import purge
from tierd.store.store import Store
from tierd.store.watch import watch
from tierd.transfer.opener import Windows
from tierd.transfer.windows import Endpoint, InlineWindow, Span
from tierd.v1 import block_store_pb2 as pb
from tierd.v1 import wire

MAX_BACKGROUND_CALLS = 1024


class Service:
    def __init__(self, store: Store, clients: Clients, windows: Windows) -> None:
        self._store = store
        self._clients = clients
        self._windows = windows
        self._node = store.tiers.node
        self._background: set[object] = set()

    async def put(
        self, call: Call, request: pb.PutRequest, ring: Endpoint | None = None
    ) -> pb.PutResponse:
        id, keys = requests.namespace(call.tenant, request.namespace), requests.keys(request.keys)
        parent, data = requests.parent(request.parent), request.data
        size = len(keys) * id.block_bytes
        if ring or request.HasField("span"):
            if data:
                raise Invalid("set data or span, not both")
            source = ring or self._span(call, request, size)
        elif len(data) != size:
            raise Invalid(
                f"data has the wrong length: {len(data)} bytes, "
                f"but {len(keys)} blocks of {id.block_bytes} need {size}"
            )
        else:
            _check_inline(size)
            source = Span(InlineWindow(self._windows.copier, np.frombuffer(data, np.uint8)), 0)
        return pb.PutResponse(count=await self._store.put(call, id, keys, parent, source))

    async def get(
        self, call: Call, request: pb.GetRequest, ring: Endpoint | None = None
    ) -> pb.GetResponse:
        id, keys = requests.namespace(call.tenant, request.namespace), requests.keys(request.keys)
        size = len(keys) * id.block_bytes
        if ring or request.HasField("span"):
            tiers = await self._store.get(call, id, keys, ring or self._span(call, request, size))
            return pb.GetResponse(count=len(tiers), tiers=tiers)
        _check_inline(size)
        window = InlineWindow(self._windows.copier, np.empty(size, np.uint8))
        tiers = await self._store.get(call, id, keys, Span(window, 0))
        data = window.memory[: len(tiers) * id.block_bytes].tobytes()
        return pb.GetResponse(count=len(tiers), tiers=tiers, data=data)

    async def lookup(self, call: Call, request: pb.LookupRequest) -> pb.LookupResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        tiers, prefix, seconds = await self._store.lookups.lookup(call, ids, keys)
        return pb.LookupResponse(prefix=prefix, tiers=tiers.tolist(), load_seconds=seconds)

    async def promote(self, call: Call, request: pb.PromoteRequest) -> pb.PromoteResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        work = self._store.promote(call, ids, keys)
        return pb.PromoteResponse(count=await self._count(call, work, request.no_wait))

    async def demote(self, call: Call, request: pb.DemoteRequest) -> pb.DemoteResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        self._store.demoter.check_lower_tier()
        work = self._store.demoter.demote(call, ids, keys)
        return pb.DemoteResponse(count=await self._count(call, work, request.no_wait))

    async def pin(self, call: Call, request: pb.PinRequest) -> pb.PinResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        if not 0 <= request.ttl_seconds <= math.inf:
            raise Invalid(f"ttl_seconds is {request.ttl_seconds}; it must be 0 or more")
        label = requests.label("the label", request.label) or call.pod
        return pb.PinResponse(
            count=await self._store.pin(call, ids, keys, label, request.ttl_seconds)
        )

    async def unpin(self, call: Call, request: pb.UnpinRequest) -> pb.UnpinResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        return pb.UnpinResponse(count=await self._store.unpin(ids, keys, request.label or call.pod))

    async def purge(self, call: Call, request: pb.PurgeRequest) -> pb.PurgeResponse:
        if request.whole_tenant and (request.HasField("namespace") or request.also):
            raise Invalid("name namespaces or set whole_tenant, not both")
        ids = None if request.whole_tenant else set(requests.group(call.tenant, request))
        count, behind = await purge(self._store.tiers, call, ids)
        return pb.PurgeResponse(count=count, nodes_behind=behind)

    async def report(self, call: Call, request: pb.ReportRequest) -> pb.ReportResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        engine = self._clients.find(call.tenant, request.caller.client_id).engine
        reports = self._store.reports
        match request.kind:
            case pb.ReportRequest.KIND_HOLDS:
                await reports.holds(call, engine, ids, keys)
            case pb.ReportRequest.KIND_USES:
                await reports.uses(call, ids, keys)
            case pb.ReportRequest.KIND_DROPPED:
                await reports.dropped(engine, ids, keys)
            case pb.ReportRequest.KIND_CLEARED:
                await reports.cleared(engine, ids)
            case _:
                raise Invalid("kind must be KIND_HOLDS, KIND_USES, KIND_DROPPED or KIND_CLEARED")
        return pb.ReportResponse()

    async def locate(self, call: Call, request: pb.LocateRequest) -> pb.LocateResponse:
        ids, keys = requests.group(call.tenant, request), requests.keys(request.keys)
        holders = await locate(self._store.tiers, self._store.lookups, call, ids, keys)
        return pb.LocateResponse(holders=[pb.Holder(**each._asdict()) for each in holders])

    async def watch(
        self, call: Call, request: pb.WatchRequest
    ) -> AsyncGenerator[pb.WatchResponse, None]:
        ids = set(requests.namespaces(call.tenant, request.namespaces))
        sequence = 0
        async with aclosing(
            watch(self._store.tiers, None if call.admin and not ids else call.tenant, ids)
        ) as events:
            async for change, id, tier, keys, pod in events:
                sequence += 1
                yield pb.WatchResponse(
                    sequence=sequence,
                    boot_id=self._node.boot_id,
                    kind=f"KIND_{change.name}",
                    namespace=id and pb.Namespace(name=id.name, block_bytes=id.block_bytes),
                    tier=f"TIER_{tier.name}",
                    keys=keys,
                    pod=pod,
                    tenant=id.tenant if id else None,
                )

    async def status(self, call: Call, request: pb.StatusRequest) -> pb.StatusResponse:
        status = describe(self._store.tiers, self._clients, call)
        status.page_locked_bytes = self._windows.page_lock.locked_bytes
        return status

    def _span(self, call: Call, request: pb.PutRequest | pb.GetRequest, size: int) -> Span:
        client = self._clients.find(call.tenant, request.caller.client_id)
        span = request.span
        return Span(client.window(span.window_id, span.offset, size), span.offset)

    async def _count(self, call: Call, work: Coroutine[Any, Any, int], no_wait: bool) -> int:
        if not no_wait:
            return await work
        if len(self._background) >= MAX_BACKGROUND_CALLS:
            work.close()
            raise OverLimit(f"{MAX_BACKGROUND_CALLS} calls are running with no_wait already")
        call.deadline = requests.deadline(None)
        task = spawn(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return 0


def _check_inline(size: int) -> None:
    if size > wire.MAX_INLINE_BYTES:
        raise Invalid(f"the batch has {size} bytes, over the inline limit of 256Mi: split it")
