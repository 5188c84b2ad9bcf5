"""Keeps the generations on this node's drives, for when both it and the fleet index restart."""

import json
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from tierd.blocks import MAX_GENERATION
from tierd.store.generations import Generations
from tierd.tasks import Signal, spawn
from tierd.tiers.disk.folder import replacing
from tierd.workers import Workers

log = logging.getLogger(__name__)

_FILE_NAME = "generations"
_KEPT = 1024  # the latest, which fit in the room that a drive keeps for metadata


class Memo:
    def __init__(self, generations: Generations, folders: Sequence[Path], changed: Signal) -> None:
        self._generations, self._changed = generations, changed
        self._risen = Signal()
        self._version = 0
        self._saved = dict.fromkeys((folder / _FILE_NAME for folder in folders), 0)
        for path in self._saved:
            generations.learn(_load(path).items())
            spawn(self._keep(path))
        generations.on_risen.append(self._note)

    @property
    def settled(self) -> bool:
        """One drive is enough."""
        return not self._saved or self._version in self._saved.values()

    def _note(self, _: str) -> None:
        self._version += 1
        self._risen.fire()

    async def _keep(self, path: Path) -> None:
        writer = Workers("generations", 1)
        while True:
            while self._saved[path] == (version := self._version):
                await self._risen.wait()
            latest = list(islice(reversed(self._generations.all().items()), _KEPT))
            try:
                await writer.run(_save, path, dict(reversed(latest)))
            except OSError as error:
                log.warning("cannot write %s: %s", path, error)
            self._saved[path] = version
            self._changed.fire()


def _load(path: Path) -> dict[str, int]:
    try:
        found = json.loads(path.read_bytes()).items()
        return {scope: n for scope, n in found if type(n) is int and n <= MAX_GENERATION}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        log.warning("ignoring the damaged file %s: %s", path, error)
        return {}


def _save(path: Path, numbers: dict[str, int]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(numbers).encode())
