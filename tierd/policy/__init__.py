"""The eviction policies, which decide what leaves a full tier. `base.py` has their contract."""

from collections.abc import Callable

from tierd.policy.adaptive import Adaptive
from tierd.policy.base import Facts, Policy
from tierd.policy.lru import Lru

# These are the names that `ram.policy` and `tierd replay --policy` take.
POLICIES: dict[str, Callable[[Facts, int], Policy]] = {"lru": Lru, "adaptive": Adaptive}
