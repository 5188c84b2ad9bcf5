"""Keeps the generations on this node's drives, for when both it and the fleet index restart."""

import json
import logging
import time
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from tierd.core.blocks import MAX_GENERATION
from tierd.runtime.tasks import Signal, spawn_vital
from tierd.runtime.workers import Workers
from tierd.store.disk.bay import Bay
from tierd.store.generations import Generations

log = logging.getLogger(__name__)

_FILE_NAME = "generations"
_RETRY_SECONDS = 1.0
_KEPT = 1024  # the latest, which fit in the room that a drive keeps for metadata


class Memo:
    def __init__(self, generations: Generations, bays: Sequence[Bay], changed: Signal) -> None:
        self._generations, self._changed = generations, changed
        self._risen = Signal()
        self._version = 0
        self._saved = dict.fromkeys((bay for bay in bays if bay.opened), 0)  # a version
        self._failed: dict[Bay, tuple[int, str]] = {}  # the version last tried, and its error
        for bay in self._saved:
            generations.learn(_load(bay.path / _FILE_NAME).items())
            spawn_vital(self._keep(bay))
        generations.on_risen.append(self._note)

    @property
    def settled(self) -> bool:
        """One drive is enough."""
        return not self._saved or self._version in self._saved.values()

    @property
    def error(self) -> str:
        """Why the latest generations are on no drive, once every drive has failed to take them."""
        errors = [error for version, error in self._failed.values() if version == self._version]
        return "; ".join(errors) if len(errors) == len(self._saved) else ""

    def _note(self, _: str) -> None:
        self._version += 1
        self._risen.fire()

    async def _keep(self, bay: Bay) -> None:
        writer = Workers("generations", 1)
        while True:
            while self._saved[bay] == (version := self._version):
                await self._risen.wait()
            latest = list(islice(reversed(self._generations.all().items()), _KEPT))
            try:
                if not bay.opened:
                    raise OSError("the drive is lost")
                content = json.dumps(dict(reversed(latest))).encode()
                await writer.run(bay.drive.record, _FILE_NAME, content)
            except OSError as error:
                problem = f"cannot write {bay.path / _FILE_NAME}: {error}"
                if bay not in self._failed:
                    log.error("%s", problem)
                self._failed[bay] = version, problem
            else:
                self._saved[bay] = version
                self._failed.pop(bay, None)
            self._changed.fire()
            if bay in self._failed and version == self._version:
                await self._risen.wait(time.monotonic() + _RETRY_SECONDS)


def _load(path: Path) -> dict[str, int]:
    try:
        found = json.loads(path.read_bytes()).items()
        return {scope: n for scope, n in found if type(n) is int and n <= MAX_GENERATION}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        log.warning("ignoring the damaged file %s: %s", path, error)
        return {}
