"""The gpu tier: what attached engines say that they hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tierd.blocks import NamespaceId, Tier, microseconds
from tierd.index.events import Change, Event, Events


@dataclass(eq=False)
class Engine:
    tenant: str
    pod: str
    blocks: dict[NamespaceId, set[bytes]] = field(default_factory=dict)
    joined: int = field(default_factory=microseconds)

    def prefix(self, id: NamespaceId, keys: Sequence[bytes]) -> int:
        held = self.blocks.get(id, ())
        return next((at for at, key in enumerate(keys) if key not in held), len(keys))


class Engines:
    def __init__(self, events: Events) -> None:
        self.count = 0
        self.used_bytes = 0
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
        new = set(keys).difference(engine.blocks.get(id, set()))
        if new and engine in self._engines:  # it may have left while its report waited
            engine.blocks.setdefault(id, set()).update(new)
            self._changed(Change.STORED, engine, id, list(new))

    def remove(self, engine: Engine, id: NamespaceId, keys: Sequence[bytes]) -> None:
        if gone := engine.blocks.get(id, set()).intersection(keys):
            engine.blocks[id] -= gone
            if not engine.blocks[id]:
                del engine.blocks[id]
            self._changed(Change.REMOVED, engine, id, list(gone))

    def clear(self, engine: Engine, id: NamespaceId) -> None:
        self._changed(Change.REMOVED, engine, id, list(engine.blocks.pop(id, ())))

    def _changed(self, change: Change, engine: Engine, id: NamespaceId, keys: list[bytes]) -> None:
        step = len(keys) if change is Change.STORED else -len(keys)
        self.count += step
        self.used_bytes += step * id.block_bytes
        for start in range(0, len(keys), 2048):
            self._events.publish(
                Event(change, id, Tier.GPU, keys[start : start + 2048], engine.pod)
            )
