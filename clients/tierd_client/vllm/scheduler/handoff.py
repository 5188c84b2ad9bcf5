"""What a prefiller tells the decoder through its reply, and the decoder's wait for those blocks."""

import math
import time
from typing import Any, NamedTuple, Self

from tierd.v1 import wire

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.01, 0.1


class Handoff(NamedTuple):
    """Says that `nodes` are storing a prompt's first `tokens`, in the namespaces of `model`.

    `weights` names the weights that computed them, whatever their layout. A request can carry any
    handoff, so it only says whom to ask, and the daemon asks only nodes that the fleet index lists.
    """

    model: str
    weights: str
    nodes: list[str]
    tokens: int

    @classmethod
    def parse(cls, given: Any) -> Self | None:
        """Returns None unless it is well formed. Fields that a later release adds are ignored."""
        match given:
            case {"model": str(), "weights": str(), "nodes": [*nodes], "tokens": int()}:
                if len(nodes) <= wire.MAX_NAMED_NODES and all(map(_is_fleet_id, nodes)):
                    return cls(*(given[name] for name in cls._fields))
        return None


def _is_fleet_id(node: Any) -> bool:
    return isinstance(node, str) and node.isascii() and len(node) <= wire.MAX_LABEL_BYTES


class PrefillWait:
    """A decoder's wait. It ends after `patience` seconds with no new chunk, or `limit` in all."""

    def __init__(self, patience: float, limit: float) -> None:
        self.tokens = -1  # This is the longest hit so far.
        self._patience, self._limit = patience, max(patience, limit)
        self._ends = self._stalls = math.inf
        self._asked_at, self._pause = -math.inf, _FIRST_PAUSE_SECONDS

    def goes_on(self, tokens: int) -> bool:
        """Takes the latest lookup's hit, which is too short, and says whether to wait for more."""
        now = time.monotonic()
        self._ends = min(self._ends, now + self._limit)
        if tokens > self.tokens:
            self.tokens, self._stalls = tokens, now + self._patience
            self._pause = _FIRST_PAUSE_SECONDS
        # A step can outlast the whole wait, so it ends only on a lookup that began after its end.
        return self._asked_at < min(self._ends, self._stalls)

    def asks_again(self) -> bool:
        """Says whether it is time for the next lookup, which the caller must then start."""
        if is_due := (now := time.monotonic()) >= self._asked_at + self._pause:
            self._asked_at, self._pause = now, min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
        return is_due
