"""Builds the operations, and gives each the parts that it uses."""

from collections.abc import AsyncGenerator

from tierd.index.engines import Engine, Engines
from tierd.index.events import Events
from tierd.index.fleet.member import Fleet
from tierd.index.identity import NodeIdentity
from tierd.index.node import NodeIndex
from tierd.index.purges import PurgeLog
from tierd.store.demote import Demoter
from tierd.store.departures import Departures
from tierd.store.explain import Explainer
from tierd.store.get import Getter
from tierd.store.lookup import Locator, Lookups
from tierd.store.migrate.drain import Drain
from tierd.store.migrate.intake import Intake
from tierd.store.migrate.job import Jobs
from tierd.store.migrate.warm import Warm
from tierd.store.promote import Promoter
from tierd.store.purge import Purger, StaleNamespaces
from tierd.store.put import Putter
from tierd.store.reports import Reports
from tierd.store.uses import Usage
from tierd.store.watch import Watches
from tierd.tiers.hierarchy import Hierarchy
from tierd.v1.block_store_pb2 import Progress


class Store:
    """What the server's handlers call."""

    def __init__(
        self,
        identity: NodeIdentity,
        index: NodeIndex,
        engines: Engines,
        events: Events,
        tiers: Hierarchy,
        purges: PurgeLog,
        fleet: Fleet | None,
    ) -> None:
        changes = fleet.changes if fleet else None
        self.usage = usage = Usage(index, tiers, changes)
        self.putter = Putter(index, engines, tiers, purges, usage)
        self.getter = Getter(index, tiers, usage)
        self.lookups = Lookups(index, tiers, usage.requests)
        self.locator = Locator(identity, index, engines, self.lookups, fleet)
        self.promoter = Promoter(index, tiers.ram, self.getter, self.lookups)
        self.demoter = Demoter(index, tiers)
        self.purger = Purger(index, engines, events, tiers, purges, changes)
        departures = Departures(index)
        self.explainer = Explainer(
            identity, index, tiers, purges, departures, self.lookups, self.locator
        )
        self.reports = Reports(index, engines, tiers, usage)
        self.watches = Watches(index, engines, events, tiers)
        self.intake = Intake(index, tiers)
        self._migration, self._jobs = (index, tiers, self.intake), Jobs()
        self._engines, self._prefetches = engines, tiers.ram.prefetches
        tiers.on_left = departures.add
        purges.on_outdated = self.purger.remove
        index.on_crowded = StaleNamespaces(index, tiers).evict_some

    def drain(self, tenant: str | None) -> AsyncGenerator[Progress, None]:
        return self._jobs.follow(tenant, lambda job: Drain(*self._migration, job).run())

    def warm(self, tenant: str | None, model: str) -> AsyncGenerator[Progress, None]:
        return self._jobs.follow(tenant, lambda job: Warm(*self._migration, job).run(model))

    def attach(self, engine: Engine) -> None:
        self._engines.join(engine)

    def detach(self, engine: Engine) -> None:
        self._prefetches.end_all_of(engine)
        self._engines.leave(engine)
