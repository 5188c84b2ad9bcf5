"""Keeps a ledger up to date with the daemon's RAM and disk, through Watch."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import grpc

from tierd.v1 import block_store_pb2 as pb
from tierd_client.background import Background
from tierd_client.blocks import Blocks
from tierd_client.errors import TierdError
from tierd_client.misses import log_miss
from tierd_client.vllm.ledger import Ledger, place

_RETRY_SECONDS = 0.25


class Mirror:
    def __init__(
        self, namespaces: Sequence[Blocks], edit: Callable[[], AbstractContextManager[Ledger]]
    ) -> None:
        """The notes' namespace comes first, then the shards'."""
        self.synced = False
        self._namespaces, self._edit = namespaces, edit
        self._numbers = {blocks.name: number for number, blocks in enumerate(namespaces)}
        self._stream: Any = None
        self._closed = threading.Event()
        self._thread = Background("tierd-mirror")
        self.start()

    def start(self) -> None:
        """Call it again now and then, in case there was no thread to be had."""
        if not self._closed.is_set():
            self._thread.start(self._run)

    def close(self) -> None:
        """No edit that begins after this changes the ledger."""
        self._closed.set()
        if self._stream:
            self._stream.cancel()

    def look_up(self, keys: Sequence[bytes]) -> None:
        """For chunks that the ledger had forgotten. Raises TierdError."""
        for number, blocks in enumerate(self._namespaces):
            tiers = blocks.lookup(keys).tiers
            with self._edit() as ledger:
                for key, tier in zip(keys, tiers):
                    if tier in ("ram", "disk") and not self._closed.is_set():
                        ledger.update([key], add=place(number, tier == "disk"))

    def _run(self) -> None:
        request = pb.WatchRequest(namespaces=[blocks.namespace for blocks in self._namespaces])
        while not self._closed.is_set():
            try:
                session = self._namespaces[0].connection.session()
                self._stream = session.stream("Watch", request)
                try:
                    self._follow()
                except grpc.RpcError as failure:
                    if failure.code() is not grpc.StatusCode.CANCELLED:
                        raise session.explain(failure)[0] from None
                finally:
                    self._stream.cancel()
            except TierdError as error:
                if not self._closed.is_set():
                    log_miss(error)
            self.synced = False
            self._closed.wait(_RETRY_SECONDS)

    def _follow(self) -> None:
        """Returns at a gap. The ledger stays as it is until the next snapshot is complete."""
        snapshot: dict[bytes, int] = {}
        for sequence, event in enumerate(self._stream, 1):
            with self._edit() as ledger:
                if event.sequence != sequence or self._closed.is_set():
                    return
                if event.kind == event.KIND_SYNCED:
                    ledger.replace(snapshot, len(self._namespaces) - 1)
                    self.synced, snapshot = True, {}
                    continue
                number = self._numbers[event.namespace.name]
                bit = place(number, event.tier == pb.TIER_DISK)
                if event.kind == event.KIND_PURGED:
                    ledger.update(None, clear=place(number, False) | place(number, True))
                elif event.tier not in (pb.TIER_RAM, pb.TIER_DISK):
                    continue
                elif not self.synced:
                    for key in event.keys:
                        if key in snapshot or len(snapshot) < ledger.limit:
                            snapshot[key] = snapshot.get(key, 0) | bit
                elif event.kind == event.KIND_STORED:
                    ledger.update(event.keys, add=bit)
                elif event.kind == event.KIND_REMOVED:
                    ledger.update(event.keys, clear=bit)
