"""How the disk records purges, and replays them at start.

Each drive removes a purged namespace from its catalog, and then notes the time of the purge, so a
drive that was away can tell what it missed. In a fleet, the drives also keep the generations in a
file, for when both this node and the fleet index restart.
"""

import json
import logging
import time
from collections.abc import Collection
from itertools import islice

from tierd.core.blocks import MAX_GENERATION, scopes
from tierd.index.node import Namespace, NodeIndex
from tierd.index.purges import Purge, PurgeLog, PurgeRecorder
from tierd.runtime.files import FileThread
from tierd.runtime.tasks import spawn_vital
from tierd.tiers.disk.drives import AsyncDrive, Drives
from tierd.tiers.disk.writer import CatalogWriter

log = logging.getLogger(__name__)

_FILE_NAME = "generations"
_RETRY_SECONDS = 1.0
_KEPT = 1024  # Only the latest generations fit in the room that a drive keeps for metadata.


class DiskPurges(PurgeRecorder):
    """Hands purges to the catalog writer, and keeps each drive's file of generations."""

    def __init__(
        self,
        drives: Drives,
        catalogs: CatalogWriter,
        index: NodeIndex,
        purges: PurgeLog,
        keeps_generations: bool,
    ) -> None:
        super().__init__("disk", drives.health)
        self.progress = catalogs.progress
        self._drives, self._catalogs, self._index, self._purges = drives, catalogs, index, purges
        self._keeps_generations = keeps_generations
        self._has_replayed = False
        self._version = 0  # It counts the rises of generations.
        self._saved: dict[AsyncDrive, int] = {}  # The version that each drive's file has.
        self._failed: dict[AsyncDrive, tuple[int, str]] = {}  # The version tried, and its error.

    @property
    def error(self) -> str:
        if not self._catalogs.has_purges:
            return self.file_error
        return "" if self.health.writable else self.health.error

    @property
    def file_error(self) -> str:
        """Why the latest generations are on no drive, once every drive has failed to take them."""
        errors = [why for version, why in list(self._failed.values()) if version == self._version]
        return "; ".join(errors) if len(errors) == len(self._saved) else ""

    def is_behind(self, tenant: str) -> bool:
        is_saved = not self._saved or self._version in self._saved.values()  # One drive is enough.
        return self._catalogs.has_purges or not is_saved

    def record(self, purges: Collection[Purge]) -> None:
        self._catalogs.purge([purge.id or purge.tenant for purge in purges])
        self.work.fire()

    def outdated(self, namespaces: Collection[Namespace]) -> None:
        self._catalogs.purge([each.id for each in namespaces], {each.salt for each in namespaces})
        self.work.fire()

    def generation_rose(self, scope: str) -> None:
        self._version += 1
        self.work.fire()
        for drive in self._drives.opened if self._has_replayed else ():
            drive.purged_bytes += 1  # Its free space may have blocks of the scope that it evicted.
        self._drives.wipe_due.fire()

    async def replay(self) -> None:
        """Tells the log of the generations in the catalogs and in the files."""
        stored = [each for each in self._index.namespaces.values() if each.generation]
        self._purges.learn(
            pair for each in stored for pair in zip(scopes(each.id), each.generation or ())
        )
        drives = self._drives.opened if self._keeps_generations else []
        threads = {drive: FileThread("generations") for drive in drives}
        for drive, files in threads.items():
            self._purges.learn((await _load(drive, files)).items())
        for drive, files in threads.items():
            self._saved[drive] = self._version
            spawn_vital(self._keep_file(drive, files))
        self._has_replayed = True

    async def _keep_file(self, drive: AsyncDrive, files: FileThread) -> None:
        while True:
            while self._saved[drive] == (version := self._version):
                await self.work.wait()
            latest = list(islice(reversed(self._purges.generations().items()), _KEPT))
            try:
                if not drive.opened:
                    raise OSError("the drive is lost")
                content = json.dumps(dict(reversed(latest))).encode()
                await files.workers.run(drive.blocking.record, _FILE_NAME, content)
            except OSError as error:
                problem = f"cannot write {drive.path / _FILE_NAME}: {error}"
                if drive not in self._failed:
                    log.error("%s", problem)
                self._failed[drive] = version, problem
            else:
                self._saved[drive] = version
                self._failed.pop(drive, None)
            self.progress.fire()
            if drive in self._failed and version == self._version:
                await self.work.wait(time.monotonic() + _RETRY_SECONDS)


async def _load(drive: AsyncDrive, files: FileThread) -> dict[str, int]:
    try:
        found = json.loads(await files.read_text(path := drive.path / _FILE_NAME)).items()
        return {scope: n for scope, n in found if type(n) is int and n <= MAX_GENERATION}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        log.warning("ignoring the damaged file %s: %s", path, error)
        return {}
