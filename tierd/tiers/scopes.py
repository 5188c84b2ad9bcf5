"""What a purge covers: a tenant or a namespace. Hashed, so that no user's name becomes a path."""

import json
from functools import lru_cache
from hashlib import sha256

from tierd.core.blocks import NamespaceId


def tenant_scope(tenant: str) -> str:
    return _scope(tenant)


@lru_cache(8192)
def scopes(id: NamespaceId) -> tuple[str, str]:
    """In the order of a Generation."""
    return _scope(id.tenant), _scope(id)


def _scope(what: object) -> str:
    return sha256(json.dumps(what).encode()).hexdigest()[:20]
