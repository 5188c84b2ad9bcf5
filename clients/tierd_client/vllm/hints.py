"""What a request asks of the cache, under "tierd" in its `kv_transfer_params`."""

from typing import Any, NamedTuple

from tierd_client.errors import InvalidArgument
from tierd_client.misses import log_miss


class Hints(NamedTuple):
    store: bool = True
    keep_seconds: float = 0


def read_hints(params: dict[str, Any] | None, max_keep_seconds: float) -> Hints:
    """A hint that makes no sense may have meant "do not store", so that is how it is taken."""
    given = (params or {}).get("tierd", {})
    if isinstance(given, dict) and given.keys() <= set(Hints._fields):
        store, seconds = Hints(**given)
        if type(store) is bool and type(seconds) in (int, float) and seconds >= 0:
            return Hints(store, min(seconds, max_keep_seconds))
    advice = 'a request\'s hints must be {"store": false} or {"keep_seconds": 600}'
    log_miss(InvalidArgument(advice, reason="hints"))
    return Hints(store=False)
