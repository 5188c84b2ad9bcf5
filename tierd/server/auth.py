"""Who a caller is. With no tenants listed there is no authentication: callers name their tenant."""

import asyncio
import hmac
import logging
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from tierd.errors import StartError, Unauthenticated
from tierd.server import requests
from tierd.settings.schema import Settings

log = logging.getLogger(__name__)

_RELOAD_SECONDS = 1.0
_MAX_TOKEN_BYTES = 4000


class Identity(NamedTuple):
    tenant: str
    token: str
    admin: bool = False


class _Secret:
    def __init__(self, setting: str, path: Path) -> None:
        self._setting, self._path = setting, path
        self._digest: bytes | None = self._read()

    def matches(self, digest: bytes) -> bool:
        return hmac.compare_digest(self._digest or bytes(len(digest)), digest)

    def reload(self) -> None:
        """Removing or emptying the file locks its holder out."""
        try:
            self._digest = self._read()
        except StartError as error:
            if self._digest:
                log.error("%s; its token is refused until that is fixed", error)
            self._digest = None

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
                f"{self._setting}, {self._path}, must hold one line of printable ASCII"
            )
        return sha256(token.encode()).digest()


class Auth:
    def __init__(self, settings: Settings) -> None:
        self._tenants = {
            tenant.name: _Secret(f"tenants.{tenant.name}.token_file", tenant.token_file)
            for tenant in settings.tenants
        }
        admin = settings.admin_token_file
        self._admin = _Secret("admin_token_file", admin) if admin else None

    def identify(self, tenant: str, token: str) -> Identity:
        tenant = requests.tenant(tenant)
        if not self._tenants:
            return Identity(tenant, token)
        digest = sha256(token.strip().encode()).digest()  # of one length, whatever the token's
        if self._admin and self._admin.matches(digest):
            return Identity(tenant, token, admin=True)
        if (secret := self._tenants.get(tenant)) and secret.matches(digest):
            return Identity(tenant, token)
        raise Unauthenticated(f"the token is missing or wrong for the tenant {tenant!r}")

    def check_again(self, identity: Identity) -> None:
        """For a stream, which may outlive its token."""
        self.identify(identity.tenant, identity.token)

    def is_listed(self, tenant: str) -> bool:
        return tenant in self._tenants

    async def reload(self) -> None:
        secrets = [*self._tenants.values(), *filter(None, [self._admin])]
        while secrets:
            await asyncio.sleep(_RELOAD_SECONDS)
            await asyncio.to_thread(lambda: list(map(_Secret.reload, secrets)))
