"""Makes a purge hold beyond this node.

A purge raises the generation of a scope: a tenant or a namespace. Nodes hear of it from the shared
tier, the fleet index or a peer, keep the highest that they have heard, and drop the blocks that
they stored under a lower one. Otherwise they would serve and upload them again.
"""

import time
from collections.abc import Callable, Iterable

from tierd.core.blocks import MAX_SCOPES, Generation, NamespaceId, microseconds, scopes
from tierd.index.engines import Engines
from tierd.index.node import Namespace, NodeIndex

_CLOCK_SLACK = 100_000  # microseconds by which the wall clock may fall behind without a step


class Generations:
    def __init__(self, index: NodeIndex, engines: Engines) -> None:
        self.on_outdated: Callable[[list[Namespace]], object] = lambda _: None
        self.on_risen: list[Callable[[str], object]] = []
        self._index = index
        self._engines = engines
        self._highest: dict[str, int] = {}  # by scope; the one that rose longest ago first

    def all(self) -> dict[str, int]:
        return dict(self._highest)

    def number(self, scope: str) -> int:
        return self._highest.get(scope, 0)

    def raise_all(self, purged: Iterable[str]) -> dict[str, int]:
        """For a purge that starts on this node."""
        raised = {scope: max(self.number(scope) + 1, microseconds()) for scope in purged}
        self.learn(raised.items())
        return raised

    def learn(self, heard: Iterable[tuple[str, int]]) -> None:
        """A generation never falls: answers can overtake each other, or come from a wiped store."""
        risen = set()
        for scope, number in heard:
            if number > self.number(scope):
                self._highest.pop(scope, None)
                self._highest[scope] = number
                risen.add(scope)
        if risen:
            self._drop_outdated(risen)
            for scope in risen:
                for notify in self.on_risen:
                    notify(scope)
            while len(self._highest) > MAX_SCOPES:
                del self._highest[next(iter(self._highest))]

    def learn_from_disk(self) -> None:
        stored = [each for each in self._index.namespaces.values() if each.generation]
        self.learn(pair for each in stored for pair in zip(scopes(each.id), each.generation or ()))

    def of(self, id: NamespaceId) -> Generation:
        namespace = self._index.namespaces.get(id)
        own = (namespace and namespace.generation) or (0, 0)
        return Generation(*map(max, map(self.number, scopes(id)), own))

    def confirm(self, id: NamespaceId, heard: Iterable[int] = ()) -> Generation:
        """Takes what another party says, and settles the generation of this node's blocks."""
        self.learn(zip(scopes(id), heard))
        generation = self.of(id)
        if namespace := self._index.namespaces.get(id):
            namespace.generation = generation
        return generation

    def _drop_outdated(self, risen: set[str]) -> None:
        namespaces = self._index.namespaces.values()
        touched = [each for each in namespaces if not risen.isdisjoint(scopes(each.id))]
        if outdated := [each for each in touched if self._is_outdated(each, risen)]:
            self.on_outdated(outdated)
        for engine in self._engines.of(None):
            for id in list(engine.blocks):
                if any(self.number(scope) > engine.joined for scope in risen & set(scopes(id))):
                    self._engines.clear(engine, id)

    def _is_outdated(self, namespace: Namespace, risen: set[str]) -> bool:
        own = scopes(namespace.id)
        if namespace.generation:
            return any(map(int.__gt__, map(self.number, own), namespace.generation))
        if namespace.is_empty:
            return False
        # Its blocks came before this node could ask. A generation is also the time of its purge,
        # but that says nothing if this node's clock has gone back since.
        newest = max(self.number(scope) for scope in own if scope in risen)
        latest_birth = microseconds() - (time.monotonic() - namespace.created_at) * 1e6
        return not newest <= namespace.born <= latest_birth + _CLOCK_SLACK
