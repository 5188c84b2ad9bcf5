"""A secret in a file, which may change while the daemon runs."""

import asyncio
import errno
import hmac
import logging
from hashlib import sha256
from pathlib import Path

from tierd.core.errors import StartError
from tierd.runtime.workers import Workers

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 1.0
_MAX_TOKEN_BYTES = 4000
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class Secret:
    def __init__(self, setting: str, path: Path) -> None:
        self._setting, self._path = setting, path
        self.digest: bytes | None = self._read()

    def matches(self, digest: bytes) -> bool:
        return hmac.compare_digest(self.digest or bytes(len(digest)), digest)

    def reload(self) -> None:
        """Removing or emptying the file locks its holder out."""
        try:
            self.digest = self._read()
        except MemoryError:
            pass
        except StartError as error:
            if getattr(error.__context__, "errno", 0) in _SHORTAGES:
                return  # The daemon's own shortage says nothing about the file.
            if self.digest:
                log.error("%s; its token is refused until that is fixed", error)
            self.digest = None

    def _read(self) -> bytes:
        try:
            with self._path.open(encoding="utf-8-sig", errors="replace") as file:
                token = file.read(_MAX_TOKEN_BYTES + 1).strip()
        except OSError as error:
            raise StartError(
                f"cannot read {self._setting}, {self._path}: {error.strerror}"
            ) from None
        if not (token.isascii() and token.isprintable() and 0 < len(token) <= _MAX_TOKEN_BYTES):
            raise StartError(
                f"{self._setting}, {self._path}, must hold one line of printable ASCII, "
                f"of at most {_MAX_TOKEN_BYTES} characters"
            )
        return sha256(token.encode()).digest()


async def keep_fresh(secrets: list[Secret]) -> None:
    reader = Workers("secrets", int(bool(secrets)))
    while secrets:
        await asyncio.sleep(_RELOAD_SECONDS)
        await reader.run(lambda: list(map(Secret.reload, secrets)))
