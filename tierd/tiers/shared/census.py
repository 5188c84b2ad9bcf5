"""Counts the shared tier's blocks that are not under this node's current key, for Status."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator

from tierd.runtime.keyring import CLEAR
from tierd.runtime.tasks import pause
from tierd.tiers.shared.link import Link
from tierd.tiers.shared.listing import LABELS

log = logging.getLogger(__name__)

_TIME_SHARE = 0.01  # A count lists every object, so it takes at most this share of the time.
_BUSY_SECONDS, _CALM_SECONDS = 2.0, 60.0  # The least time between counts, with old blocks or none.
_KEY_ID_LENGTH = 16


class Census:
    """Has the figures of the latest whole listing."""

    def __init__(self, link: Link) -> None:
        self.old = self.unreadable = 0
        self.note = ", old blocks not counted yet" if link.keyring.keys else ""
        self._link, self._keyring = link, link.keyring

    async def run(self) -> None:
        """A node that reads nothing but its current key counts once."""
        while (pages := self._link.backend.all_names()) is not None:
            while not self._link.health.readable:
                await self._link.health.changed.wait()
            began = time.monotonic()
            try:  # It bypasses the link, which would take a long listing for a tier that hangs.
                self._sum_up(await _by_key(pages))
            except Exception as error:
                log.debug("cannot count the shared tier's blocks: %r", error)
            if not self.note and len(self._link.namings) == 1:
                return
            least = _BUSY_SECONDS if self.old or self.note else _CALM_SECONDS
            await asyncio.sleep(max(least, (time.monotonic() - began) / _TIME_SHARE))
        self.note = ", whose backend cannot count old blocks"

    def _sum_up(self, counts: Counter[str]) -> None:
        keyring = self._keyring
        del counts[keyring.writes_as]
        readable = {*map(bytes.hex, keyring.keys), *[CLEAR] * keyring.reads_clear}
        if self.note and (unknown := sorted(counts.keys() - readable - {CLEAR})):
            log.warning(
                "the shared tier has blocks under keys that this node lacks (%s): they are misses "
                "here, and are left intact",
                ", ".join(unknown[:8]),
            )
        self.old = sum(counts[id] for id in readable)
        self.unreadable, self.note = counts.total() - self.old, ""


async def _by_key(pages: AsyncIterator[list[str]]) -> Counter[str]:
    counts = Counter[str]()
    async for names in pages:
        heads = (name.partition("-") for name in names if not name.endswith(f"-{LABELS}"))
        counts.update(id if len(id) == _KEY_ID_LENGTH else CLEAR for id, _, rest in heads if rest)
        await pause()
    return counts
