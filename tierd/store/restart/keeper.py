"""Decides when a snapshot is saved, where it goes, and which one a start uses.

The local tiers keep one as a hint, which is saved now and then and at a stop. With `ram.path`, a
stop also seals the arena with one.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import product

from tierd.core.columns import trim_heap
from tierd.index.node import NodeIndex
from tierd.index.purges import PurgeLog
from tierd.runtime.health import PROGRESS
from tierd.runtime.tasks import KEYS_PER_TURN, pause, spawn, spawn_vital, wait_for_any, wait_until
from tierd.store.restart.capture import Capture
from tierd.store.restart.refill import Refill
from tierd.store.restart.restore import Restore
from tierd.store.restart.snapshot import Snapshot
from tierd.tiers.hierarchy import Hierarchy

log = logging.getLogger(__name__)

SAVE_SECONDS = 10.0  # The state is saved at most this often, or soon after a purge or a pin.
_PIN_SECONDS = 0.5
_TIME_SHARE = 0.01  # Saving takes at most this share of the time, and ten times that for pins.
_BYTES_PER_SECOND = 100_000  # The same goes for the bytes that it writes.
_PINS_AT_START_SECONDS = 1.5  # A start waits this long for the pinned blocks.
_STOP_SECONDS = 3.0  # A stop waits this long for copies to end, and as long for the state's write.


class Keeper:
    """Saves the node's state while it runs and as it stops, and brings it back at a start."""

    def __init__(
        self, index: NodeIndex, tiers: Hierarchy, purges: PurgeLog, active_at: Callable[[], float]
    ) -> None:
        self.refill = Refill(index, tiers, active_at)
        self._index, self._tiers, self._ram, self._purges = index, tiers, tiers.ram, purges
        self._active_at = active_at
        self._owed_since: float | None = None
        self._history_since = 0  # This was the last purge when the policies' history began.
        self._saving: asyncio.Task[None] | None = None

    async def restore(self) -> None:
        """Call this once the local tiers have started, and before the remote ones do."""
        tiers, file = self._tiers, self._ram.file
        snapshot = await _decode(file.contents, "RAM's seal") if file and file.contents else None
        if snapshot and tiers.last_purge > snapshot.about.last_purge:
            log.warning("RAM starts empty: the disk has recorded a purge since it was sealed")
            snapshot = None
        if not (is_sealed := bool(snapshot)):
            states = [state for tier in tiers.local for state in await tier.load_states()]
            found = [each for state in states if (each := await _decode(state, "a state file"))]
            snapshot = max(found, key=lambda each: each.about.saved_at, default=None)
        self._history_since = snapshot.about.last_purge if snapshot else tiers.last_purge
        if snapshot:
            self._owed_since = snapshot.about.owed_since
            await Restore(self._index, tiers, self._purges, snapshot, is_sealed).run(self.refill)

    async def begin(self) -> None:
        """Lets RAM change. Until now, a start that failed has left its seal whole."""
        self._ram.open()
        await asyncio.to_thread(trim_heap)
        self._tiers.apply_quotas()
        for tier in self._tiers.writable:
            await tier.resume(self._owed_since)
        PROGRESS.step = "reading the pinned blocks"
        spawn_vital(self.refill.run())
        await wait_until(
            spawn(self.refill.has_pins.wait()), time.monotonic() + _PINS_AT_START_SECONDS
        )
        if self._tiers.local:
            self._saving = spawn_vital(self._keep_saving())

    async def prepare_stop(self) -> None:
        """Call this before the tiers are flushed. Pinned blocks then reach the local tiers."""
        self.refill.stopped = True
        if self._saving:
            self._saving.cancel()
        await self._keep_pinned()
        for (namespace, _), group in self._ram.pins.groups.items():
            self._tiers.save_locally(namespace, group.handles, demanded=True)

    async def stop(self, leave_mark: Callable[[], object]) -> None:
        """`leave_mark` returns what the next start must find, to trust the seal."""
        PROGRESS.step, file = "saving the list of RAM's blocks", self._ram.file
        if file and not await self._ram.close(time.monotonic() + _STOP_SECONDS):
            log.warning("RAM is not sealed, and will start empty: a copy into it has not ended")
        elif file:
            contents = (await self._capture(sealing=True)).encode()
            try:
                file.seal(contents, leave_mark())
                log.info("sealed the %d blocks in RAM", self._ram.blocks)
            except OSError as error:
                log.error("RAM will start empty: cannot write its seal in ram.path: %s", error)
        if self._tiers.local:
            saving = spawn(self._save(*await self._state()))
            await wait_until(saving, time.monotonic() + _STOP_SECONDS)
            if not (saving.done() and saving.result()):
                log.warning("no drive took the state, so the next start has older pins, or none")

    async def _keep_saving(self) -> None:
        pins, saved, cost = self._ram.pins, None, 0.0
        changes, signals = pins.changes, [tier.purges.work for tier in self._tiers.local]
        while True:
            now = time.monotonic()
            while changes == pins.changes and not self._is_stale:
                if not await wait_for_any(now + max(SAVE_SECONDS, cost), pins.changed, *signals):
                    break
            await asyncio.sleep(max(_PIN_SECONDS, now + cost / 10 - time.monotonic()))
            changes, settled = pins.changes, [tier.is_settled for tier in self._tiers.writable]
            seen = self._active_at(), changes, self._ram.blocks, settled
            if saved != seen or self._is_stale:
                saved, began = seen, time.monotonic()
                await self._keep_pinned()
                state, last_purge = await self._state()
                cost = max((time.monotonic() - began) / _TIME_SHARE, len(state) / _BYTES_PER_SECOND)
                await self._save(state, last_purge)
                del state
                await asyncio.to_thread(trim_heap)

    @property
    def _is_stale(self) -> bool:
        return any(tier.state_is_stale for tier in self._tiers.local)

    async def _keep_pinned(self) -> None:
        """A lower tier sees no use of a block that only a pin keeps, and would evict it."""
        for handles in [group.handles for group in self._ram.pins.groups.values()]:
            for tier, start in product(self._tiers.local, range(0, len(handles), KEYS_PER_TURN)):
                tier.residency.use(handles[start : start + KEYS_PER_TURN])
                await pause()

    async def _capture(self, sealing: bool) -> Snapshot:
        # The history has hashes of evicted keys. Nothing says which of them a purge has covered.
        is_purged = self._tiers.last_purge > self._history_since
        return await Capture(self._index, self._tiers, self._purges, sealing).run(
            self.refill.awaited, with_history=self.refill.stopped and not is_purged
        )

    async def _state(self) -> tuple[bytes, int]:
        """Returns the state, and the last purge that came before it."""
        room = max(tier.state_room for tier in self._tiers.local)
        last_purge, snapshot = self._tiers.last_purge, await self._capture(sealing=False)
        return await asyncio.to_thread(snapshot.encode_within, room), last_purge

    async def _save(self, state: bytes, last_purge: int) -> bool:
        return all([await tier.save_state(state, last_purge) for tier in self._tiers.local])


async def _decode(data: bytes, what: str) -> Snapshot | None:
    try:
        return await asyncio.to_thread(Snapshot.decode, data)
    except ValueError as error:
        log.warning("ignoring %s: %s", what, error)
        return None
