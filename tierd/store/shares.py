"""How one tier is shared among tenants.

A quota is a cap, and also what the tenant can count on; tenants without one can count on equal
parts of the rest. A full tier evicts from whoever is furthest over that, so a flood evicts its own.
"""

from collections.abc import Sequence

UNLISTED = 0  # the number of every tenant that the settings do not list


class Shares:
    def __init__(self, quotas: Sequence[int | None]) -> None:
        """For the listed tenants, whose numbers count from 1."""
        self.quotas = [None, *quotas]
        self.used = [0] * len(self.quotas)
        self.blocks = [0] * len(self.quotas)
        self.reserved = [0] * len(self.quotas)
        self.resize(0)

    def resize(self, capacity: int) -> None:
        listed = self.quotas[1:]
        rest = max(capacity - sum(filter(None, listed)), capacity // 8)
        claims = [rest // listed.count(None) if quota is None else quota for quota in listed]
        scale = min(1, capacity / max(1, sum(claims)))
        # With tenants listed, the unlisted are blocks from older settings, and go first.
        self.assured = [0 if listed else capacity, *(int(claim * scale) for claim in claims)]
        self._capacity = capacity
        self.limits = [capacity if quota is None else min(quota, capacity) for quota in self.quotas]

    def over_quota(self, tenant: int, size: int) -> int:
        """By how much `size` more bytes would pass the tenant's quota."""
        quota = self.quotas[tenant]
        return (
            0 if quota is None else max(0, self.used[tenant] + self.reserved[tenant] + size - quota)
        )

    def within_reach(self, tenant: int) -> int:
        """The most that the tenant could have now, since others keep what they are assured of."""
        kept = list(map(min, self.used, self.assured))
        return min(self.limits[tenant], self._capacity - sum(kept) + kept[tenant])

    def donors(self, asking: int = UNLISTED, size: int = 0) -> list[int]:
        """Whose blocks may go so that a tenant can have `size` more bytes, fullest first."""

        def fullness(tenant: int) -> float:
            claimed = self.used[tenant] + self.reserved[tenant] + size * (tenant == asking)
            return claimed / max(1, self.assured[tenant])

        tenants = [tenant for tenant, count in enumerate(self.blocks) if count]
        if self.blocks[asking] and fullness(asking) > 1:  # then others keep their part
            tenants = [tenant for tenant in tenants if fullness(tenant) > 1]
        return sorted(tenants, key=fullness, reverse=True)
