"""The gpu tier: what attached engines say that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse, islice

from tierd.core.blocks import NamespaceId, Tier, microseconds
from tierd.index.events import Change, Event, Events
from tierd.runtime.tasks import Signal


@dataclass(eq=False)
class Engine:
    """One attached client, and the blocks that it says it has in its own memory."""

    tenant: str
    pod: str
    # Oldest first: the keys by when they came, and the namespaces by when they last got one.
    blocks: dict[NamespaceId, dict[bytes, None]] = field(default_factory=dict)
    count: int = 0
    joined: int = field(default_factory=microseconds)

    def lacks(self, id: NamespaceId, keys: Sequence[bytes]) -> dict[bytes, None]:
        return dict.fromkeys(filterfalse(self.blocks.get(id, {}).__contains__, keys))

    def prefix(self, id: NamespaceId, keys: Sequence[bytes]) -> int:
        held = self.blocks.get(id, ())
        return next((at for at, key in enumerate(keys) if key not in held), len(keys))


class Engines:
    """All attached engines. It keeps their totals, and tells watchers of each change."""

    def __init__(self, events: Events) -> None:
        self.count = self.used_bytes = 0
        self.freed = Signal()  # It fires when entries have gone.
        self._events = events
        self._engines: dict[Engine, None] = {}

    def of(self, tenant: str | None) -> Iterator[Engine]:
        """None stands for every tenant."""
        return (engine for engine in list(self._engines) if tenant in (None, engine.tenant))

    def join(self, engine: Engine) -> None:
        self._engines[engine] = None

    def leave(self, engine: Engine) -> None:
        for id in list(engine.blocks):
            self.clear(engine, id)
        del self._engines[engine]

    def add(self, engine: Engine, id: NamespaceId, keys: Sequence[bytes]) -> None:
        new = engine.lacks(id, keys)
        if new and engine in self._engines:  # It may have left while its report waited.
            held = engine.blocks[id] = engine.blocks.pop(id, {})
            held.update(new)
            self._changed(Change.STORED, engine, id, list(new))

    def remove(self, engine: Engine, id: NamespaceId, keys: Sequence[bytes]) -> None:
        held = engine.blocks.get(id, {})
        if gone := list(dict.fromkeys(filter(held.__contains__, keys))):
            for key in gone:
                del held[key]
            if not held:
                del engine.blocks[id]
            self._changed(Change.REMOVED, engine, id, gone)

    def give_up(self, engine: Engine, count: int) -> None:
        """Takes from its stalest namespace, latest key first: a chain is found from its head."""
        while count:
            id, held = next(iter(engine.blocks.items()))
            self.remove(engine, id, keys := list(islice(reversed(held), count)))
            count -= len(keys)

    def clear(self, engine: Engine, id: NamespaceId) -> None:
        self._changed(Change.REMOVED, engine, id, list(engine.blocks.pop(id, ())))

    def _changed(self, change: Change, engine: Engine, id: NamespaceId, keys: list[bytes]) -> None:
        step = len(keys) if change is Change.STORED else -len(keys)
        self.count += step
        engine.count += step
        self.used_bytes += step * id.block_bytes
        if step < 0:
            self.freed.fire()
        for start in range(0, len(keys), 2048):
            self._events.publish(
                Event(change, id, Tier.GPU, keys[start : start + 2048], engine.pod)
            )
