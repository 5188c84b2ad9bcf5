"""The daemon's certificates, which lie in files that are renewed while it runs."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from tierd.core.errors import StartError
from tierd.runtime.tasks import spawn_vital
from tierd.runtime.workers import Workers
from tierd.v1.tls import BadFile, File, Files, Pems, first_certificate

T = TypeVar("T")
log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # The files must also stay the same for this long, so that a copy can finish.
_EXPIRY_SECONDS = 60.0  # The certificate in use is checked this often.


class Certificates(Generic[T]):
    """Keeps in `current` what `build` has made of the last files that were good.

    `build` runs on a thread, and may raise BadFile. Any thread may read `current`.
    """

    current: T

    def __init__(self, files: Files, build: Callable[[Pems], T]) -> None:
        self._files, self._build = files, build
        self._thread = Workers("tls", 1)
        self._in_use: Pems | None = None
        self._is_valid = False  # Whether the certificate in use was valid at the last look.

    async def load_and_follow(self, must_be_valid: bool) -> None:
        """Reads the files now, which may raise StartError, and then whenever they change.

        Without `must_be_valid`, a certificate that is out of date only draws a warning at first.
        """
        try:
            await self._thread.run(lambda: self._use(self._files.read(), must_be_valid))
        except BadFile as error:
            raise StartError(str(error)) from None
        spawn_vital(self._follow())
        spawn_vital(self._watch_expiry())

    async def _watch_expiry(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRY_SECONDS)
            with suppress(MemoryError, OSError):
                await self._thread.run(self._check_in_use)

    def _check_in_use(self) -> None:
        assert self._in_use
        if (objection := _objection(self._in_use)) and self._is_valid:
            log.error("%s can no longer serve: %s; renew it", self._files.cert, objection)
        self._is_valid = not objection

    async def _follow(self) -> None:
        before: Pems | str | None = None
        logged = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with suppress(MemoryError):
                now = await self._thread.run(self._look)
                if now == self._in_use:
                    logged = ""
                elif now == before:  # A refused certificate is tried again, as it may become valid.
                    problem = await self._thread.run(self._renew, now)
                    if problem and problem != logged:
                        log.error("%s; the last good certificates stay in use", problem)
                    logged = problem
                before = now

    def _look(self) -> Pems | str:
        """Returns what the files hold, or why they cannot be read."""
        try:
            return self._files.read()
        except BadFile as error:
            return str(error)

    def _renew(self, found: Pems | str) -> str:
        """Returns why the files cannot be used, or "" once they are in use."""
        if isinstance(found, str):
            return found
        try:
            self._use(found, must_be_valid=True)
        except BadFile as error:
            return str(error)
        names = ", ".join(dict.fromkeys(file.setting for file in self._files if file))
        log.info("new connections use the renewed files of %s", names)
        return ""

    def _use(self, pems: Pems, must_be_valid: bool) -> None:
        self._files.check(pems)
        try:
            if objection := _objection(pems):
                problem = f"{self._files.cert} cannot serve: {objection}"
                if must_be_valid:
                    raise BadFile(problem)
                log.warning("%s", problem)
            self.current, self._in_use = self._build(pems), pems
            self._is_valid = not objection
        except OSError as error:
            raise BadFile(f"cannot use {self._files.cert}: {error}") from None


def file_of(setting: str, path: Path | None) -> File | None:
    return File(setting, str(path)) if path else None


def _objection(pems: Pems) -> str:
    """Says why even a client that trusts the certificate would refuse it, or returns "".

    Python's ssl shows a certificate's dates and purposes only to a handshake, so this makes one.
    """
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pems.load_into(serving)
    calling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    calling.check_hostname = False
    calling.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    calling.load_verify_locations(cadata=first_certificate(pems))
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    server, client = serving.wrap_bio(up, down, server_side=True), calling.wrap_bio(down, up)
    try:
        for end in (client, server) * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        return error.verify_message
    return ""
