"""Who a caller is. With no tenants listed there is no authentication: callers name their tenant."""

from hashlib import sha256
from typing import NamedTuple

from tierd.core.errors import Unauthenticated
from tierd.runtime.secret import Secret, keep_fresh
from tierd.server import requests
from tierd.settings.schema import Settings


class Identity(NamedTuple):
    tenant: str
    token: str
    admin: bool = False


class Auth:
    def __init__(self, settings: Settings) -> None:
        self._tenants = {
            tenant.name: Secret(f"tenants.{tenant.name}.token_file", tenant.token_file)
            for tenant in settings.tenants
        }
        admin = settings.admin_token_file
        self._admin = Secret("admin_token_file", admin) if admin else None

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
        await keep_fresh([*self._tenants.values(), *filter(None, [self._admin])])
